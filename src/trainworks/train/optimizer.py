"""The optimizer and its learning-rate schedule."""

import math
from typing import Any

import torch
from torch import nn

from trainworks.config.training import OptimizerConfig, ScheduleConfig
from trainworks.plugins import OPTIMIZERS, SCHEDULES


def build_optimizer(model: nn.Module, config: OptimizerConfig) -> torch.optim.Optimizer:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if p.dim() > 1], "weight_decay": config.weight_decay},
        {"params": [p for p in trained if p.dim() <= 1], "weight_decay": 0.0},
    ]
    used = [group for group in groups if group["params"]]
    return OPTIMIZERS.get(config.name)(used, config)


def adamw(groups: list[dict[str, Any]], config: OptimizerConfig) -> torch.optim.Optimizer:
    return torch.optim.AdamW(groups, config.lr, config.betas, config.eps, fused=True)


def allocate_state(optimizer: torch.optim.Optimizer) -> None:
    """Make the state that the first step would, leaving the weights as they are."""
    set_lr(optimizer, 0.0)
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    optimizer.zero_grad()


def set_lr(optimizer: torch.optim.Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr


def lr_factor(config: ScheduleConfig, step: int, steps: int) -> float:
    """The share of the peak rate at `step`, counted from 0. No step has a rate of 0."""
    warmup = math.ceil(config.warmup * steps)
    if step < warmup:
        return (step + 1) / warmup
    height = SCHEDULES.get(config.name)((step - warmup) / (steps - warmup))
    return config.floor + (1 - config.floor) * height


def cosine(progress: float) -> float:
    """A schedule: from the share of the steps after warmup, the height above the floor."""
    return (1 + math.cos(math.pi * progress)) / 2
