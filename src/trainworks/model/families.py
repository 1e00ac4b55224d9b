"""Hugging Face configs and tensor names, mapped both ways. Nothing here imports torch."""

import json
import re
from pathlib import Path
from typing import Any

from trainworks.config.model import ModelSpec
from trainworks.config.parse import parse
from trainworks.errors import ConfigError, UserError

# spec field -> (config.json key, the default that transformers gives it)
_FIELDS: dict[str, tuple[str, Any]] = {
    "vocab_size": ("vocab_size", 32000),
    "layers": ("num_hidden_layers", 32),
    "hidden_size": ("hidden_size", 4096),
    "mlp_size": ("intermediate_size", 11008),
    "heads": ("num_attention_heads", 32),
    "kv_heads": ("num_key_value_heads", None),
    "head_size": ("head_dim", None),
    "max_positions": ("max_position_embeddings", 2048),
    "norm_eps": ("rms_norm_eps", 1e-6),
    "attention_bias": ("attention_bias", False),
    "mlp_bias": ("mlp_bias", False),
    "tie_embeddings": ("tie_word_embeddings", False),
    "init_std": ("initializer_range", 0.02),
}

# Keys that would change the maths, with the one value that the decoder implements.
_FIXED: dict[str, Any] = {
    "hidden_act": "silu",
    "attention_dropout": 0.0,
    "partial_rotary_factor": 1.0,
    "quantization_config": None,
    "rope_type": "default",
    "type": "default",
}

_NAMES = {
    "embedding": "model.embed_tokens",
    "blocks.{}.attention_norm": "model.layers.{}.input_layernorm",
    "blocks.{}.attention.query": "model.layers.{}.self_attn.q_proj",
    "blocks.{}.attention.key": "model.layers.{}.self_attn.k_proj",
    "blocks.{}.attention.value": "model.layers.{}.self_attn.v_proj",
    "blocks.{}.attention.output": "model.layers.{}.self_attn.o_proj",
    "blocks.{}.mlp_norm": "model.layers.{}.post_attention_layernorm",
    "blocks.{}.mlp.gate": "model.layers.{}.mlp.gate_proj",
    "blocks.{}.mlp.up": "model.layers.{}.mlp.up_proj",
    "blocks.{}.mlp.down": "model.layers.{}.mlp.down_proj",
    "norm": "model.norm",
    "head": "lm_head",
}


def hub_name(name: str) -> str:
    """What Hugging Face calls one of the decoder's parameters."""
    module, leaf = name.rsplit(".", 1)
    return _NAMES[re.sub(r"\d+", "{}", module)].format(*re.findall(r"\d+", module)) + f".{leaf}"


def read_spec(folder: Path) -> ModelSpec:
    """The architecture of a Hugging Face folder. What the decoder can't match is refused."""
    path = folder / "config.json"
    try:
        config = json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise UserError(f"{folder} is not a Hugging Face model folder: {error}.") from None
    if config.get("model_type") != "llama":
        raise UserError(f"{path}: model_type {config.get('model_type')!r} is not one of: llama.")
    config |= config.get("rope_scaling") or config.get("rope_parameters") or {}
    for key, supported in _FIXED.items():
        if config.get(key) not in (None, supported):
            raise UserError(f"{path}: {key} is {config[key]!r}; only {supported!r} is supported.")
    values = {field: config.get(key, default) for field, (key, default) in _FIELDS.items()}
    values["kv_heads"] = values["kv_heads"] or values["heads"]
    values["head_size"] = values["head_size"] or values["hidden_size"] // values["heads"]
    try:
        return parse(ModelSpec, values | {"rope_theta": config.get("rope_theta", 10000.0)})
    except ConfigError as error:
        raise UserError(f"{path}: {error}") from None


def hub_config(spec: ModelSpec) -> dict[str, Any]:
    """The content of config.json. RoPE is spelt both ways, for transformers 4 and 5."""
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_act": "silu",
        **{key: getattr(spec, field) for field, (key, _) in _FIELDS.items()},
        "rope_theta": spec.rope_theta,
        "rope_parameters": {"rope_type": "default", "rope_theta": spec.rope_theta},
    }
