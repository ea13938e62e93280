"""Qwen2, a Llama with biases on its queries, keys and values, and Qwen2-MoE, its mixture with a shared expert."""

from dataclasses import replace
from typing import Any

from megatrain.config.model import ModelSettings
from megatrain.convert.families.contract import Config
from megatrain.convert.families.llama import LlamaLike, Modules, feed_forward_modules
from megatrain.convert.families.mixtures import MixtureLike


class QwenLike(LlamaLike):
    has_layer_types = True

    def write_config(self, settings: ModelSettings) -> Config:
        return super().write_config(settings) | {"use_sliding_window": settings.window_size is not None}


class QwenMixture(MixtureLike, QwenLike):
    """What Qwen's mixtures share. Unlike Mixtral, they may have unnormalised gates, and dense layers in between."""

    def read_fields(self, config: Config) -> dict[str, Any]:
        step, dense = config["decoder_sparse_step"], tuple(config["mlp_only_layers"])
        layers = set(range(step - 1, config["num_hidden_layers"], step)).difference(dense)
        if not (layers and _experts_of(config)):
            return super().read_fields(config)
        return super().read_fields(config) | {
            "num_experts": _experts_of(config),
            "topk": config["num_experts_per_tok"],
            "moe_ffn_hidden_size": config["moe_intermediate_size"],
            "expert_interval": step,
            "moe_dense_layers": dense,
            "moe_norm_topk_prob": config["norm_topk_prob"],
        }

    def obstacle(self, config: Config) -> str | None:
        return "num_experts 1" if _experts_of(config) == 1 else super().obstacle(config)

    def write_config(self, settings: ModelSettings) -> Config:
        return super().write_config(settings) | {
            "num_experts": settings.num_experts,
            "moe_intermediate_size": settings.expert_size,
            "decoder_sparse_step": settings.expert_interval,
            "mlp_only_layers": list(settings.moe_dense_layers),
            "norm_topk_prob": settings.normalises_gates,
        }


def _experts_of(config: Config) -> int:
    return config["num_local_experts" if "num_local_experts" in config else "num_experts"]


class Qwen2(QwenLike):
    model_type = "qwen2"
    architecture = "Qwen2ForCausalLM"

    def read_fields(self, config: Config) -> dict[str, Any]:
        return super().read_fields(config) | {"add_qkv_bias": True}


class SharedExpertMixture(QwenMixture):
    """A mixture that always has a shared expert, with a gate."""

    def read_fields(self, config: Config) -> dict[str, Any]:
        values = super().read_fields(config)
        shared = {"moe_shared_expert_intermediate_size": config["shared_expert_intermediate_size"]}
        return values | shared | {"moe_shared_expert_gate": True} if "num_experts" in values else values

    def obstacle(self, config: Config) -> str | None:
        has_shared = config["shared_expert_intermediate_size"]
        return super().obstacle(config) if has_shared else "shared_expert_intermediate_size 0"

    def write_config(self, settings: ModelSettings) -> Config:
        shared = {"shared_expert_intermediate_size": settings.moe_shared_expert_intermediate_size or 1}
        return super().write_config(settings) | shared

    def exported_settings(self, settings: ModelSettings) -> ModelSettings:
        """Add a shared expert of zeros if there is none, since this family always has one."""
        if settings.moe_shared_expert_intermediate_size or not settings.expert_layers:
            return settings
        return replace(settings, moe_shared_expert_intermediate_size=1, moe_shared_expert_gate=True)

    def block_modules(self, settings: ModelSettings) -> Modules:
        inner = settings.moe_shared_expert_intermediate_size or 0
        shared = feed_forward_modules("feed_forward.shared", "mlp.shared_expert", inner)
        return super().block_modules(settings) | shared | {"feed_forward.shared_gate": {"mlp.shared_expert_gate": None}}


class Qwen2Moe(SharedExpertMixture):
    model_type = "qwen2_moe"
    architecture = "Qwen2MoeForCausalLM"

    def read_fields(self, config: Config) -> dict[str, Any]:
        return super().read_fields(config) | {"add_qkv_bias": config["qkv_bias"]}

    def write_config(self, settings: ModelSettings) -> Config:
        return super().write_config(settings) | {"qkv_bias": settings.add_qkv_bias}
