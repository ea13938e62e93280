"""Mistral, a Llama with sliding-window attention, and Mixtral, its mixture of experts."""

from dataclasses import replace
from typing import Any

from megatrain.config.settings import ModelSettings
from megatrain.convert.families.contract import Config
from megatrain.convert.families.llama import Llama, expert_modules, has_llama_layers


class Mistral(Llama):
    model_type = "mistral"
    architecture = "MistralForCausalLM"

    def read_config(self, config: Config) -> ModelSettings:
        return replace(super().read_config(config), window_size=config.get("sliding_window"))

    def can_export(self, settings: ModelSettings) -> bool:
        return _has_mistral_layers(settings) and not settings.expert_layers


class Mixtral(Mistral):
    model_type = "mixtral"
    architecture = "MixtralForCausalLM"
    is_imported = False

    def can_export(self, settings: ModelSettings) -> bool:
        # Mixtral has experts in every layer, and would normalise a single gate to 1.
        is_mixture = bool(settings.expert_layers) and settings.expert_interval == 1 and settings.topk > 1
        return _has_mistral_layers(settings) and is_mixture

    def write_config(self, settings: ModelSettings) -> Config:
        return super().write_config(settings) | {"num_local_experts": settings.num_experts}

    def block_modules(self, settings: ModelSettings) -> dict[str, dict[str, Any]]:
        return super().block_modules(settings) | expert_modules(settings, "block_sparse_moe", ["w1", "w3", "w2"])


def _has_mistral_layers(settings: ModelSettings) -> bool:
    return has_llama_layers(settings) and settings.disable_bias_linear and not settings.add_qkv_bias
