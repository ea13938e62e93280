"""Finds, inside each of DeepSpeed's optimizers, the run of each parameter that this rank holds in fp32."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor, nn


@dataclass(frozen=True)
class Shard:
    """Elements `start` to `start + length` of a parameter, which lie at `offset` in `master`."""

    name: str
    shape: tuple[int, ...]
    start: int
    length: int
    master: Tensor
    offset: int
    replicated: bool  # every rank holds the same
    trainable: bool

    @property
    def values(self) -> Tensor:
        return self.within(self.master)

    @property
    def gradient(self) -> Tensor:
        """The whole master's, during a step."""
        assert self.master.grad is not None
        return self.master.grad

    def within(self, flat: Tensor) -> Tensor:
        """This shard's part of the master, or of a tensor laid out as the master is."""
        return flat.detach().view(-1)[self.offset : self.offset + self.length]


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    """The whole shape, even of a parameter that ZeRO-3 has emptied."""
    return tuple(getattr(tensor, "ds_shape", tensor.shape))


def whole_shards(parameters: Mapping[str, nn.Parameter]) -> list[Shard]:
    """Of parameters that every rank holds, and that are their own masters."""
    return [
        Shard(name, shape_of(parameter), 0, length, parameter, 0, replicated=True, trainable=parameter.requires_grad)
        for name, parameter in parameters.items()
        if (length := math.prod(shape_of(parameter)))
    ]
