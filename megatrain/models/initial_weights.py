"""The built-in model's initial weights, which any rank can draw any part of."""

import math
import random
import re
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor, nn

from megatrain.config.model import ModelSettings
from megatrain.models.delta.initial import initial_values
from megatrain.models.layers import build_own_layer, initialising_by
from megatrain.models.own_layers import own_layers
from megatrain.utils.seeds import derive_seed

_BLOCK = 2**16  # initial weights drawn from one seed; a rank draws only the blocks that it holds
_IN_A_SUBLAYER = re.compile(r"(?P<prefix>.*?blocks\.(?P<layer>\d+)\.(?P<place>\w+)\.)(?P<rest>.+)")


class InitialWeights:
    """The built-in model's initial weights, as a function of the seed, a tensor's name and an element's index.

    They follow Megatron: normal weights, with smaller ones where a block writes to the residual stream. A layer of
    the user's has the values that its own code gives it, under a seed for its block.
    """

    def __init__(self, settings: ModelSettings, seed: int) -> None:
        self._settings = settings
        self._seed = seed
        self._own_tensors = lru_cache(maxsize=1)(self._build_own_layer)

    def read(self, name: str, start: int, stop: int) -> Tensor:
        if (found := _IN_A_SUBLAYER.fullmatch(name)) and found["place"] in own_layers(self._settings):
            return self._own_tensors(found["prefix"], found["place"])[found["rest"]].flatten()[start:stop]
        if found and found["place"] == "attention" and self._settings.is_delta(int(found["layer"])):
            values = initial_values(found["rest"], self._settings.delta_sizes, derive_seed(self._seed, name))
            if values is not None:
                return values[start:stop]
        return self._by_name(name, start, stop)

    def _by_name(self, name: str, start: int, stop: int) -> Tensor:
        if name.endswith("bias"):
            return torch.zeros(stop - start)
        if name.endswith("norm.weight"):
            return torch.full((stop - start,), 0.0 if self._settings.apply_layernorm_1p else 1.0)
        deviation = self._settings.init_method_std
        if name.endswith(".out.weight"):
            if self._settings.zero_init_projections:
                return torch.zeros(stop - start)
            deviation /= math.sqrt(2 * self._settings.num_layers)
        seeds = [derive_seed(self._seed, name, block) for block in range(start // _BLOCK, -(-stop // _BLOCK))]
        return _normal_blocks(seeds, deviation)[start % _BLOCK :][: stop - start]

    def _build_own_layer(self, prefix: str, place: str) -> dict[str, Tensor]:
        """Return the tensors of one block's layer. Its code sees each `Linear` with the values of the built-in rule.

        That rule needs a name, which a `Linear` has only afterwards. So a first, empty build finds the names in order.
        """
        builder = own_layers(self._settings)[place].builder
        in_order: list[nn.Module] = []
        with torch.device("meta"), initialising_by(in_order.append):
            names = {module: name for name, module in builder(self._settings).named_modules(prefix=prefix[:-1])}

        def initialise(linear: nn.Linear) -> None:
            name = names.get(in_order.pop(0), prefix + "copied")
            for own, parameter in linear.named_parameters():
                parameter.detach().copy_(self._by_name(f"{name}.{own}", 0, parameter.numel()).view_as(parameter))

        seed = derive_seed(self._seed, prefix)
        with torch.device("cpu"), torch.random.fork_rng([]), initialising_by(initialise):
            torch.default_generator.manual_seed(seed)
            np.random.seed(seed % 2**32)
            random.seed(seed)
            return build_own_layer(builder, self._settings).state_dict()


def _normal_blocks(seeds: list[int], deviation: float) -> Tensor:
    """Return a block of normal numbers for each seed, end to end. numpy draws on one thread, so several share them."""
    blocks = np.empty((len(seeds), _BLOCK), np.float32)

    def draw(seed: int, block: np.ndarray) -> None:
        np.random.default_rng(seed).standard_normal(dtype=np.float32, out=block)
        block *= deviation

    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        list(threads.map(draw, seeds, blocks))
    return torch.from_numpy(blocks.reshape(-1))
