"""The parts of a step at which the ranks' shares are dealt out and added up."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainworks.data.example import Example
from trainworks.model.lora import key_of
from trainworks.objectives.objective import Averages, Objective
from trainworks.parallel.replica import Replica


class Work(NamedTuple):
    """`examples` are those of this rank and its peers. The numbers are over all ranks.

    `divisor` is the objective's count, which makes its summed loss a mean.
    """

    examples: list[Example]
    divisor: float
    tokens: int
    averages: Averages


def collect(
    objective: Objective[Any],
    read: Callable[[int], Example],
    rows: Sequence[int],
    seed: Sequence[int],
) -> Work:
    """Each row is read, and sampled for, by one rank."""
    world, mesh = objective.setting.policy.world, objective.setting.policy.mesh
    mine = mesh.share(list(enumerate(rows)))
    seeds = [(*seed, place, row) for place, row in mine]
    examples, averages = objective.collect([read(row) for _, row in mine], seeds)
    own = [sum(map(objective.count, examples)), sum(example.size for example in examples)]
    count, tokens, *rest = world.sum(own + [float(x) for pair in averages.values() for x in pair])
    totals = dict(zip(averages, zip(rest[::2], rest[1::2], strict=True), strict=True))
    # A pack of one-token documents has no targets.
    return Work(mesh.pool(examples), max(count, 1), int(tokens), totals)


def accumulate(objective: Objective[Any], work: Work) -> dict[str, Tensor]:
    """Add the gradients of the mean loss, if they are on. Returns sums over all ranks."""
    mesh = objective.setting.policy.mesh
    sums = objective.accumulate(work.examples, work.divisor)
    sums = mesh.all.sum(sums if mesh.reports else torch.zeros_like(sums))
    return dict(zip(("loss", *objective.metrics), sums.unbind(), strict=True))


def reseed(policy: Replica, *step: int) -> None:
    """So that whatever draws random numbers in a step draws the same ones after a resume."""
    policy.model.noise_seed = step
    seed = key_of(*step, policy.world.rank)
    torch.default_generator.manual_seed(seed)
    if policy.world.device.type == "cuda":
        torch.cuda.manual_seed(seed)
