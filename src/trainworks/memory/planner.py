"""Choosing the largest micro-batch that fits, or saying by how much a run can't fit."""

from dataclasses import dataclass, replace

from trainworks.config.plan import Plan
from trainworks.errors import UserError
from trainworks.memory.trace import Workload, peak_bytes

GIB = 2**30

# Past these sizes a larger micro-batch only takes more memory: matrix products are saturated.
USEFUL_TOKENS = {"cpu": 2048, "cuda": 32768}

# What a rank holds besides tensors: the interpreter and its libraries, or a CUDA context.
RUNTIME_BYTES = {"cpu": GIB // 2, "cuda": GIB}


@dataclass(frozen=True)
class Estimate:
    plan: Plan
    phases: dict[str, int]

    @property
    def peak(self) -> int:
        return max(self.phases.values())


def usable_bytes(capacity: int, margin: float, device: str) -> int:
    """What tensors may take. The margin allows for an allocator's rounding and fragmentation."""
    return max(0, int(capacity * (1 - margin)) - RUNTIME_BYTES[device])


def choose_plan(name: str, workload: Workload, base: Plan, limit: int) -> Estimate:
    """Halve the micro-batch, and the prompts sampled at once, until each phase fits in `limit`."""
    size, fixed = workload.worst.size, workload.config.micro_batch_tokens
    rows = min(workload.rows_per_rank, max(1, USEFUL_TOKENS[base.device] // size))
    plan = replace(
        base, micro_batch_tokens=fixed or rows * size, rollout_prompts=workload.rows_per_rank
    )
    while True:
        estimate = Estimate(plan, peak_bytes(workload, plan))
        over = {phase for phase, peak in estimate.phases.items() if peak > limit}
        if not over:
            return estimate
        smaller = plan
        if "rollout" in over:
            smaller = replace(smaller, rollout_prompts=max(1, plan.rollout_prompts // 2))
        if over - {"rollout"} and not fixed:
            rows = 1 if "optimizer" in over else max(1, rows // 2)
            smaller = replace(smaller, micro_batch_tokens=rows * size)
        if smaller == plan:
            raise UserError(_refusal(name, workload, estimate, limit))
        plan = smaller


def _refusal(name: str, workload: Workload, estimate: Estimate, limit: int) -> str:
    phase = max(estimate.phases, key=lambda phase: estimate.phases[phase])
    remedies = [f"shard it over more ranks ({name}.parallel.dp)"]
    if estimate.phases["optimizer"] <= limit:
        fixed = (workload.config.micro_batch_tokens or 0) > workload.worst.size
        remedies.append(f"lower {name}.{'micro_batch_tokens' if fixed else 'max_length'}")
    if "rollout" in estimate.phases:
        remedies.append(f"lower {name}.group_size or {name}.max_new_tokens")
    tokens = max(estimate.plan.micro_batch_tokens, workload.worst.size)
    return (
        f"{name} can't fit in memory. With {tokens:,} tokens at a time, its {phase} phase needs "
        f"{estimate.peak / GIB:.2f} GiB on each rank, and {limit / GIB:.2f} GiB is usable: "
        f"{(estimate.peak - limit) / GIB:.2f} GiB too little.\n"
        f"You can {', '.join(remedies)}, or use a smaller model. "
        "If a rank has more memory than that, state it in estimate.memory_gb."
    )
