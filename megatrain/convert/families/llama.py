"""Llama: rotary positions, RMSNorm and SwiGLU. Families that differ from it in a few points subclass it."""

from collections.abc import Sequence
from typing import Any

from megatrain.config import presets
from megatrain.config.settings import ModelSettings
from megatrain.convert.families.contract import LLAMA3_BANDS, Config, Family, Part

# In each table the built-in model's name is the key.
_FIELDS = {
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
_OUTER_MODULES = {"embedding.tokens": "embed_tokens", "norm": "norm"}


class Llama(Family):
    model_type = "llama"
    architecture = "LlamaForCausalLM"
    backbone = "model"

    def read_config(self, config: Config) -> ModelSettings:
        rope = config["rope_parameters"]
        values = {ours: config[theirs] for ours, theirs in _FIELDS.items()}
        values["rope_theta"] = rope["rope_theta"]
        values["kv_channels"] = config.get("head_dim")
        values["disable_bias_linear"] = not config.get("attention_bias")
        values["untie_embeddings_and_output_weights"] = not config["tie_word_embeddings"]
        if rope.get("rope_type") == "llama3":
            values["rope_scaling_factor"] = rope["factor"]
            values["rope_original_context"] = rope["original_max_position_embeddings"]
        return ModelSettings(model="llama", **presets.FAMILIES["llama"] | values)

    def can_export(self, settings: ModelSettings) -> bool:
        has_only_qkv_bias = settings.add_qkv_bias and settings.disable_bias_linear
        return has_llama_layers(settings) and not (has_only_qkv_bias or settings.window_size or settings.expert_layers)

    def write_config(self, settings: ModelSettings) -> Config:
        config = {theirs: getattr(settings, ours) for ours, theirs in _FIELDS.items()}
        config["head_dim"] = settings.head_size
        config["rope_theta"] = settings.rope_theta
        config["sliding_window"] = settings.window_size
        if not settings.disable_bias_linear:
            config |= {"attention_bias": True, "mlp_bias": True}
        if settings.rope_scaling_factor:
            config["rope_scaling"] = {
                "rope_type": "llama3",
                "factor": settings.rope_scaling_factor,
                "original_max_position_embeddings": settings.rope_original_context,
                **LLAMA3_BANDS,
            }
        if settings.expert_layers:
            config |= {"num_experts_per_tok": settings.topk, "router_aux_loss_coef": settings.moe_loss_coeff}
        return config

    def parts_of(self, name: str, settings: ModelSettings) -> list[Part]:
        module, kind = name.rsplit(".", 1)
        if module in _OUTER_MODULES:
            return [Part(f"model.{_OUTER_MODULES[module]}.{kind}")]
        _, layer, module = module.split(".", 2)
        parts = self.block_modules(settings)[module]
        return [Part(f"model.layers.{layer}.{theirs}.{kind}", rows) for theirs, rows in parts.items()]

    def block_modules(self, settings: ModelSettings) -> dict[str, dict[str, Any]]:
        """Map each module of a built-in block to its Hugging Face modules, with their rows if there are several."""
        keys = settings.key_size
        inner = settings.ffn_hidden_size
        return {
            "attention_norm": {"input_layernorm": None},
            "attention.qkv": {
                "self_attn.q_proj": settings.query_size,
                "self_attn.k_proj": keys,
                "self_attn.v_proj": keys,
            },
            "attention.out": {"self_attn.o_proj": None},
            "feed_forward_norm": {"post_attention_layernorm": None},
            "feed_forward.up": {"mlp.gate_proj": inner, "mlp.up_proj": inner},
            "feed_forward.out": {"mlp.down_proj": None},
        }


def has_llama_layers(settings: ModelSettings) -> bool:
    """Return whether the positions, norms and activation are Llama's."""
    return (
        settings.use_rotary_position_embeddings
        and settings.normalization == "rmsnorm"
        and settings.swiglu
        and not (settings.qk_layernorm or settings.squared_relu)
    )


def expert_modules(settings: ModelSettings, mixture: str, layers: Sequence[str]) -> dict[str, dict[str, Any]]:
    """Return the `block_modules` of a mixture, whose experts call their gate, up and down projections `layers`."""
    modules: dict[str, dict[str, Any]] = {"feed_forward.router": {f"{mixture}.gate": None}}
    for expert in range(settings.num_experts):
        gate, up, down = (f"{mixture}.experts.{expert}.{layer}" for layer in layers)
        modules[f"feed_forward.experts.{expert}.up"] = dict.fromkeys([gate, up], settings.ffn_hidden_size)
        modules[f"feed_forward.experts.{expert}.out"] = {down: None}
    return modules
