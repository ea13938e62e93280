"""The built-in model's initial weights, as a function of the seed, a tensor's name and an element's place in it."""

import math

import numpy as np
import torch
from torch import Tensor

from megatrain.config.settings import ModelSettings
from megatrain.utils.seeds import derive_seed

_BLOCK = 2**16  # elements drawn from one seed; a rank draws only the blocks that it holds


class InitialWeights:
    """Megatron's scheme: normal weights, with smaller ones where a block writes to the residual stream."""

    def __init__(self, settings: ModelSettings, seed: int) -> None:
        self._settings, self._seed = settings, seed

    def read(self, name: str, start: int, stop: int) -> Tensor:
        if name.endswith(".bias"):
            return torch.zeros(stop - start)
        if name.endswith("norm.weight"):
            return torch.ones(stop - start)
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
