"""Ouro (arXiv 2510.25741), which runs its layers several times."""

from trainworks.model.families.family import in_layers
from trainworks.model.families.llama import SIZES
from trainworks.model.families.qwen import Qwen2


class Ouro(Qwen2):
    architecture = "OuroForCausalLM"
    traits = {"norm_placement": "sandwich", "exit_gate": True}
    fields = SIZES | {"loops": "total_ut_steps"}
    defaults = {**Qwen2.defaults, "total_ut_steps": 4}
    # Every token takes every loop.
    fixed = {"early_exit_threshold": 1.0, "early_exit_step": None}
    names = {
        **Qwen2.names,
        "exit_gate": "model.early_exit_gate",
        **in_layers(
            {
                "attention_post_norm": "input_layernorm_2",
                "mlp_post_norm": "post_attention_layernorm_2",
            }
        ),
    }
