"""Parameters with their moments and moving averages by name, as pieces on the way out and as runs on the way in."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn

from megatrain.contracts import AVERAGES, WEIGHTS, Piece, TensorSource, tensors_of
from megatrain.engine.optimizer import ParamGroups
from megatrain.engine.shards import Shard, shape_of
from megatrain.parallel.placement import Placement
from megatrain.utils import torch_private


def shapes_of(model: nn.Module) -> dict[str, tuple[int, ...]]:
    return {name: shape_of(tensor) for name, tensor in tensors_of(model).items()}


class NamedTensors:
    """The averages follow the fp32 masters, so they are sharded as those are."""

    def __init__(
        self, shards: list[Shard], placement: Placement, rules: ParamGroups | None = None, keeps_averages: bool = False
    ) -> None:
        self._shards, self._placement, self._rules = {shard.name: shard for shard in shards}, placement, rules
        self._averages = {shard.name: shard.values.clone() for shard in shards if shard.trainable and keeps_averages}
        self._keeps_averages = keeps_averages
        for shard in shards:
            self._moments(shard)  # allocated now: a run that does not fit fails before it has begun

    def pieces(self, with_optimizer: bool, without: Collection[str] = ()) -> Iterator[Piece]:
        for shard in (shard for shard in self._shards.values() if shard.name not in self._placement.copies):
            # What several ranks hold is divided, so that all share the writing.
            holders = self._placement.holders(shard.name)
            rank, size = (holders.rank, holders.size) if shard.replicated else (0, 1)
            first, stop = shard.length * rank // size, shard.length * (rank + 1) // size
            views = _weights(shard) | self._average(shard) | (self._moments(shard) if with_optimizer else {})
            for name, values in views.items():
                if first < stop and name not in without:
                    own = Piece(name, shard.shape, shard.start + first, values[first:stop].float())
                    yield from self._placement.pieces(shard.name, own)

    def load_weights(self, source: TensorSource, without: Collection[str] = ()) -> None:
        for shard in self._shards.values():
            if WEIGHTS + shard.name not in without:
                self._fill(_weights(shard), shard, source)
            for average in self._average(shard).values():
                average.copy_(shard.values)

    def load_averages(self, source: TensorSource, stored: Collection[str]) -> None:
        for shard in self._shards.values():
            self._fill({name: view for name, view in self._average(shard).items() if name in stored}, shard, source)

    def load_moments(self, source: TensorSource) -> None:
        for shard in self._shards.values():
            self._fill(self._moments(shard), shard, source)

    def update_averages(self, decay: float) -> None:
        if self._averages:
            weights = [self._shards[name].values for name in self._averages]
            torch_private.foreach_lerp_(list(self._averages.values()), weights, 1 - decay)

    def swap_averages(self) -> bool:
        """With the masters. Returns whether the run keeps any, on this rank or another."""
        for name, average in self._averages.items():
            weights = self._shards[name].values.clone()
            self._shards[name].values.copy_(average)
            average.copy_(weights)
        return self._keeps_averages

    def whole(self, name: str, parameter: Tensor) -> Tensor:
        """In fp32, on every rank."""
        ranks, shard = self._placement.mesh.world, self._shards.get(name)
        whole = torch.zeros(shape_of(parameter), device=ranks.device)
        if shard and (ranks.is_first or not shard.replicated):
            whole.view(-1)[shard.start : shard.start + shard.length] = shard.values
        if ranks.size > 1:
            dist.all_reduce(whole)
        return whole

    @contextmanager
    def sparing(self, names: Collection[str]) -> Iterator[None]:
        """Undo a step for these parameters. Adam steps a whole flat partition, with or without their gradients."""
        spared = [self._shards[name] for name in names if name in self._shards]
        views = [view for shard in spared for view in (_weights(shard) | self._moments(shard)).values()]
        copies = [view.clone() for view in views]
        yield
        for view, copy in zip(views, copies, strict=True):
            view.copy_(copy)

    def _average(self, shard: Shard) -> dict[str, Tensor]:
        return {AVERAGES + shard.name: self._averages[shard.name]} if shard.name in self._averages else {}

    def _moments(self, shard: Shard) -> dict[str, Tensor]:
        moments = self._rules.moments(shard) if self._rules and shard.trainable else {}
        return {f"optimizer/{kind}/{shard.name}": values for kind, values in moments.items()}

    def _fill(self, views: dict[str, Tensor], shard: Shard, source: TensorSource) -> None:
        for name, view in views.items():
            view.copy_(self._placement.read(shard.name, source, name, shard.start, shard.start + shard.length))


def _weights(shard: Shard) -> dict[str, Tensor]:
    return {WEIGHTS + shard.name: shard.values}
