"""Named sets of settings: the model families, and known models with a recipe."""

from typing import Any

from megatrain.config.options import Choices


def _family(llama: bool) -> dict[str, Any]:
    return {
        "use_rotary_position_embeddings": llama,
        "normalization": "rmsnorm" if llama else "layernorm",
        "swiglu": llama,
        "disable_bias_linear": llama,
        "untie_embeddings_and_output_weights": llama,
        "block_lm": False,
    }


FAMILIES = {"gpt": _family(llama=False), "llama": _family(llama=True), "glm": _family(llama=False) | {"block_lm": True}}


def _preset(model: str, layers: int, width: int, heads: int, context: int, lr: float, **more: Any) -> dict[str, Any]:
    sizes = {"num_layers": layers, "hidden_size": width, "num_attention_heads": heads, "seq_length": context}
    # The warm-up and the final rate are fractions, so that they follow a user's own --train-iters and --lr.
    schedule = {"lr": lr, "lr_decay_style": "cosine", "lr_decay_ratio": 0.1, "lr_warmup_fraction": 0.02}
    return {"model": model, **sizes, **schedule, "weight_decay": 0.1, "adam_beta2": 0.95, **more}


_LLAMA3 = {"num_key_value_heads": 8, "rope_theta": 500_000.0, "global_batch_size": 512}
_LLAMA2 = {"global_batch_size": 1024}

_MODERN = {
    "swiglu": False,
    "squared_relu": True,
    "qk_layernorm": True,
    "zero_init_projections": True,
    "value_residual": True,
    "optimizer": "muon",
    "lr_decay_style": "linear",
    "lr_decay_ratio": 0.0,
}
_TIED = {"untie_embeddings_and_output_weights": False, "embedding_lr_scale": 4.0}
_SHAKESPEARE = {
    "tokenizer": "char",
    "split": "90,10,0",
    "global_batch_size": 8,
    "train_iters": 300,
    "eval_iters": 225,
    "rope_theta": 200.0,  # for so short a context
    "muon_momentum": 0.85,  # and so few steps
}


def _modern(layers: int, width: int, heads: int, context: int, lr: float, **more: Any) -> dict[str, Any]:
    return _preset("llama", layers, width, heads, context, lr, **_MODERN, lr_base_width=width, **more)


PRESETS = {
    "shakespeare-char": _modern(4, 128, 4, 64, 5e-3, **_SHAKESPEARE),
    "modern-30m": _modern(6, 384, 6, 256, 2e-3, **_TIED),
    "modern-124m": _modern(12, 768, 12, 1024, 1e-3, **_TIED, global_batch_size=512),
    "tiny": _preset("gpt", 2, 64, 2, 64, 3e-3),
    "gpt-30m": _preset("gpt", 6, 384, 6, 256, 1e-3),
    "gpt2": _preset("gpt", 12, 768, 12, 1024, 6e-4, global_batch_size=512),
    "gpt2-medium": _preset("gpt", 24, 1024, 16, 1024, 3e-4, global_batch_size=512),
    "gpt2-large": _preset("gpt", 36, 1280, 20, 1024, 2.5e-4, global_batch_size=512),
    "gpt2-xl": _preset("gpt", 48, 1600, 25, 1024, 2e-4, global_batch_size=512),
    "gpt-1.3b": _preset("gpt", 24, 2048, 16, 2048, 2e-4, global_batch_size=512),
    "glm-tiny": _preset("glm", 2, 128, 4, 64, 3e-3),
    "glm-base": _preset("glm", 12, 768, 12, 512, 4e-4, global_batch_size=1024),
    "glm-large": _preset("glm", 24, 1024, 16, 512, 2e-4, global_batch_size=1024),
    "llama-tiny": _preset("llama", 4, 128, 4, 128, 3e-3, num_key_value_heads=2),
    "llama-100m": _preset("llama", 8, 768, 12, 1024, 6e-4, num_key_value_heads=4),
    "llama2-7b": _preset("llama", 32, 4096, 32, 4096, 3e-4, ffn_hidden_size=11008, **_LLAMA2),
    "llama2-13b": _preset("llama", 40, 5120, 40, 4096, 3e-4, ffn_hidden_size=13824, **_LLAMA2),
    "llama2-70b": _preset("llama", 80, 8192, 64, 4096, 1.5e-4, ffn_hidden_size=28672, num_key_value_heads=8, **_LLAMA2),
    "llama3-8b": _preset("llama", 32, 4096, 32, 8192, 3e-4, ffn_hidden_size=14336, **_LLAMA3),
    "llama3-70b": _preset("llama", 80, 8192, 64, 8192, 1.5e-4, ffn_hidden_size=28672, **_LLAMA3),
}


def assumed_vocabulary(choices: Choices) -> int | None:
    """Return the vocabulary size for a run with no data, unless the choices give one: GPT-2's, except for a Llama."""
    if choices.keys() & {"vocab_size", "tokenizer", "vocab_file", "load_pretrained", "load"}:
        return None
    preset = choices["preset"].value if "preset" in choices else ""
    return 128_256 if preset.startswith("llama3") else 32_000 if preset.startswith("llama") else 50_257
