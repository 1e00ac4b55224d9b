"""What a rank holds at the peak of each phase of a step. Estimates and measurements share it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

GIB = 2**30

PHASES = ("rollout", "reference", "forward", "backward", "optimizer")
COMPONENTS = ("parameters", "gradients", "optimizer", "activations", "kv_cache", "workspace")


@dataclass(frozen=True)
class Footprint:
    """Bytes in tensors, by phase and component. Phases that don't occur are absent.

    `host` is the most that a GPU's rank keeps in host memory.
    """

    phases: dict[str, dict[str, int]]
    host: int = 0

    @property
    def totals(self) -> dict[str, int]:
        return {phase: sum(parts.values()) for phase, parts in self.phases.items()}

    @property
    def peak(self) -> int:
        return max(self.totals.values())

    @property
    def phase(self) -> str:
        return max(self.phases, key=self.totals.__getitem__)

    def record(self) -> dict[str, Any]:
        peak = {"peak_bytes": self.peak, "peak_phase": self.phase}
        return peak | {"host_bytes": self.host, "phases": self.phases}

    @classmethod
    def of(cls, record: dict[str, Any]) -> "Footprint":
        phases = {
            phase: {name: int(parts[name]) for name in COMPONENTS}
            for phase, parts in record["phases"].items()
        }
        return cls(phases, int(record["host_bytes"]))


def fullest(ranks: Iterable[Footprint]) -> Footprint:
    """Each phase as on the rank that needs most in it."""
    ranks = list(ranks)
    phases = {
        phase: max(found, key=lambda parts: sum(parts.values()))
        for phase in PHASES
        if (found := [rank.phases[phase] for rank in ranks if phase in rank.phases])
    }
    return Footprint(phases, max(rank.host for rank in ranks))


def in_units(size: float) -> str:
    return f"{size / GIB:,.2f} GiB" if abs(size) >= GIB / 2 else f"{size / 2**20:,.1f} MiB"
