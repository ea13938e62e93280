"""Qwen3-Next and Qwen3.5: gated delta nets in most blocks, and in the others attention with a gate on its output."""

from typing import Any

from megatrain.config.model import ModelSettings
from megatrain.convert.families.contract import Config, Part
from megatrain.convert.families.llama import LlamaLike
from megatrain.convert.families.qwen2 import SharedExpertMixture
from megatrain.convert.weight_files import LazyTensors

_FULL, _LINEAR = "full_attention", "linear_attention"
_SHARE = "partial_rotary_factor"
# Megatron's flags have the same names.
_SIZES = [
    *("linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim"),
    "linear_conv_kernel_dim",
]
_TENSORS = {"a_log": "A_log", "dt_bias": "dt_bias", "norm.weight": "norm.weight", "out.weight": "out_proj.weight"}

Sections = list[tuple[str, int]]  # the tensors that a key head's rows come from in turn, and how many from each


class Hybrid(LlamaLike):
    """What these families share."""

    further_layer_types = (_LINEAR,)

    def read_fields(self, config: Config) -> dict[str, Any]:
        values = super().read_fields(config) | {"rotary_percent": config["rope_parameters"].get(_SHARE) or 1.0}
        layers = len(config["layer_types"])
        full = tuple(layer for layer, kind in enumerate(config["layer_types"]) if kind == _FULL)
        step = full[0] + 1 if full else layers + 1
        if full != tuple(range(step - 1, layers, step)):
            step, values["full_attention_layers"] = layers + 1, full
        return values | {"linear_attention_freq": step} | {name: config[name] for name in _SIZES}

    def rope_of(self, config: Config) -> Config:
        return config["rope_parameters"] | {_SHARE: None}

    def supported(self, config: Config) -> dict[str, list[Any]]:
        return {name: values for name, values in super().supported(config).items() if name != _SHARE}

    def obstacle(self, config: Config) -> str | None:
        share = config["rope_parameters"].get(_SHARE, 1)
        if not 0 < (rotated := int(config["head_dim"] * (share or 0))) <= config["head_dim"] or rotated % 2:
            return f"{_SHARE} {share}"
        if config["linear_num_value_heads"] % config["linear_num_key_heads"]:
            return f"linear_num_value_heads {config['linear_num_value_heads']}"
        return super().obstacle(config)

    def suits(self, settings: ModelSettings) -> bool:
        """Pass over a model with no attention, for which these classes raise an error as soon as they have a cache."""
        return len(settings.delta_layers) < settings.num_layers

    def write_config(self, settings: ModelSettings) -> Config:
        config = {name: value for name, value in super().write_config(settings).items() if "sliding" not in name}
        config["layer_types"] = [_LINEAR if settings.is_delta(layer) else _FULL for layer in range(settings.num_layers)]
        return config | {_SHARE: settings.rotary_percent} | dict(zip(_SIZES, settings.delta_sizes, strict=True))

    def parts_of(self, name: str, settings: ModelSettings) -> list[Part]:
        block, _, own = name.partition(".attention.")
        if not (own and settings.is_delta(layer := int(block.removeprefix("blocks.")))):
            return super().parts_of(name, settings)
        prefix = f"model.layers.{layer}.linear_attn."
        if own in _TENSORS:
            return [Part(prefix + _TENSORS[own])]
        sections = self.sections(settings)[own.removesuffix(".weight")]
        return _by_head(
            [(f"{prefix}{theirs}.weight", rows) for theirs, rows in sections], settings.delta_sizes.key_heads
        )

    def sections(self, settings: ModelSettings) -> dict[str, Sections]:
        return {"mixer": [("conv1d", rows) for rows in settings.delta_sizes.parts_of_a_head]}


def _by_head(sections: Sections, heads: int) -> list[Part]:
    """Return the parts of a tensor that has each head's rows together. The files have each section's together."""
    if len(sections) == 1:
        return [Part(sections[0][0])]
    placed = []
    for place, (name, rows) in enumerate(sections):
        placed.append((name, rows, heads * sum(count for other, count in sections[:place] if other == name)))
    return [Part(name, rows, first=start + head * rows) for head in range(heads) for name, rows, start in placed]


class Qwen3Next(Hybrid, SharedExpertMixture):
    model_type = "qwen3_next"
    architecture = "Qwen3NextForCausalLM"
    kind = "qwen3-next"
    has_layer_types = False

    def write_config(self, settings: ModelSettings) -> Config:
        config = super().write_config(settings)
        if settings.expert_layers:
            return config
        return config | {"num_experts": 0, "mlp_only_layers": list(range(settings.num_layers))}

    def sections(self, settings: ModelSettings) -> dict[str, Sections]:
        return super().sections(settings) | {"qkvz": [("in_proj_qkvz", 0)], "ba": [("in_proj_ba", 0)]}


class Qwen35(Hybrid):
    """Its blocks compute what Qwen3-Next's do. Only its tensors are cut another way."""

    model_type = "qwen3_5_text"
    architecture = "Qwen3_5ForCausalLM"
    kind = "qwen3.5"

    def suits(self, settings: ModelSettings) -> bool:
        return super().suits(settings) and settings.model != Qwen3Next.kind

    def sections(self, settings: ModelSettings) -> dict[str, Sections]:
        sizes = settings.delta_sizes
        qkv = [("in_proj_qkv", rows) for rows in sizes.parts_of_a_head]
        return super().sections(settings) | {
            "qkvz": [*qkv, ("in_proj_z", sizes.group * sizes.value_size)],
            "ba": [("in_proj_b", sizes.group), ("in_proj_a", sizes.group)],
        }

    def usual_tensors(self, tensors: LazyTensors, config: Config) -> LazyTensors:
        """Take the language model out of a model that also sees."""
        renamed = {key.replace("language_model.", "", 1): tensor for key, tensor in tensors.items()}
        return super().usual_tensors(renamed, config)


class Qwen35Moe(Qwen35, SharedExpertMixture):
    model_type = "qwen3_5_moe_text"
    architecture = "Qwen3_5MoeForCausalLM"
    has_layer_types = False
    fixed: Config = {"decoder_sparse_step": 1, "mlp_only_layers": [], "norm_topk_prob": True}  # noqa: RUF012

    def read_fields(self, config: Config) -> dict[str, Any]:
        return super().read_fields(config | self.fixed | {"intermediate_size": config["moe_intermediate_size"]})

    def obstacle(self, config: Config) -> str | None:
        return super().obstacle(config) if config["num_experts"] else "num_experts 0"

    def write_config(self, settings: ModelSettings) -> Config:
        absent = {*self.fixed, "intermediate_size"}
        return {name: value for name, value in super().write_config(settings).items() if name not in absent}
