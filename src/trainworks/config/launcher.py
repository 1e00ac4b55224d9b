"""Where jobs run and what they ask for."""

import dataclasses
import re
from dataclasses import dataclass
from typing import Literal

from trainworks.config.section import Section, setting
from trainworks.errors import ConfigError

_SLURM_ONLY = ("partition", "account", "qos", "minutes", "memory_gb", "ranks_per_node", "setup")


@dataclass(frozen=True, kw_only=True)
class LauncherConfig(Section):
    """A job has one task per rank, and on CUDA one GPU per task."""

    name: Literal["local", "slurm"] = "local"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    max_jobs: int | None = setting(None, least=1)
    cpus_per_rank: int | None = setting(None, least=1)
    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    minutes: int | None = setting(None, least=1)
    memory_gb: float | None = setting(None, above=0)
    ranks_per_node: int | None = setting(None, least=1)
    setup: tuple[str, ...] = ()

    def check(self) -> None:
        for field in dataclasses.fields(self):
            changed = getattr(self, field.name) != field.default
            if self.name == "local" and field.name in _SLURM_ONLY and changed:
                raise ConfigError(field.name, "applies to SLURM only. Add launcher=slurm.")
        for name in ("partition", "account", "qos"):
            value = getattr(self, name)
            if value is not None and not re.fullmatch(r"[\w.,@:+-]+", value):
                raise ConfigError(name, f"{value!r} is not a name that SLURM accepts.")

    def nodes(self, ranks: int) -> int:
        return -(-ranks // (self.ranks_per_node or ranks))
