"""A model's persistent buffers, such as batch norm's statistics. Each rank has its own; the first's are saved."""

import math
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn

from megatrain.contracts import WEIGHTS, Piece, TensorSource, tensors_of
from megatrain.distributed.ranks import Ranks
from megatrain.engine.shards import shape_of


class Buffers:
    def __init__(self, model: nn.Module, ranks: Ranks) -> None:
        self._model, self._ranks = model, ranks
        self._has_any = bool(self._by_name())

    def pieces(self) -> Iterator[Piece]:
        """With the parameters of no elements, which no shard holds."""
        if not self._ranks.is_first:
            return
        for name, tensor in tensors_of(self._model).items():
            if not isinstance(tensor, nn.Parameter) or not math.prod(shape_of(tensor)):
                yield Piece(WEIGHTS + name, shape_of(tensor), 0, tensor.detach().reshape(-1))

    @torch.no_grad()
    def load(self, source: TensorSource) -> None:
        for name, buffer in self._by_name().items():
            buffer.copy_(source.read(WEIGHTS + name, 0, buffer.numel()).view(buffer.shape))

    def keep(self) -> Callable[[], None]:
        """A function that puts them back as they are now. A bad batch would leave NaN in batch norm's."""
        copies = {name: buffer.clone() for name, buffer in self._by_name().items()} if self._has_any else {}

        def restore() -> None:
            for name, buffer in self._by_name().items():
                if name in copies and copies[name].shape == buffer.shape:
                    buffer.data.copy_(copies[name])  # unseen by autograd: a later phase may reuse a graph that holds it

        return restore

    def share(self) -> None:
        """Give every rank the first rank's."""
        if self._ranks.size > 1:
            for buffer in self._by_name().values():
                dist.broadcast(buffer, 0)

    def _by_name(self) -> dict[str, Tensor]:
        return {name: each for name, each in tensors_of(self._model).items() if not isinstance(each, nn.Parameter)}
