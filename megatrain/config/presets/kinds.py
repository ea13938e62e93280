"""The sets of flags that `--model` names."""

from typing import Any


def _basic(llama: bool) -> dict[str, Any]:
    return {
        "use_rotary_position_embeddings": llama,
        "normalization": "rmsnorm" if llama else "layernorm",
        "swiglu": llama,
        "disable_bias_linear": llama,
        "untie_embeddings_and_output_weights": llama,
        "block_lm": False,
    }


_GEMMA3 = {
    "swiglu": False,
    "geglu": True,
    "qk_layernorm": True,
    "norm_position": "both",
    "apply_layernorm_1p": True,
    "scale_embeddings": True,
    "untie_embeddings_and_output_weights": False,
}
_DEEPSEEK = {
    "multi_latent_attention": True,
    "rotary_interleaved": True,
    "moe_router_score_function": "sigmoid",
    "moe_router_enable_expert_bias": True,
}

MODEL_KINDS = {
    "gpt": _basic(llama=False),
    "llama": _basic(llama=True),
    "glm": _basic(llama=False) | {"block_lm": True},
    "qwen3": _basic(llama=True) | {"qk_layernorm": True},
    "gemma3": _basic(llama=True) | _GEMMA3,
    "olmo2": _basic(llama=True) | {"qk_norm_across_heads": True, "norm_position": "after"},
    "deepseek": _basic(llama=True) | _DEEPSEEK,
}
