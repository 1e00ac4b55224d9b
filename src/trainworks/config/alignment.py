"""Settings of DPO and GRPO."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from trainworks.config.data import Kind
from trainworks.config.section import setting
from trainworks.config.training import TrainConfig
from trainworks.errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class DpoConfig(TrainConfig):
    kind: ClassVar[Kind] = "preference"

    beta: float = setting(0.1, above=0)


@dataclass(frozen=True, kw_only=True)
class GrpoConfig(TrainConfig):
    """`beta` weighs the KL penalty; at 0 no reference model is kept."""

    kind: ClassVar[Kind] = "prompts"

    group_size: int = setting(8, least=2)
    max_new_tokens: int = setting(256, least=1)
    temperature: float = setting(1.0, above=0)
    beta: float = setting(0.0, least=0)
    rewards: tuple[Literal["math"], ...] = ("math",)

    def check(self) -> None:
        super().check()
        check_room(self.max_new_tokens, self.max_length)
        if not self.rewards:
            raise ConfigError("rewards", "needs at least one reward, such as [math].")

    @property
    def reserve(self) -> int:
        return self.max_new_tokens


def check_room(max_new_tokens: int, max_length: int) -> None:
    if max_new_tokens >= max_length:
        raise ConfigError(
            "max_new_tokens",
            f"{max_new_tokens} leaves no room for a prompt within max_length ({max_length}). "
            "Lower it, or raise max_length.",
        )
