"""The initial values of a gated delta net's small tensors, which follow its paper (Yang and others, 2025)."""

import math

import numpy as np
import torch
from torch import Tensor

from megatrain.config.model import DeltaSizes

_RATES = (1, 16)
_STEPS = (1e-3, 1e-1)  # a head's log decay is its rate times its step, so heads remember from 1 to 1,000 tokens


def initial_values(name: str, sizes: DeltaSizes, seed: int) -> Tensor | None:
    """Return the flat values of the tensor that has this name in the layer, or None for a projection."""
    draw = np.random.default_rng(seed).uniform
    if name == "norm.weight":
        values = np.ones(sizes.value_size)
    elif name == "a_log":
        values = np.log(draw(*_RATES, sizes.value_heads))
    elif name == "dt_bias":
        steps = np.exp(draw(math.log(_STEPS[0]), math.log(_STEPS[1]), sizes.value_heads))
        values = np.log(np.expm1(steps))  # which softplus undoes
    elif name == "mixer.weight":
        values = draw(-1, 1, sizes.mixed_features * sizes.taps) / math.sqrt(sizes.taps)
    else:
        return None
    return torch.from_numpy(values).float()
