"""Qwen2, a Llama with biases on its queries, keys and values, and Qwen2-MoE, its mixture of experts."""

from dataclasses import replace
from typing import Any

from megatrain.config.settings import ModelSettings
from megatrain.convert.families.contract import Config
from megatrain.convert.families.llama import Llama, expert_modules, has_llama_layers


class Qwen2(Llama):
    model_type = "qwen2"
    architecture = "Qwen2ForCausalLM"

    def read_config(self, config: Config) -> ModelSettings:
        return replace(super().read_config(config), add_qkv_bias=True)

    def can_export(self, settings: ModelSettings) -> bool:
        return _has_qwen2_layers(settings) and settings.add_qkv_bias and not settings.expert_layers

    def tokenizer_fallback(self, settings: ModelSettings) -> ModelSettings:
        # AutoTokenizer gives every Qwen2 Qwen's own rules. A Llama whose other biases are zero is the same model.
        return replace(settings, disable_bias_linear=False)


class Qwen2Moe(Llama):
    """Unlike Mixtral, it can leave a single gate unnormalised, and have dense layers between its mixtures."""

    model_type = "qwen2_moe"
    architecture = "Qwen2MoeForCausalLM"
    is_imported = False

    def can_export(self, settings: ModelSettings) -> bool:
        return _has_qwen2_layers(settings) and bool(settings.expert_layers)

    def write_config(self, settings: ModelSettings) -> Config:
        return super().write_config(settings) | {
            "num_experts": settings.num_experts,
            "moe_intermediate_size": settings.ffn_hidden_size,
            "shared_expert_intermediate_size": 1,
            "decoder_sparse_step": settings.expert_interval,
            "norm_topk_prob": settings.topk > 1,
            "qkv_bias": settings.add_qkv_bias,
        }

    def block_modules(self, settings: ModelSettings) -> dict[str, dict[str, Any]]:
        return super().block_modules(settings) | expert_modules(settings, "mlp", ["gate_proj", "up_proj", "down_proj"])

    def zero_tensors(self, settings: ModelSettings) -> dict[str, tuple[int, ...]]:
        """Return the shapes of the shared experts, which do nothing when they are zero."""
        row = (1, settings.hidden_size)
        shapes = {"_gate": row, ".gate_proj": row, ".up_proj": row, ".down_proj": (settings.hidden_size, 1)}
        return {
            f"model.layers.{layer}.mlp.shared_expert{name}.weight": shape
            for layer in settings.expert_layers
            for name, shape in shapes.items()
        }


def _has_qwen2_layers(settings: ModelSettings) -> bool:
    return has_llama_layers(settings) and settings.disable_bias_linear and not settings.window_size
