"""The settings with which a mixture can start as exactly a dense model."""

from collections.abc import Mapping
from typing import Any

from megatrain.config.model import ModelSettings
from megatrain.config.options import Choices, options_of
from megatrain.config.settings import Settings
from megatrain.errors import InputError

OF_A_MIXTURE = [name for name in options_of(ModelSettings) if name.startswith("moe_")]
OF_A_MIXTURE += ["num_experts", "topk", "expert_interval"]


def upcycling_defaults(asked: Choices, dense: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return the defaults of a mixture that starts from a `dense` model. Each token gets whole copies of its layer."""
    flag = asked["moe_use_upcycling"]
    if dense is None:
        raise InputError(f"{flag} starts from a dense model; name one with --load-pretrained")
    if dense.get("num_experts", 1) > 1:
        raise InputError(f"{flag} is for a dense model, and this has {dense['num_experts']} experts; remove it")
    narrow = asked.get("moe_ffn_hidden_size")
    slices = (dense.get("ffn_hidden_size") or 0) // narrow.value if narrow else 1
    return {"topk": max(2, slices), "moe_norm_topk_prob": True}


def check_upcycling(settings: Settings) -> None:
    model, flag = settings.model, "--moe-use-upcycling"
    slices, spare = divmod(model.ffn_hidden_size, model.expert_size)
    if not model.expert_layers:
        raise InputError(f"{flag} needs experts; add --num-experts 8")
    if spare:
        raise InputError(
            f"{flag} can't divide the dense layer's {model.ffn_hidden_size} features into experts of "
            f"{model.expert_size}; give a --moe-ffn-hidden-size that divides them"
        )
    counts = {"--num-experts": model.num_experts, "--moe-router-topk": model.topk}
    counts["the experts in a group,"] = model.num_experts // model.moe_router_num_groups
    for name, count in counts.items():
        if count % slices:
            raise InputError(
                f"{flag} cuts the dense layer into {slices} experts, and {name} {count} is not a multiple of that; "
                f"try {-(-count // slices) * slices}"
            )
    if not model.normalises_gates:
        raise InputError(f"{flag} needs gates that add up to 1; remove --no-moe-norm-topk-prob")
    if settings.freezing.lora_rank:
        raise InputError(f"{flag} makes new layers, which LoRA has no base for; remove --lora-rank")
