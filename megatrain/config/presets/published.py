"""Published models at their own sizes. The recipes are usual ones for those sizes, and not their makers'."""

from typing import Any

Preset = dict[str, Any]


def preset(model: str, layers: int, width: int, heads: int, context: int, lr: float, **more: Any) -> Preset:
    sizes = {"num_layers": layers, "hidden_size": width, "num_attention_heads": heads, "seq_length": context}
    # The warm-up and the final rate are fractions, so that they follow a user's own --train-iters and --lr.
    schedule = {"lr": lr, "lr_decay_style": "cosine", "lr_decay_ratio": 0.1, "lr_warmup_fraction": 0.02}
    return {"model": model, **sizes, **schedule, "weight_decay": 0.1, "adam_beta2": 0.95, **more}


def _large(model: str, layers: int, width: int, heads: int, key_heads: int, inner: int, **more: Any) -> Preset:
    usual = {"global_batch_size": 1024, "layernorm_epsilon": 1e-6, "rope_theta": 1e6}
    sizes = {"num_key_value_heads": key_heads, "ffn_hidden_size": inner}
    return preset(model, layers, width, heads, 4096, 3e-4 if width <= 5120 else 1.5e-4, **usual | sizes | more)


def _experts(count: int, chosen: int, inner: int) -> Preset:
    return {"num_experts": count, "topk": chosen, "moe_ffn_hidden_size": inner}


def _qwen3(*sizes: int, tied: bool = False) -> Preset:
    return _large("qwen3", *sizes) | {"kv_channels": 128, "untie_embeddings_and_output_weights": not tied}


def _hybrid(model: str, *sizes: int, values: int, tied: bool = False) -> Preset:
    """Return a Qwen3-Next or a Qwen3.5, whose delta nets have so many heads of `values`."""
    heads: Preset = {"linear_num_key_heads": 16, "linear_num_value_heads": values, "linear_key_head_dim": 128}
    return _large(model, *sizes, kv_channels=256, rope_theta=1e7, untie_embeddings_and_output_weights=not tied, **heads)


def _with_shared(count: int, chosen: int, inner: int) -> Preset:
    return _experts(count, chosen, inner) | {"moe_shared_expert_intermediate_size": inner}


def _qwen2_moe(*sizes: int, shared: int) -> Preset:
    mixture: Preset = {"moe_shared_expert_intermediate_size": shared, "moe_shared_expert_gate": True}
    return _large("llama", *sizes, add_qkv_bias=True, moe_norm_topk_prob=False, **mixture)


def _mixtral(*sizes: int) -> Preset:
    return _large("llama", *sizes, layernorm_epsilon=1e-5, num_experts=8, topk=2)


def _gemma3(layers: int, *sizes: int, window: int = 1024, head: int = 256) -> Preset:
    """Return a Gemma 3, in which five blocks with a window come before each without."""
    windows: Preset = {
        "window_size": window,
        "full_attention_layers": tuple(range(5, layers, 6)),
        "window_rope_theta": 1e4,
    }
    return _large("gemma3", layers, *sizes, kv_channels=head, **windows)


def _olmo2(*sizes: int) -> Preset:
    return _large("olmo2", *sizes, rope_theta=5e5)


_STRETCHED = {"rope_scaling_type": "linear", "rope_scaling_factor": 8.0}
_DEEPSEEK_V3 = {
    "rope_theta": 1e4,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "moe_dense_layers": (0, 1, 2),
    "moe_shared_expert_intermediate_size": 2048,
    "moe_router_num_groups": 8,
    "moe_router_group_topk": 4,
    "moe_router_topk_scaling_factor": 2.5,
}

# The sizes are the layers, the width, the heads, the key heads and the feed-forward layer's width.
PUBLISHED = {
    "qwen3-0.6b": _qwen3(28, 1024, 16, 8, 3072, tied=True),
    "qwen3-1.7b": _qwen3(28, 2048, 16, 8, 6144, tied=True),
    "qwen3-4b": _qwen3(36, 2560, 32, 8, 9728, tied=True),
    "qwen3-8b": _qwen3(36, 4096, 32, 8, 12288),
    "qwen3-14b": _qwen3(40, 5120, 40, 8, 17408),
    "qwen3-32b": _qwen3(64, 5120, 64, 8, 25600),
    "qwen3-30b-a3b": _qwen3(48, 2048, 32, 4, 6144) | _experts(128, 8, 768),
    "qwen3-235b-a22b": _qwen3(94, 4096, 64, 4, 12288) | _experts(128, 8, 1536),
    "qwen3-next-80b-a3b": _hybrid("qwen3-next", 48, 2048, 16, 2, 5120, values=32) | _with_shared(512, 10, 512),
    "qwen3.5-0.8b": _hybrid("qwen3.5", 24, 1024, 8, 2, 3584, values=16, tied=True),
    "qwen3.5-2b": _hybrid("qwen3.5", 24, 2048, 8, 2, 6144, values=16, tied=True),
    "qwen3.5-9b": _hybrid("qwen3.5", 32, 4096, 16, 4, 12288, values=32),
    "qwen3.5-27b": _hybrid("qwen3.5", 64, 5120, 24, 4, 17408, values=48),
    "qwen3.5-35b-a3b": _hybrid("qwen3.5", 40, 2048, 16, 2, 4096, values=32) | _with_shared(256, 8, 512),
    "qwen3.5-397b-a17b": _hybrid("qwen3.5", 60, 4096, 32, 2, 10240, values=64) | _with_shared(512, 10, 1024),
    "qwen1.5-moe-a2.7b": _qwen2_moe(24, 2048, 16, 16, 5632, shared=5632) | _experts(60, 4, 1408),
    "qwen2-57b-a14b": _qwen2_moe(28, 3584, 28, 4, 18944, shared=20480) | _experts(64, 8, 2560),
    "mixtral-8x7b": _mixtral(32, 4096, 32, 8, 14336),
    "mixtral-8x22b": _mixtral(56, 6144, 48, 8, 16384),
    "gemma3-270m": _gemma3(18, 640, 4, 1, 2048, window=512),
    "gemma3-1b": _gemma3(26, 1152, 4, 1, 6912, window=512),
    "gemma3-4b": _gemma3(34, 2560, 8, 4, 10240) | _STRETCHED,
    "gemma3-12b": _gemma3(48, 3840, 16, 8, 15360) | _STRETCHED,
    "gemma3-27b": _gemma3(62, 5376, 32, 16, 21504, head=128) | _STRETCHED | {"softmax_scale": 168**-0.5},
    "olmo2-1b": _olmo2(16, 2048, 16, 16, 8192),
    "olmo2-7b": _olmo2(32, 4096, 32, 32, 11008),
    "olmo2-13b": _olmo2(40, 5120, 40, 40, 13824),
    "olmo2-32b": _olmo2(64, 5120, 40, 8, 27648),
    "deepseek-v3": _large("deepseek", 61, 7168, 128, 128, 18432, **_DEEPSEEK_V3) | _experts(256, 8, 2048),
}

# By the start of a preset's name. The first that fits counts.
VOCABULARIES = {
    "llama3": 128_256,
    "llama": 32_000,
    "mixtral": 32_000,
    "qwen3-moe": 32_000,
    "qwen3-next-140m": 32_000,
    "qwen3.5-50m": 32_000,
    "qwen3.5": 248_320,
    "qwen": 151_936,
    "gemma3": 262_144,
    "olmo2": 100_352,
    "deepseek": 129_280,
    "": 50_257,
}
