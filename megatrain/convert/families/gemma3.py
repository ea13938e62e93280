"""Gemma 3's text model: norms on both sides of each sublayer, and most layers with a window and a base of their own."""

from typing import Any

from megatrain.config.model import ModelSettings
from megatrain.convert.families.contract import Config, first_outside
from megatrain.convert.families.llama import LlamaLike, Modules


class Gemma3(LlamaLike):
    model_type = "gemma3_text"
    architecture = "Gemma3ForCausalLM"
    kind = "gemma3"
    has_layer_types = True

    def read_fields(self, config: Config) -> dict[str, Any]:
        return super().read_fields(config) | {
            "softmax_scale": config["query_pre_attn_scalar"] ** -0.5,
            "window_rope_theta": config["rope_parameters"]["sliding_attention"]["rope_theta"],
        }

    def rope_of(self, config: Config) -> Config:
        return config["rope_parameters"]["full_attention"]

    def supported(self, config: Config) -> dict[str, list[Any]]:
        absent = ["final_logit_softcapping", "attn_logit_softcapping", "use_bidirectional_attention"]
        supported = super().supported(config) | {"hidden_activation": ["gelu_pytorch_tanh", "gelu_new"]}
        del supported["hidden_act"]  # which some of its configs have, and it does not read
        return supported | {name: [None, False] for name in absent}

    def obstacle(self, config: Config) -> str | None:
        plain: dict[str, Any] = {"rope_type": ["default"], "partial_rotary_factor": [None, 1]}
        return super().obstacle(config) or first_outside(config["rope_parameters"]["sliding_attention"], plain)

    def write_config(self, settings: ModelSettings) -> Config:
        return super().write_config(settings) | {
            "sliding_window": settings.window_size or settings.max_position_embeddings,
            "query_pre_attn_scalar": round(settings.softmax_scale**-2)
            if settings.softmax_scale
            else settings.head_size,
            "rope_local_base_freq": settings.window_rope_theta or settings.rope_theta,
        }

    def block_modules(self, settings: ModelSettings) -> Modules:
        return super().block_modules(settings) | {
            "attention_output_norm": {"post_attention_layernorm": None},
            "feed_forward_norm": {"pre_feedforward_layernorm": None},
            "feed_forward_output_norm": {"post_feedforward_layernorm": None},
        }
