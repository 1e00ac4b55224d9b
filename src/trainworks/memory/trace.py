"""One rank's peak memory, from running the trainer's own step on tensors that hold no data."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode

from trainworks.config.model import Layer, ModelSpec
from trainworks.config.plan import Plan
from trainworks.config.training import TrainConfig
from trainworks.data.example import Example
from trainworks.memory.tracker import track
from trainworks.objectives.objective import Setting
from trainworks.parallel.replica import Replica
from trainworks.parallel.world import World
from trainworks.train.optimizer import allocate_state, build_optimizer
from trainworks.train.run import OBJECTIVES
from trainworks.train.step import accumulate, update

# Deeper models are traced shallow: from this depth on, each phase's peak grows evenly per layer.
SHALLOW = 3


@dataclass(frozen=True)
class Workload:
    """A training stage, with `worst` standing for every example that it may meet."""

    spec: ModelSpec
    config: TrainConfig
    worst: Example
    tokenizer: Path

    @property
    def rows_per_rank(self) -> int:
        return -(-self.config.batch_size // (self.config.parallel.dp or 1))


def peak_bytes(workload: Workload, plan: Plan) -> dict[str, int]:
    """The most that tensors hold in each phase of a step. Phases that don't occur are absent."""
    spec = workload.spec
    kinds: dict[Layer, list[int]] = {}
    for index in range(spec.layers):
        kinds.setdefault(spec.layer(index), []).append(index)
    kept = {*range(SHALLOW - 1), spec.layers - 1, *(indices[0] for indices in kinds.values())}
    if spec.layers <= (len(kept) + 1) * (len(kinds) + 1):
        return trace(workload, plan)

    def traced(indices: set[int]) -> dict[str, int]:
        return trace(replace(workload, spec=spec.with_layers(sorted(indices))), plan)

    shallow = traced(kept)
    peaks = dict(shallow)
    for indices in kinds.values():
        if rest := sorted(set(indices) - kept):
            for phase, peak in traced(kept | {rest[0]}).items():
                peaks[phase] += (peak - shallow[phase]) * len(rest)
    return peaks


def trace(workload: Workload, plan: Plan) -> dict[str, int]:
    """Traces on fake CPU tensors whatever the device: fake CUDA has no backward without a GPU."""
    config, worst = workload.config, workload.worst
    per_batch = max(1, -(-plan.micro_batch_tokens // worst.size))
    # A second micro-batch runs while the first one's gradients are held; a third adds nothing.
    batches = 1 if workload.rows_per_rank <= per_batch else 2
    examples = [worst] * min(per_batch, workload.rows_per_rank) * batches
    plan = replace(plan, micro_batch_tokens=per_batch * worst.size)
    with _one_of(plan.parallel.ranks) as world:
        policy = Replica(workload.spec, plan, world, lora=config.lora)
        with FakeTensorMode(allow_non_fake_inputs=True), track() as tracker:
            policy.allocate()
            setting = Setting(policy, workload.tokenizer, Path(), seed=0)
            objective = OBJECTIVES[type(config)](config, setting)
            optimizer = build_optimizer(policy.model, config.optimizer)
            allocate_state(optimizer)
            with tracker.phase("rollout"):
                objective.rehearse(worst, plan.rollout_prompts)
            with tracker.phase("forward and backward"):
                accumulate(policy, objective, policy.micro_batches(examples), count=1)
            with tracker.phase("optimizer"):
                update(policy, optimizer, config.optimizer.clip)
    return tracker.peaks


class _Alone(World):
    """Rank 0 of a world in which every rank does the same."""

    def _reduce(self, values: Sequence[float], op: dist.ReduceOp.RedOpType) -> list[float]:
        return list(values)


@contextmanager
def _one_of(ranks: int) -> Iterator[World]:
    if ranks == 1:
        yield World()
        return
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    try:
        yield _Alone(0, ranks, torch.device("cpu"))
    finally:
        dist.destroy_process_group()
