"""The user's code at five moments of training."""

from dataclasses import dataclass
from pathlib import Path

from torch import nn

from trainworks.config.training import TrainConfig
from trainworks.parallel.world import World
from trainworks.plugins import HOOKS


@dataclass(frozen=True)
class Training:
    """What a hook is shown. `model` is this rank's part, and `work` outlives an interrupted job."""

    model: nn.Module
    config: TrainConfig
    world: World
    work: Path
    steps: int


class Hooks:
    """Every rank makes each hook, with no arguments, and calls the methods that it has."""

    def __init__(self, training: Training) -> None:
        self.training = training
        self.hooks = [HOOKS.get(name)() for name in training.config.hooks]

    def __call__(self, event: str, *details: object) -> None:
        for hook in self.hooks:
            if method := getattr(hook, f"on_{event}", None):
                method(self.training, *details)
