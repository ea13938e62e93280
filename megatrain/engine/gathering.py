"""Divides a stored model's weights among the ranks that evaluate it, and gathers a block when the model reads it."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from megatrain.contracts import WEIGHTS, TensorSource
from megatrain.distributed.ranks import Ranks
from megatrain.models.compile import blocks_of
from megatrain.utils import torch_private

_LEAST_ELEMENTS = 2**16  # of a parameter that is divided
_ALIGNMENT = 64


def large_parameters(model: nn.Module) -> dict[Tensor, str]:
    """Return the parameters that are worth dividing, with their names."""
    return {each: name for name, each in model.named_parameters() if each.numel() >= _LEAST_ELEMENTS}


def divide(model: nn.Module, source: TensorSource, dtype: torch.dtype, ranks: Ranks) -> None:
    """Empty the large parameters, and load this rank's share of them. All ranks must then read them in one order.

    A block's are gathered together, and any other by itself.
    """
    names = large_parameters(model)
    blocks: list[list[Tensor]] = [list(block.parameters()) for block in blocks_of(model) if block is not model]
    uses = Counter(parameter for block in blocks for parameter in block)
    groups = [[each for each in block if each in names and uses[each] == 1] for block in blocks]
    groups += [[each] for each in names if uses[each] != 1]
    units: dict[Tensor, _Unit] = {}
    for group in filter(None, groups):
        units |= dict.fromkeys(group, _Unit({each: names[each] for each in group}, source, dtype, ranks))
    gathered: dict[Tensor, Tensor] = {}

    def whole(parameter: Tensor) -> Tensor:
        if parameter in units and parameter not in gathered:
            gathered.clear()
            gathered.update(units[parameter].gathered())
        return gathered.get(parameter, parameter)

    for module in model.modules():
        own: Any = _Parameters(torch_private.registered_parameters(module), whole)
        torch_private.set_registered_parameters(module, own)


class _Unit:
    """Parameters that are gathered together. They lie one after another, and each rank has a run of that."""

    def __init__(self, names: Mapping[Tensor, str], source: TensorSource, dtype: torch.dtype, ranks: Ranks) -> None:
        self._ranks = ranks
        self._places: dict[Tensor, tuple[int, torch.Size]] = {}
        size = 0
        for parameter in names:
            self._places[parameter] = (size, parameter.shape)
            size += math.ceil(parameter.numel() / _ALIGNMENT) * _ALIGNMENT
        width = math.ceil(size / ranks.size)
        own = range(ranks.rank * width, (ranks.rank + 1) * width)
        self._share = torch.zeros(width, dtype=dtype, device=ranks.device)
        for parameter, (offset, shape) in self._places.items():
            first, stop = max(own.start, offset), min(own.stop, offset + shape.numel())
            if first < stop:
                values = source.read(WEIGHTS + names[parameter], first - offset, stop - offset)
                self._share[first - own.start : stop - own.start] = values
            parameter.data = self._share.new_empty(0)

    def gathered(self) -> dict[Tensor, Tensor]:
        flat = self._share.new_empty(self._ranks.size * len(self._share))
        dist.all_gather(list(flat.chunk(self._ranks.size)), self._share, self._ranks.group)
        return {
            parameter: nn.Parameter(flat[offset : offset + shape.numel()].view(shape), requires_grad=False)
            for parameter, (offset, shape) in self._places.items()
        }


class _Parameters(dict[str, Any]):
    """A module's table of parameters, through which `module.weight` is the whole tensor, whoever reads it."""

    def __init__(self, parameters: Mapping[str, Any], whole: Callable[[Tensor], Tensor]) -> None:
        super().__init__(parameters)
        self._whole = whole

    def __getitem__(self, name: str) -> Any:
        return self._whole(super().__getitem__(name))
