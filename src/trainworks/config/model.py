"""What the decoder looks like, and where its weights come from."""

from dataclasses import dataclass
from typing import Literal

from trainworks.config.section import Section, setting
from trainworks.errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class ModelSpec(Section):
    """An architecture. `vocab_size` may be left for the tokenizer to decide."""

    family: Literal["llama"] = "llama"
    vocab_size: int | None = setting(None, least=1)
    layers: int = setting(4, least=1)
    hidden_size: int = setting(128, least=1)
    mlp_size: int = setting(384, least=1)
    heads: int = setting(4, least=1)
    kv_heads: int = setting(4, least=1)
    head_size: int = setting(32, least=2)
    max_positions: int = setting(2048, least=2)
    rope_theta: float = setting(10000.0, above=0)
    norm_eps: float = setting(1e-5, above=0)
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_embeddings: bool = True
    init_std: float = setting(0.02, above=0)

    def check(self) -> None:
        if self.heads % self.kv_heads:
            raise ConfigError("kv_heads", f"must divide heads ({self.heads}), got {self.kv_heads}.")
        if self.head_size % 2:
            raise ConfigError("head_size", f"rotary positions need it even, got {self.head_size}.")


@dataclass(frozen=True, kw_only=True)
class ModelConfig(Section):
    """A pretrained model (a hub id or a folder), or a spec to start from random weights."""

    pretrained: str | None = None
    spec: ModelSpec | None = None

    def check(self) -> None:
        if self.pretrained is not None and self.spec is not None:
            raise ConfigError(
                "pretrained",
                "a pretrained model brings its own architecture, but model.spec is set too. "
                "Add recipe=finetune, and drop any model= preset.",
            )
