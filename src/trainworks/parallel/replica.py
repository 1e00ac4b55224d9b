"""A decoder laid out over the ranks as a plan says, and run in the plan's precision."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import nullcontext

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.utils._python_dispatch import _disable_current_modes

from trainworks.config.model import ModelSpec
from trainworks.config.plan import Plan
from trainworks.config.tuning import NO_LORA, LoraConfig
from trainworks.data.batch import Batch, split_by_tokens
from trainworks.data.example import Example, Segment
from trainworks.model.decoder import Decoder, Scores
from trainworks.model.layout import named_tensors
from trainworks.model.lora import adapters_off
from trainworks.model.slices import whole
from trainworks.parallel.world import World

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}

_FILLER = Example((Segment.of([0, 0], trained=True),))


class Replica:
    """This rank's part of a model. It takes no memory until `allocate` is called.

    Trainable weights stay in fp32 whatever the precision, as small updates round away in bf16.
    """

    def __init__(
        self,
        spec: ModelSpec,
        plan: Plan,
        world: World,
        *,
        lora: LoraConfig = NO_LORA,
        frozen: bool = False,
    ) -> None:
        self.plan, self.world, self.dtype = plan, world, DTYPES[plan.precision]
        self.adapted = True
        with _disable_current_modes():  # a memory trace can't shard its fake tensors
            with torch.device("meta"):
                self.model = Decoder(spec, lora, fast=plan.operators == "fast")
            if frozen:
                self.model.requires_grad_(False)
            if frozen or lora.rank:
                self.model.cast(self.dtype, frozen_only=True)
            if world.size > 1:
                self._shard()

    def allocate(self) -> Decoder:
        """Make room for the weights, whose values are left for the caller to fill."""
        return self.model.to_empty(device=self.world.device)

    def _shard(self) -> None:
        mesh = init_device_mesh(self.world.device.type, (self.world.size,), mesh_dim_names=("dp",))
        policy = MixedPrecisionPolicy(self.dtype, torch.float32, cast_forward_inputs=False)
        for module in [*self.model.blocks, self.model]:
            sharded = fully_shard(module, mesh=mesh, mp_policy=policy)
            # Losses are already divided by the global count, so gradients add up.
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)

    def scores(self, batch: Batch, temperature: float = 1.0, **wanted: bool) -> Scores:
        """`wanted` takes the switches of `Decoder.forward`."""
        with (
            torch.autocast(self.world.device.type, self.dtype, self.dtype != torch.float32),
            nullcontext() if self.adapted else adapters_off(self.model),
        ):
            return self.model(batch, temperature, **wanted)

    def logprobs(self, batch: Batch, temperature: float = 1.0) -> Tensor:
        return self.scores(batch, temperature).logprobs

    def micro_batches(self, examples: Sequence[Example]) -> Iterator[tuple[Batch, list[Example]]]:
        """Batches within the plan's budget, each with its examples, and as many on every rank.

        A sharded forward pass is a collective, so a rank that runs out gets filler, which comes
        with no examples and must carry no weight.
        """
        runs = split_by_tokens(examples, self.plan.micro_batch_tokens)
        runs += [[]] * (self.world.max(len(runs)) - len(runs))
        return ((Batch(run or [_FILLER], self.world.device), run) for run in runs)

    @torch.no_grad()
    def score(
        self, examples: Sequence[Example], temperature: float = 1.0
    ) -> list[NDArray[np.float32]]:
        """The log-probabilities of each example's targets. Every rank must call this."""
        scores = []
        for batch, run in self.micro_batches(examples):
            logprobs = self.logprobs(batch, temperature).cpu()
            if run:
                scores += [part.numpy() for part in logprobs.split([e.targets for e in run])]
        self.release()
        return scores

    def release(self) -> None:
        """Free what FSDP keeps gathered, after a forward pass, for a backward pass to use."""
        if isinstance(self.model, FSDPModule):
            self.model.reshard()

    def frozen_copy(self) -> "Replica":
        """The starting model, to score with. Under LoRA it is this one with its adapters off."""
        if self.model.lora.rank:
            view = copy.copy(self)
            view.adapted = False
            return view
        frozen = Replica(self.model.spec, self.plan, self.world, frozen=True)
        ours = dict(named_tensors(self.model))
        for name, tensor in named_tensors(frozen.allocate()):
            tensor.detach().copy_(ours[name].detach())
        return frozen

    def gathered(self) -> Decoder:
        """A whole model in the compute type, to sample from without collectives.

        In one fp32 process it shares this model's memory. Every rank must call this.
        """
        with torch.device("meta"):
            model = Decoder(self.model.spec, self.model.lora, fast=self.model.fast)
        weights = {n: whole(p.detach().to(self.dtype)) for n, p in self.model.named_parameters()}
        model.load_state_dict(weights | dict(self.model.named_buffers()), assign=True)
        return model
