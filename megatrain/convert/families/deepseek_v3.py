"""DeepSeek-V3: latent attention, and experts that a bias balances. Its head for further tokens is left out."""

import math
import re
from dataclasses import replace
from itertools import takewhile
from typing import Any

from megatrain.config.model import ModelSettings
from megatrain.convert.families.contract import Config, Part
from megatrain.convert.families.llama import Modules, feed_forward_modules
from megatrain.convert.families.mixtures import MixtureLike
from megatrain.convert.weight_files import LazyTensors
from megatrain.models.rotary import yarn_amplitude

# The built-in model's name is the key.
_ATTENTION_FIELDS = {
    "q_lora_rank": "q_lora_rank",
    "kv_lora_rank": "kv_lora_rank",
    "qk_head_dim": "qk_nope_head_dim",
    "qk_pos_emb_head_dim": "qk_rope_head_dim",
    "v_head_dim": "v_head_dim",
    "rotary_interleaved": "rope_interleave",
}
_MIXTURE_FIELDS = {
    "num_experts": "n_routed_experts",
    "topk": "num_experts_per_tok",
    "moe_router_topk_scaling_factor": "routed_scaling_factor",
    "moe_router_num_groups": "n_group",
    "moe_router_group_topk": "topk_group",
}


class DeepSeekV3(MixtureLike):
    model_type = "deepseek_v3"
    architecture = "DeepseekV3ForCausalLM"
    kind = "deepseek"

    def read_fields(self, config: Config) -> dict[str, Any]:
        values = super().read_fields(config) | {ours: config[theirs] for ours, theirs in _ATTENTION_FIELDS.items()}
        values["kv_channels"] = None
        rope = config["rope_parameters"]
        if "rope_scaling_factor" in values and rope.get("mscale_all_dim"):
            sharpening = yarn_amplitude(values["rope_scaling_factor"], rope["mscale_all_dim"]) ** 2
            values["softmax_scale"] = sharpening / math.sqrt(config["qk_nope_head_dim"] + config["qk_rope_head_dim"])
        if config["first_k_dense_replace"] >= config["num_hidden_layers"]:
            return values
        return (values | {ours: config[theirs] for ours, theirs in _MIXTURE_FIELDS.items()}) | {
            "moe_ffn_hidden_size": config["moe_intermediate_size"],
            "moe_shared_expert_intermediate_size": config["n_shared_experts"] * config["moe_intermediate_size"],
            "moe_dense_layers": tuple(range(config["first_k_dense_replace"])),
            "moe_norm_topk_prob": bool(config["norm_topk_prob"]),
            "moe_router_bias_update_rate": 0.0,  # as at the end of its pretraining, and in transformers
        }

    def supported(self, config: Config) -> dict[str, list[Any]]:
        return super().supported(config) | {"num_key_value_heads": [config["num_attention_heads"]]}

    def obstacle(self, config: Config) -> str | None:
        has_experts = config["first_k_dense_replace"] < config["num_hidden_layers"]
        for name, least in [("n_routed_experts", 2), ("n_shared_experts", 1), ("n_group", 1), ("topk_group", 1)]:
            if has_experts and (config[name] or 0) < least:
                return f"{name} {config[name]}"
        return super().obstacle(config)

    def write_config(self, settings: ModelSettings) -> Config:
        config = super().write_config(settings)
        del config["head_dim"], config["router_aux_loss_coef"]
        config |= {theirs: getattr(settings, ours) for ours, theirs in (_ATTENTION_FIELDS | _MIXTURE_FIELDS).items()}
        if settings.softmax_scale and (factor := settings.rope_scaling_factor or 1) > 1:
            config["rope_scaling"] |= _mscales(settings, settings.softmax_scale, factor)
        dense = takewhile(lambda layer: layer not in settings.expert_layers, range(settings.num_layers))
        return config | {
            "moe_intermediate_size": settings.expert_size,
            "n_shared_experts": (settings.moe_shared_expert_intermediate_size or 0) // settings.expert_size,
            "first_k_dense_replace": len(list(dense)),
            "norm_topk_prob": settings.normalises_gates,
            "num_nextn_predict_layers": 0,
        }

    def exported_settings(self, settings: ModelSettings) -> ModelSettings:
        """Add a shared expert of zeros if there is none, since this family always has one."""
        shared = settings.moe_shared_expert_intermediate_size or settings.expert_size
        return replace(settings, moe_shared_expert_intermediate_size=shared)

    def parts_of(self, name: str, settings: ModelSettings) -> list[Part]:
        if name.endswith(".expert_bias"):
            return [Part(f"model.layers.{name.split('.')[1]}.mlp.gate.e_score_correction_bias")]
        return super().parts_of(name, settings)

    def block_modules(self, settings: ModelSettings) -> Modules:
        inner = settings.moe_shared_expert_intermediate_size or 0
        attention = {
            "query_down": "q_a_proj",
            "query_norm": "q_a_layernorm",
            "query_up": "q_b_proj" if settings.q_lora_rank else "q_proj",
            "key_value_down": "kv_a_proj_with_mqa",
            "key_value_norm": "kv_a_layernorm",
            "key_value_up": "kv_b_proj",
        }
        modules: Modules = {f"attention.{ours}": {f"self_attn.{theirs}": None} for ours, theirs in attention.items()}
        shared = feed_forward_modules("feed_forward.shared", "mlp.shared_experts", inner)
        return super().block_modules(settings) | modules | shared

    def usual_tensors(self, tensors: LazyTensors, config: Config) -> LazyTensors:
        """Leave out the head for further tokens, which is stored as the layers after the last."""
        layers = config["num_hidden_layers"]
        further = range(layers, layers + config.get("num_nextn_predict_layers", config.get("num_mtp_layers", 0)))

        def is_further(key: str) -> bool:
            found = re.search(r"\blayers\.(\d+)\.", key)
            return found is not None and int(found[1]) in further

        return super().usual_tensors({key: each for key, each in tensors.items() if not is_further(key)}, config)


def _mscales(settings: ModelSettings, softmax_scale: float, factor: float) -> Config:
    """Return the weights from which DeepSeek's YaRN works out the scores' scale and the rotation's amplitude."""
    of_all = math.sqrt(softmax_scale * math.sqrt(settings.head_size))
    amplitude = settings.yarn_attention_factor or yarn_amplitude(factor)
    weights = {"mscale_all_dim": of_all, "mscale": of_all * amplitude}
    return {name: round((each - 1) / (yarn_amplitude(factor) - 1), 10) for name, each in weights.items()}
