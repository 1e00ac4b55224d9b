"""How a stage executes. Estimate writes a plan; the launcher and the trainer read it."""

from dataclasses import dataclass
from typing import Literal

from trainworks.config.section import Section, setting
from trainworks.config.training import ParallelConfig

Device = Literal["cpu", "cuda"]
Precision = Literal["fp32", "bf16"]


@dataclass(frozen=True, kw_only=True)
class Plan(Section):
    """`rollout_prompts` is how many prompts a rank samples for at once, where it samples."""

    device: Device = "cpu"
    precision: Precision = "fp32"
    operators: Literal["fast", "plain"] = "fast"
    parallel: ParallelConfig = ParallelConfig()
    micro_batch_tokens: int = setting(2048, least=1)
    rollout_prompts: int = setting(8, least=1)


def choose_precision(asked: Precision | Literal["auto"], device: Device) -> Precision:
    if asked != "auto":
        return asked
    return "bf16" if device == "cuda" else "fp32"
