"""The two halves of an optimizer step. The memory estimate traces these same functions."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from trainworks.data.batch import Batch
from trainworks.data.example import Example
from trainworks.model.slices import whole
from trainworks.objectives.objective import Objective
from trainworks.parallel.replica import Replica


def accumulate(
    policy: Replica,
    objective: Objective[Any],
    batches: Iterable[tuple[Batch, list[Example]]],
    count: float,
) -> Tensor:
    """Add the gradients of loss / `count`, if gradients are on.

    Returns this rank's sums of the loss and of the objective's metrics.
    """
    sums = torch.zeros(1 + len(objective.metrics), dtype=torch.float64, device=policy.world.device)
    for batch, examples in batches:
        logprobs = policy.scores(batch, objective.temperature, filler=not examples).logprobs
        if examples:
            loss, totals = objective.loss(logprobs, batch)
            parts = [loss, *(totals[name] for name in objective.metrics)]
            sums += torch.stack([part.detach().double() for part in parts])
        else:
            loss = logprobs.sum() * 0
        if torch.is_grad_enabled():
            (loss / count).backward()
    policy.release()
    return sums


def update(policy: Replica, optimizer: torch.optim.Optimizer, clip: float | None) -> Tensor:
    """Clip, step and clear the gradients. Returns their norm before clipping."""
    trained = [parameter for parameter in policy.model.parameters() if parameter.grad is not None]
    norm = torch.nn.utils.get_total_norm([p.grad for p in trained if p.grad is not None])
    if clip is not None:
        torch.nn.utils.clip_grads_with_norm_(trained, clip, norm)
    optimizer.step()
    optimizer.zero_grad()
    return whole(norm)
