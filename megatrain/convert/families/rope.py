"""Reads and writes a config's `rope_parameters`."""

from typing import Any

from megatrain.config.model import ModelSettings
from megatrain.convert.families.contract import Config, first_outside
from megatrain.models.rotary import yarn_amplitude

_KINDS = ["default", "linear", "llama3", "yarn"]
_LLAMA3_BANDS = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}  # fixed in the built-in model
_ORIGINAL = "original_max_position_embeddings"


def rope_obstacle(rope: Config) -> str | None:
    fixed = {name: [value] for name, value in _LLAMA3_BANDS.items()}
    supported: dict[str, Any] = {"rope_type": _KINDS, "partial_rotary_factor": [None, 1], "truncate": [True], **fixed}
    is_squeezed = rope.get("rope_type", "default") != "default" and (rope.get("factor") or 1) < 1
    return first_outside(rope, supported) or (f"factor {rope['factor']}" if is_squeezed else None)


def read_rope(rope: Config, config: Config) -> dict[str, Any]:
    """Return the built-in model's settings for the `rope` parameters of this config."""
    values = {"rope_theta": rope["rope_theta"]}
    if (kind := rope.get("rope_type")) not in _KINDS[1:]:
        return values
    original = config.get(_ORIGINAL) or rope.get(_ORIGINAL) or config["max_position_embeddings"]
    factor = rope.get("factor") or config["max_position_embeddings"] / original
    values |= {"rope_scaling_type": kind, "rope_scaling_factor": factor}
    if kind != "linear":
        values["rope_original_context"] = original
    if kind == "yarn":
        amplitude = rope.get("attention_factor")
        if amplitude is None and rope.get("mscale") and rope.get("mscale_all_dim"):
            amplitude = yarn_amplitude(factor, rope["mscale"]) / yarn_amplitude(factor, rope["mscale_all_dim"])
        values["yarn_attention_factor"] = amplitude
        values["yarn_beta_fast"] = rope.get("beta_fast") or 32.0
        values["yarn_beta_slow"] = rope.get("beta_slow") or 1.0
    return values


def write_rope(settings: ModelSettings) -> Config:
    """Return the fields under their older names, which every release of `transformers` and other engines read."""
    config: Config = {"rope_theta": settings.rope_theta}
    if not settings.rope_scaling_factor:
        return config
    scaling = {"rope_type": settings.rope_scaling_type, "factor": float(settings.rope_scaling_factor)}
    if settings.rope_scaling_type == "llama3":
        scaling |= {_ORIGINAL: settings.rope_original_context, **_LLAMA3_BANDS}
    if settings.rope_scaling_type == "yarn":
        betas = {"beta_fast": float(settings.yarn_beta_fast), "beta_slow": float(settings.yarn_beta_slow)}
        scaling |= {_ORIGINAL: settings.rope_original_context, **betas}
        scaling |= {"attention_factor": settings.yarn_attention_factor} if settings.yarn_attention_factor else {}
    return config | {"rope_scaling": scaling}
