"""Qwen3, a Llama that normalises each head's queries and keys, and Qwen3-MoE, its mixture of many small experts."""

from typing import Any

from megatrain.convert.families.contract import Config
from megatrain.convert.families.qwen2 import QwenLike, QwenMixture


class Qwen3(QwenLike):
    model_type = "qwen3"
    architecture = "Qwen3ForCausalLM"
    kind = "qwen3"


class Qwen3Moe(QwenMixture):
    model_type = "qwen3_moe"
    architecture = "Qwen3MoeForCausalLM"
    kind = "qwen3"
    has_layer_types = False  # a window is for all its layers

    def read_fields(self, config: Config) -> dict[str, Any]:
        return super().read_fields(config) | {"window_size": config["sliding_window"]}
