"""Phi-1, 1.5 and 2."""

from typing import Any

from trainworks.config.model import ModelSpec
from trainworks.model.families.family import HubConfig, in_layers
from trainworks.model.families.llama import SIZES, Llama


class Phi(Llama):
    architecture = "PhiForCausalLM"
    traits = {
        "norm": "layer",
        "norm_placement": "parallel",
        "mlp": "plain",
        "activation": "gelu_tanh",
        "attention_bias": True,
        "mlp_bias": True,
        "head_bias": True,
    }
    fields = SIZES | {"norm_eps": "layer_norm_eps"}
    defaults = {
        **Llama.defaults,
        "vocab_size": 51200,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 24,
        "layer_norm_eps": 1e-5,
        "hidden_act": "gelu_new",
        "partial_rotary_factor": 0.5,
    }
    dropouts = ("resid_pdrop", "embd_pdrop")
    names = {
        **Llama.names,
        "norm": "model.final_layernorm",
        **in_layers(
            {
                "attention.output": "self_attn.dense",
                "attention.query_norm": "self_attn.q_layernorm",
                "attention.key_norm": "self_attn.k_layernorm",
                "mlp.up": "mlp.fc1",
                "mlp.down": "mlp.fc2",
            }
        ),
    }

    def read(self, config: HubConfig) -> dict[str, Any]:
        return super().read(config) | {"qk_norm": "head" if config.get("qk_layernorm") else "none"}

    def write(self, spec: ModelSpec) -> dict[str, Any]:
        own = {"qk_layernorm": spec.qk_norm == "head", "partial_rotary_factor": spec.rope.fraction}
        return super().write(spec) | own
