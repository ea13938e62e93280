"""The built-in model's initial weights, which any rank can draw any part of."""

import math

import numpy as np
import torch
from torch import Tensor

from megatrain.config.model import ModelSettings
from megatrain.utils.seeds import derive_seed

_BLOCK = 2**16  # initial weights drawn from one seed; a rank draws only the blocks that it holds


class InitialWeights:
    """The built-in model's initial weights, as a function of the seed, a tensor's name and an element's index.

    They follow Megatron: normal weights, with smaller ones where a block writes to the residual stream.
    """

    def __init__(self, settings: ModelSettings, seed: int) -> None:
        self._settings = settings
        self._seed = seed

    def read(self, name: str, start: int, stop: int) -> Tensor:
        if name.endswith("bias"):
            return torch.zeros(stop - start)
        if name.endswith("norm.weight"):
            return torch.full((stop - start,), 0.0 if self._settings.apply_layernorm_1p else 1.0)
        deviation = self._settings.init_method_std
        if name.endswith(".out.weight"):
            if self._settings.zero_init_projections:
                return torch.zeros(stop - start)
            deviation /= math.sqrt(2 * self._settings.num_layers)
        blocks = [
            np.random.default_rng(derive_seed(self._seed, name, block)).standard_normal(_BLOCK, np.float32)
            for block in range(start // _BLOCK, -(-stop // _BLOCK))
        ]
        return torch.from_numpy(np.concatenate(blocks)[start % _BLOCK :][: stop - start]).mul_(deviation)
