"""`torch.compile` for one block at a time, so that like blocks share their graphs."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch._dynamo
import torch._functorch.config
from torch import Tensor
from torch.fx.experimental import _config as shapes

from trainworks.model.block import Block, Context
from trainworks.model.moe import Moe


@dataclass(frozen=True)
class _EagerContext(Context):
    """Attention's calls depend on a batch's segments, so they stay outside the graphs."""

    mix = torch.compiler.disable(Context.mix)


class _EagerMoe(Moe):
    """So does routing, whose shapes depend on the data."""

    forward = torch.compiler.disable(Moe.forward)


def compiled(block: Block, *, selective: bool) -> Callable[[Tensor, Context], Tensor]:
    """The number of tokens is a symbol from the start, so no later batch compiles anything.

    With `selective`, the compiler chooses what to recompute, and keeps half of the activations.
    """
    if isinstance(block.mlp, Moe):
        block.mlp.__class__ = _EagerMoe
    for linear in block.adapted:  # as a number, it would be a constant of one layer's graph
        linear.key = torch.tensor(linear.key, dtype=torch.int32)
    forward = torch.compile(block.forward, dynamic=True)

    def run(x: Tensor, context: Context) -> Tensor:
        with (
            # Each kind of layer has graphs for training, for scoring and for a LoRA reference.
            torch._dynamo.config.patch(recompile_limit=64, specialize_float=True),
            torch._functorch.config.patch(activation_memory_budget=0.5 if selective else 1.0),
            # Or a first batch as long as the model is wide would tie the two together.
            shapes.patch(use_duck_shape=False),  # type: ignore[attr-defined]
        ):
            return forward(x, _EagerContext(**vars(context)))

    return run
