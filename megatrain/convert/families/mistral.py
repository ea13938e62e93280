"""Mistral, a Llama with sliding-window attention, and Mixtral, its mixture of experts."""

from typing import Any

from megatrain.config.model import ModelSettings
from megatrain.convert.families.contract import Config
from megatrain.convert.families.llama import LlamaLike
from megatrain.convert.families.mixtures import MixtureLike


class Mistral(LlamaLike):
    model_type = "mistral"
    architecture = "MistralForCausalLM"

    def read_fields(self, config: Config) -> dict[str, Any]:
        return super().read_fields(config) | {"window_size": config["sliding_window"]}


class Mixtral(MixtureLike, Mistral):
    model_type = "mixtral"
    architecture = "MixtralForCausalLM"
    mixture = "block_sparse_moe"
    projections = ("w1", "w3", "w2")

    def read_fields(self, config: Config) -> dict[str, Any]:
        return super().read_fields(config) | {
            "num_experts": config["num_local_experts"],
            "topk": config["num_experts_per_tok"],
            "moe_norm_topk_prob": True,
        }

    def supported(self, config: Config) -> dict[str, list[Any]]:
        return super().supported(config) | {"router_jitter_noise": [0]}

    def obstacle(self, config: Config) -> str | None:
        return "num_local_experts 1" if config["num_local_experts"] == 1 else super().obstacle(config)

    def write_config(self, settings: ModelSettings) -> Config:
        experts = {"num_local_experts": settings.num_experts, "intermediate_size": settings.expert_size}
        return super().write_config(settings) | experts
