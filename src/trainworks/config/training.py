"""Settings that the training stages share, and those of pretraining and SFT."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from trainworks.config.data import DataConfig, Kind
from trainworks.config.section import Section, setting
from trainworks.config.tuning import LoraConfig, PretrainRouterConfig, RouterConfig
from trainworks.errors import ConfigError
from trainworks.plugins import OPTIMIZERS, SCHEDULES, Use

OPTIMIZERS.provide({"adamw": "trainworks.train.optimizer:adamw"})
SCHEDULES.provide({"cosine": "trainworks.train.optimizer:cosine"})


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig(Section):
    """`weight_decay` applies to matrices only; `clip` bounds the global gradient norm."""

    name: str = "adamw"
    lr: float = setting(1e-5, least=0)
    betas: tuple[float, float] = (0.9, 0.95)
    eps: float = setting(1e-8, above=0)
    weight_decay: float = setting(0.0, least=0)
    clip: float | None = setting(1.0, above=0)
    options: dict[str, Any] = field(default_factory=dict)  # for a plug-in

    def check(self) -> None:
        if not all(0 <= beta < 1 for beta in self.betas):
            raise ConfigError("betas", f"each must be in [0, 1), got {list(self.betas)}.")
        if self.options and OPTIMIZERS.is_built_in(self.name):
            raise ConfigError("options", f"are for a plug-in, and {self.name} takes none.")

    def uses(self) -> Iterator[Use]:
        yield Use("name", OPTIMIZERS, self.name)


@dataclass(frozen=True, kw_only=True)
class ScheduleConfig(Section):
    """`warmup` is a share of the steps, and `floor` a share of the peak learning rate."""

    name: str = "cosine"
    warmup: float = setting(0.05, least=0, most=1)
    floor: float = setting(0.1, least=0, most=1)

    def uses(self) -> Iterator[Use]:
        yield Use("name", SCHEDULES, self.name)


@dataclass(frozen=True, kw_only=True)
class CheckpointConfig(Section):
    every: int = setting(100, least=1)
    keep: int = setting(2, least=1)


@dataclass(frozen=True, kw_only=True)
class ParallelConfig(Section):
    """Ranks along each axis of the mesh."""

    dp: int | None = setting(None, least=1)
    tp: int = setting(1, least=1)
    ep: int = setting(1, least=1)
    pp: int = setting(1, least=1)
    cp: int = setting(1, least=1)

    def check(self) -> None:
        for axis, name in {
            "tp": "tensor",
            "ep": "expert",
            "pp": "pipeline",
            "cp": "context",
        }.items():
            if getattr(self, axis) > 1:
                raise ConfigError(axis, f"{name} parallelism is not supported. Use parallel.dp.")

    @property
    def ranks(self) -> int:
        return (self.dp or 1) * self.tp * self.pp * self.cp


@dataclass(frozen=True, kw_only=True)
class TrainConfig(DataConfig):
    """What the training stages share. With neither `steps` nor `epochs`, a stage runs one epoch."""

    kind: ClassVar[Kind]

    init: Literal["pretrain", "sft", "dpo", "grpo"] | None = setting(None, execution=True)
    steps: int | None = setting(None, least=1)
    epochs: float | None = setting(None, above=0)
    batch_size: int = setting(8, least=1)
    shuffle: bool = True
    validate_every: int = setting(100, least=1)
    optimizer: OptimizerConfig = OptimizerConfig()
    schedule: ScheduleConfig = ScheduleConfig()
    lora: LoraConfig = LoraConfig()
    router: RouterConfig = RouterConfig()
    checkpoint: CheckpointConfig = setting(CheckpointConfig(), execution=True)
    parallel: ParallelConfig = setting(ParallelConfig(), execution=True)
    micro_batch_tokens: int | None = setting(None, least=1, execution=True)

    def check(self) -> None:
        super().check()
        self.check_kind(self.kind)
        if self.steps is not None and self.epochs is not None:
            raise ConfigError("epochs", "set either this or steps, and the other to null.")

    def total_steps(self, steps_per_epoch: int) -> int:
        return self.steps or max(1, round((self.epochs or 1) * steps_per_epoch))

    @property
    def reserve(self) -> int:
        """The part of `max_length` that is kept free for generated tokens."""
        return 0


@dataclass(frozen=True, kw_only=True)
class PretrainConfig(TrainConfig):
    kind: ClassVar[Kind] = "text"

    router: PretrainRouterConfig = PretrainRouterConfig()


@dataclass(frozen=True, kw_only=True)
class SftConfig(TrainConfig):
    kind: ClassVar[Kind] = "sft"
