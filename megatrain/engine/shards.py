"""The model's state that a rank holds, by name: shards of weights with their moments and EMA, and buffers."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn

from megatrain.contracts import AVERAGES, WEIGHTS, Piece, TensorSource, tensors_of
from megatrain.optim.contract import Shard
from megatrain.optim.rounding import converted
from megatrain.parallel.mesh import Mesh
from megatrain.parallel.placement import Placement
from megatrain.utils import torch_private


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    """Return the whole shape, even of a parameter that ZeRO-3 has emptied."""
    return tuple(getattr(tensor, "ds_shape", tensor.shape))


def whole_shards(parameters: Mapping[str, nn.Parameter]) -> list[Shard]:
    """Return the shards of parameters that every rank holds whole, and that are their own masters."""
    return [
        Shard(name, shape_of(parameter), 0, length, parameter, 0, replicated=True, trainable=parameter.requires_grad)
        for name, parameter in parameters.items()
        if (length := math.prod(shape_of(parameter)))
    ]


def shapes_of(model: nn.Module) -> dict[str, tuple[int, ...]]:
    return {name: shape_of(tensor) for name, tensor in tensors_of(model).items()}


def buffers_of(model: nn.Module) -> dict[str, Tensor]:
    """Return the buffers that a checkpoint holds."""
    return {name: each for name, each in tensors_of(model).items() if not isinstance(each, nn.Parameter)}


class NamedTensors:
    """Saves and loads this rank's shards with their moments and EMA, by their names in a checkpoint.

    The EMA follows the fp32 masters, so it is sharded as they are.
    """

    def __init__(
        self,
        shards: list[Shard],
        placement: Placement,
        moments_of: Callable[[Shard], dict[str, Tensor]] | None = None,
        keeps_averages: bool = False,
    ) -> None:
        self._shards = {shard.name: shard for shard in shards}
        self._placement = placement
        self._moments_of = moments_of
        self._averages = {shard.name: shard.values.clone() for shard in shards if shard.trainable and keeps_averages}
        self._keeps_averages = keeps_averages
        for shard in shards:
            self._moments(shard)  # allocated now: a run that does not fit fails before it has begun

    def pieces(self, with_optimizer: bool, without: Collection[str] = ()) -> Iterator[Piece]:
        for shard in (shard for shard in self._shards.values() if shard.name not in self._placement.copies):
            # What several ranks hold is divided, so that all share the writing.
            holders = self._placement.holders(shard.name)
            rank, size = (holders.rank, holders.size) if shard.replicated else (0, 1)
            width = -(-shard.length // size)  # the same for all but the last, which keeps the manifest short
            first, stop = rank * width, min(shard.length, (rank + 1) * width)
            moments = self._moments(shard) if with_optimizer else {}
            for name, values in (_weights(shard) | self._average(shard) | moments).items():
                if first < stop and name not in without:
                    part = values[first:stop] if name in moments else values[first:stop].float()
                    own = Piece(name, shard.shape, shard.start + first, part)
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
            for name, view in self._moments(shard).items():
                kind = name.split("/")[1]
                view.copy_(converted(kind, self._read(name, shard, source), view.dtype))

    def update_averages(self, decay: float) -> None:
        if self._averages:
            weights = [self._shards[name].values for name in self._averages]
            torch_private.foreach_lerp_(list(self._averages.values()), weights, 1 - decay)

    def swap_averages(self) -> bool:
        """Swap the EMA with the masters, and return whether the run keeps one, on any rank."""
        for name, average in self._averages.items():
            weights = self._shards[name].values.clone()
            self._shards[name].values.copy_(average)
            average.copy_(weights)
        return self._keeps_averages

    def whole(self, name: str, parameter: Tensor) -> Tensor:
        """Return a whole parameter in fp32, on every rank."""
        ranks = self._placement.mesh.world
        shard = self._shards.get(name)
        whole = torch.zeros(shape_of(parameter), device=ranks.device)
        if shard and (ranks.is_first or not shard.replicated):
            whole.view(-1)[shard.start : shard.start + shard.length] = shard.values
        if ranks.size > 1:
            dist.all_reduce(whole)
        return whole

    def keep(self) -> Callable[[], None]:
        """Return a function that puts what trains back as it is now, from a copy on the host."""

        def views() -> Iterator[Tensor]:
            for shard in (shard for shard in self._shards.values() if shard.trainable):
                yield from (_weights(shard) | self._average(shard) | self._moments(shard)).values()

        copies = [view.to("cpu", copy=True) for view in views()]

        def restore() -> None:
            for view, copy in zip(views(), copies, strict=True):
                view.copy_(copy)

        return restore

    @contextmanager
    def leaving_unchanged(self, names: Collection[str]) -> Iterator[None]:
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
        moments = self._moments_of(shard) if self._moments_of and shard.trainable else {}
        return {f"optimizer/{kind}/{shard.name}": values for kind, values in moments.items()}

    def _fill(self, views: dict[str, Tensor], shard: Shard, source: TensorSource) -> None:
        for name, view in views.items():
            view.copy_(self._read(name, shard, source))

    def _read(self, name: str, shard: Shard, source: TensorSource) -> Tensor:
        return self._placement.read(shard.name, source, name, shard.start, shard.start + shard.length)


def _weights(shard: Shard) -> dict[str, Tensor]:
    return {WEIGHTS + shard.name: shard.values}


class Buffers:
    """A model's persistent buffers, such as batch norm's statistics. Each rank has its own; the first's are saved."""

    def __init__(self, model: nn.Module, mesh: Mesh) -> None:
        self._model = model
        self._ranks = mesh.replicas
        self._saves = mesh.replicas.is_first and mesh.tensor.is_first  # one rank of each pipeline stage
        self._has_any = bool(buffers_of(self._model))

    def pieces(self) -> Iterator[Piece]:
        """Yield the buffers, and the parameters with no elements, which no shard holds."""
        if not self._saves:
            return
        for name, tensor in tensors_of(self._model).items():
            if not isinstance(tensor, nn.Parameter) or not math.prod(shape_of(tensor)):
                yield Piece(WEIGHTS + name, shape_of(tensor), 0, tensor.detach().reshape(-1))

    @torch.no_grad()
    def load(self, source: TensorSource) -> None:
        for name, buffer in buffers_of(self._model).items():
            buffer.copy_(source.read(WEIGHTS + name, 0, buffer.numel()).view(buffer.shape))

    def keep(self) -> Callable[[], None]:
        """Return a function that puts the buffers back as they are now. A bad batch leaves NaN in batch norm's."""
        copies = {name: buffer.clone() for name, buffer in buffers_of(self._model).items()} if self._has_any else {}

        def restore() -> None:
            for name, buffer in buffers_of(self._model).items():
                if name in copies and copies[name].shape == buffer.shape:
                    buffer.data.copy_(copies[name])  # unseen by autograd: a later phase may reuse a graph that holds it

        return restore

    def share(self) -> None:
        """Give every rank the first rank's buffers."""
        if self._ranks.size > 1:
            for buffer in buffers_of(self._model).values():
                dist.broadcast(buffer, group=self._ranks.group, group_src=0)
