"""How the GPT-2, Llama, Mistral and Qwen2 of `transformers` correspond to the built-in model, in both directions.

A mixture of experts goes out as a Mixtral or a Qwen2-MoE.
"""

from dataclasses import dataclass
from typing import Any

from megatrain.config.presets import FAMILIES
from megatrain.config.settings import ModelSettings
from megatrain.errors import InputError

SUPPORTED = ["gpt2", "llama", "mistral", "qwen2"]

_LLAMA3_BANDS = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
_GPT2_NAMES = {
    "num_layers": "n_layer",
    "hidden_size": "n_embd",
    "num_attention_heads": "n_head",
    "ffn_hidden_size": "n_inner",
    "max_position_embeddings": "n_positions",
    "vocab_size": "vocab_size",
    "layernorm_epsilon": "layer_norm_epsilon",
    "hidden_dropout": "resid_pdrop",
    "attention_dropout": "attn_pdrop",
}
_LLAMA_NAMES = {
    "num_layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "num_attention_heads": "num_attention_heads",
    "num_key_value_heads": "num_key_value_heads",
    "ffn_hidden_size": "intermediate_size",
    "max_position_embeddings": "max_position_embeddings",
    "vocab_size": "vocab_size",
    "layernorm_epsilon": "rms_norm_eps",
    "attention_dropout": "attention_dropout",
}


@dataclass(frozen=True)
class Part:
    """One of their tensors. Ours is its parts' rows, one after another."""

    name: str
    rows: int | None = None  # None if it is the only part
    transposed: bool = False


def parts_of(name: str, settings: ModelSettings) -> list[Part]:
    """Their tensors for one of ours."""
    is_gpt2 = not settings.use_rotary_position_embeddings
    module, kind = name.rsplit(".", 1)
    if module in ("head", "score"):
        return [Part("lm_head.weight" if module == "head" else name)]
    if not module.startswith("blocks."):
        gpt2 = {"embedding.tokens": "wte", "embedding.positions": "wpe", "norm": "ln_f"}
        llama = {"embedding.tokens": "embed_tokens", "norm": "norm"}
        return [Part(f"transformer.{gpt2[module]}.{kind}" if is_gpt2 else f"model.{llama[module]}.{kind}")]

    _, layer, module = module.split(".", 2)
    if is_gpt2:
        theirs = {
            "attention_norm": "ln_1",
            "attention.qkv": "attn.c_attn",
            "attention.out": "attn.c_proj",
            "feed_forward_norm": "ln_2",
            "feed_forward.up": "mlp.c_fc",
            "feed_forward.out": "mlp.c_proj",
        }[module]
        return [Part(f"transformer.h.{layer}.{theirs}.{kind}", transposed=kind == "weight" and "norm" not in module)]
    if module.startswith(("feed_forward.router", "feed_forward.experts")):
        return _expert_parts(f"model.layers.{layer}", module, settings)
    queries, keys = settings.query_size, settings.key_size
    rows: dict[str, Any] = {
        "attention_norm": {"input_layernorm": None},
        "attention.qkv": {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys},
        "attention.out": {"self_attn.o_proj": None},
        "feed_forward_norm": {"post_attention_layernorm": None},
        "feed_forward.up": {"mlp.gate_proj": settings.ffn_hidden_size, "mlp.up_proj": settings.ffn_hidden_size},
        "feed_forward.out": {"mlp.down_proj": None},
    }
    return [Part(f"model.layers.{layer}.{theirs}.{kind}", count) for theirs, count in rows[module].items()]


def _expert_parts(layer: str, module: str, settings: ModelSettings) -> list[Part]:
    mixture = "block_sparse_moe" if _is_mixtral(settings) else "mlp"
    gate, up, down = ("w1", "w3", "w2") if _is_mixtral(settings) else ("gate_proj", "up_proj", "down_proj")
    if module.endswith("router"):
        return [Part(f"{layer}.{mixture}.gate.weight")]
    *_, number, kind = module.split(".")
    rows = dict.fromkeys([gate, up], settings.ffn_hidden_size) if kind == "up" else {down: None}
    return [Part(f"{layer}.{mixture}.experts.{number}.{name}.weight", count) for name, count in rows.items()]


def _is_mixtral(settings: ModelSettings) -> bool:
    """Qwen2-MoE can also leave a lone gate as it is, and have plain layers between."""
    return settings.topk > 1 and settings.expert_interval == 1 and not settings.add_qkv_bias


def idle_tensors(settings: ModelSettings) -> dict[str, tuple[int, ...]]:
    """The shapes of their tensors that do nothing when they are zero: Qwen2-MoE's shared experts."""
    row, column = (1, settings.hidden_size), (settings.hidden_size, 1)
    shapes = {"_gate": row, ".gate_proj": row, ".up_proj": row, ".down_proj": column}
    return {
        f"model.layers.{layer}.mlp.shared_expert{name}.weight": shape
        for layer in ([] if _is_mixtral(settings) else settings.expert_layers)
        for name, shape in shapes.items()
    }


def settings_of(config: dict[str, Any]) -> ModelSettings | None:
    """`config` is one of `transformers`, with its defaults filled in. None if the built-in model can't be that."""
    kind = config["model_type"]
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    needs: dict[str, list[Any]] = {
        "activation_function": ["gelu_new", "gelu_pytorch_tanh", "gelu_fast"],
        "scale_attn_weights": [True],
        "scale_attn_by_inverse_layer_idx": [False],
        "hidden_act": ["silu"],
        "use_sliding_window": [False],
        "mlp_bias": [config.get("attention_bias", False)],
        "rope_type": ["default", "llama3"],
        "type": ["default", "llama3"],
        **{key: [value] for key, value in _LLAMA3_BANDS.items()},
    }
    if kind not in SUPPORTED or any(
        (config | rope).get(key, allowed[0]) not in allowed for key, allowed in needs.items()
    ):
        return None
    untied: dict[str, Any] = {"untie_embeddings_and_output_weights": not config["tie_word_embeddings"]}
    if kind == "gpt2":
        sizes = {ours: config[theirs] for ours, theirs in _GPT2_NAMES.items()}
        sizes |= {"ffn_hidden_size": config["n_inner"] or 4 * config["n_embd"], "num_key_value_heads": config["n_head"]}
        return ModelSettings(model="gpt", **FAMILIES["gpt"] | sizes | untied)

    own: dict[str, Any] = {
        "rope_theta": rope.get("rope_theta") or config["rope_theta"],
        "kv_channels": config.get("head_dim"),
        "disable_bias_linear": not config.get("attention_bias"),
        "add_qkv_bias": kind == "qwen2",
        "window_size": config.get("sliding_window") if kind == "mistral" else None,
    }
    if rope.get("rope_type") == "llama3":
        own |= {
            "rope_scaling_factor": rope["factor"],
            "rope_original_context": rope["original_max_position_embeddings"],
        }
    sizes = {ours: config[theirs] for ours, theirs in _LLAMA_NAMES.items()}
    return ModelSettings(model="llama", **FAMILIES["llama"] | sizes | own | untied)


def is_exactly_built_in(config: dict[str, Any]) -> bool:
    """Whether a configuration that `settings_of` reads has none of the rarer fields that the built-in model lacks."""
    rope = config.get("rope_parameters") or {}
    return (
        (config | rope).get("partial_rotary_factor") in (None, 1)
        and set(config.get("layer_types") or []) <= {"full_attention"}
        and config.get("embd_pdrop") == config.get("resid_pdrop")
        and not config.get("add_cross_attention")
    )


def config_of(settings: ModelSettings, source: str) -> dict[str, Any]:
    """The content of config.json."""
    if settings.block_lm:
        raise InputError(f"{source} is a GLM, whose blank infilling transformers lacks; use megatrain.load_model")
    if settings.qk_layernorm or settings.squared_relu:
        raise InputError(
            f"{source} has QK-norm or the squared ReLU, which none of {', '.join(SUPPORTED)} has, so transformers "
            "could not load it; use megatrain.load_model"
        )
    traits = (settings.use_rotary_position_embeddings, settings.normalization, settings.swiglu)
    is_plain_llama = traits == (True, "rmsnorm", True) and settings.disable_bias_linear
    if settings.expert_layers and not (is_plain_llama and (_is_mixtral(settings) or not settings.window_size)):
        raise InputError(
            f"{source} has experts, which transformers has only in models like those of --model llama, so it could "
            "not load it; use megatrain.load_model"
        )
    common = {"tie_word_embeddings": not settings.untie_embeddings_and_output_weights}
    has_plain_heads = settings.head_size * settings.num_key_value_heads == settings.hidden_size
    if traits == (False, "layernorm", False) and has_plain_heads and not settings.window_size:
        sizes = {theirs: getattr(settings, ours) for ours, theirs in _GPT2_NAMES.items()}
        return (
            {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "embd_pdrop": settings.hidden_dropout}
            | sizes
            | common
        )

    biased, qkv_biased = not settings.disable_bias_linear, settings.add_qkv_bias and settings.disable_bias_linear
    if traits != (True, "rmsnorm", True) or (settings.window_size and (biased or qkv_biased)):
        raise InputError(
            f"{source} mixes parts in a way that none of {', '.join(SUPPORTED)} does, so transformers could not "
            "load it; use megatrain.load_model"
        )
    family = "Qwen2" if qkv_biased else "Mistral" if settings.window_size else "Llama"
    config: dict[str, Any] = {"model_type": family.lower(), "architectures": [f"{family}ForCausalLM"], **common}
    config |= _mixture_config(settings) if settings.expert_layers else {}
    config |= {theirs: getattr(settings, ours) for ours, theirs in _LLAMA_NAMES.items()}
    config |= {
        "head_dim": settings.head_size,
        "rope_theta": settings.rope_theta,
        "sliding_window": settings.window_size,
    }
    if biased:
        config |= {"attention_bias": True, "mlp_bias": True}
    if settings.rope_scaling_factor:
        scaling = {
            "factor": settings.rope_scaling_factor,
            "original_max_position_embeddings": settings.rope_original_context,
        }
        config["rope_scaling"] = {"rope_type": "llama3", **scaling, **_LLAMA3_BANDS}
    return config


def _mixture_config(settings: ModelSettings) -> dict[str, Any]:
    common = {"num_experts_per_tok": settings.topk, "router_aux_loss_coef": settings.moe_loss_coeff}
    if _is_mixtral(settings):
        kind = {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"]}
        return kind | common | {"num_local_experts": settings.num_experts}
    return common | {
        "model_type": "qwen2_moe",
        "architectures": ["Qwen2MoeForCausalLM"],
        "num_experts": settings.num_experts,
        "moe_intermediate_size": settings.ffn_hidden_size,
        "shared_expert_intermediate_size": 1,
        "decoder_sparse_step": settings.expert_interval,
        "norm_topk_prob": settings.topk > 1,
        "qkv_bias": settings.add_qkv_bias,
    }
