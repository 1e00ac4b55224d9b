"""Settings that decide which tokens are prepared."""

from dataclasses import dataclass
from typing import Literal

from trainworks.config.section import Section, setting
from trainworks.errors import ConfigError

Kind = Literal["text", "sft", "preference", "prompts"]
Data = str | tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class TokenizerConfig(Section):
    """`path` is a hub id or a folder; by default the pretrained model's, else one is trained."""

    path: str | None = None
    vocab_size: int = setting(8192, least=260)


@dataclass(frozen=True, kw_only=True)
class ValidationConfig(Section):
    """Held-out rows: their own files, or a fraction of the training data."""

    data: Data | None = None
    fraction: float = setting(0.0, least=0, below=1)

    def check(self) -> None:
        if self.data is not None and self.fraction:
            raise ConfigError("fraction", "set either this or validation.data, not both.")


@dataclass(frozen=True, kw_only=True)
class DataConfig(Section):
    """All that decides a stage's shards, besides the tokenizer."""

    data: Data | None = None
    max_length: int = setting(1024, least=2)
    validation: ValidationConfig = ValidationConfig()
