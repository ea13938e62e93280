"""What a gated delta net keeps for its backward pass: a tensor rank's bytes, for one token."""

from megatrain.config.layouts import delta_teams
from megatrain.config.settings import Settings
from megatrain.models.delta.chunks import SEGMENTS


def kept_anyway(settings: Settings, device: str, size: int) -> float:
    """Return its projection, and the rule's outputs and states. Selective recomputation keeps only these."""
    mixed, values = _features(settings)
    states = 4 * values * settings.model.delta_sizes.key_size / SEGMENTS[device]
    is_divided = settings.parallel.context_parallel_size > 1
    exchanged = size * mixed if is_divided else 0
    return size * (mixed + 2 * values) + _teams(settings) * (states + exchanged)


def kept_besides(settings: Settings, device: str, size: int) -> float:
    """Return the steps of its convolution and of its gated norm. Compiled for a GPU, it computes those again."""
    mixed, values = _features(settings)
    if settings.engine.compile:
        return _teams(settings) * (2 * size + 4) * mixed + 2 * size * values
    return _teams(settings) * (size + 12) * mixed + (3 * size + (8 - size if device == "cpu" else 0)) * values


def _features(settings: Settings) -> tuple[float, float]:
    sizes, parts = settings.model.delta_sizes, settings.parallel.tensor_model_parallel_size
    return sizes.mixed_features / parts, sizes.value_features / parts


def _teams(settings: Settings) -> int:
    parallel = settings.parallel
    return delta_teams(settings.model, parallel.tensor_model_parallel_size, parallel.context_parallel_size)
