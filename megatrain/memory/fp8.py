"""What FP8 changes in a block's memory and time. A block with experts has only its attention in FP8."""

from megatrain.config.settings import Settings
from megatrain.memory.model_sizes import Part
from megatrain.models.transformer import product_flops
from megatrain.utils.cards import Card

# Bytes for each element of a factor, compiled and not. An eager cast goes through two copies in fp32.
_HELD_BY_CASTS = {True: 2, False: 9}
_MOVED_BY_CASTS = {True: 6, False: 60}
# Of a product over bf16's. The first is fitted to the 1.25x that torchao reports for Llama 8B, and the other assumed.
_SPEED_UP = {"tensorwise": 1.7, "rowwise": 1.3}


def features_not_kept(settings: Settings, has_experts: bool) -> int:
    """Return the outputs of a block's norms that the compiler computes again, in the kernels that cast them."""
    return settings.model.hidden_size * (1 if has_experts else 2) if settings.engine.fp8_format else 0


def held_by_casts(settings: Settings, has_experts: bool) -> float:
    """Return the bytes that casting a block's widest factor takes, for one token."""
    if not settings.engine.fp8_format:
        return 0
    return _HELD_BY_CASTS[bool(settings.engine.compile)] * max(_widths(settings, has_experts))


def moved_by_casts(settings: Settings, part: Part, tokens: float) -> float:
    """Return the bytes that a pass reads and writes to cast its inputs, weights and gradients."""
    if not settings.engine.fp8_format:
        return 0
    features = (part.layers - part.routed) * sum(_widths(settings, False)) + part.routed * sum(_widths(settings, True))
    weights = _flops_in_fp8(settings, part) / 2 / settings.parallel.tensor_model_parallel_size
    return _MOVED_BY_CASTS[bool(settings.engine.compile)] * (tokens * features + weights)


def flops_spared(settings: Settings, card: Card, part: Part) -> float:
    """Return how many of a token's forward FLOPs in bf16 would take the time that FP8 saves. Emulation costs time."""
    if not settings.engine.fp8_format:
        return 0
    emulated = card.tflops("fp32", settings.engine.tf32) / card.tflops("bf16", False)
    speed_up = _SPEED_UP[settings.engine.fp8_recipe] if card.has_fp8 else emulated
    return _flops_in_fp8(settings, part) * (1 - 1 / speed_up)


def _flops_in_fp8(settings: Settings, part: Part) -> float:
    in_attention = 2 * part.routed * settings.model.weights_in_attention
    return product_flops(settings.model, part.layers - part.routed, 0) + in_attention


def _widths(settings: Settings, has_experts: bool) -> list[float]:
    """Return a rank's features that go into each linear layer in FP8, and those that come out."""
    model, parts = settings.model, settings.parallel.tensor_model_parallel_size
    width, inner = model.hidden_size, model.ffn_hidden_size / parts
    sizes, share = model.delta_sizes, model.delta_share
    projected = share * (sizes.mixed_features + sizes.value_features) + (1 - share) * (
        model.query_rows + 2 * model.key_size
    )
    attention = [
        width,
        projected / parts,
        (share * sizes.value_features + (1 - share) * model.query_size) / parts,
        width,
    ]
    return attention if has_experts else [*attention, width, inner * (2 if model.is_gated else 1), inner, width]
