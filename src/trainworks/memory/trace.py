"""One rank's peak memory, from running the trainer's own step on tensors that hold no data."""

from dataclasses import dataclass, replace
from pathlib import Path

from torch._subclasses.fake_tensor import FakeTensorMode

from trainworks.config.model import Layer, ModelSpec
from trainworks.config.plan import Plan
from trainworks.config.training import TrainConfig
from trainworks.data.example import Example
from trainworks.memory.tracker import track
from trainworks.objectives.objective import Setting
from trainworks.parallel.replica import Replica
from trainworks.parallel.world import pretend
from trainworks.train.optimizer import Updater
from trainworks.train.run import OBJECTIVES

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
    plan = replace(plan, compile=False, micro_batch_tokens=per_batch * worst.size)
    with pretend(plan.parallel.ranks) as world:
        policy = Replica(workload.spec, plan, world, lora=config.lora)
        with FakeTensorMode(allow_non_fake_inputs=True), track() as tracker:
            policy.allocate()
            setting = Setting(policy, workload.tokenizer, Path(), seed=0)
            objective = OBJECTIVES[type(config)](config, setting)
            optimizer = Updater(policy, config.optimizer)
            optimizer.allocate()
            with tracker.phase("rollout"):
                objective.rehearse(worst, plan.rollout_prompts)
            with tracker.phase("forward and backward"):
                objective.accumulate(examples, count=1)
            with tracker.phase("optimizer"):
                optimizer.step(0.0)
    return tracker.peaks
