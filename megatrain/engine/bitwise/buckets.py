"""Holds the integer sums of gradients, and sends them and the new weights between the ranks that hold a parameter."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatrain.distributed.ranks import Ranks
from megatrain.engine.shards import shape_of

_IN_A_CORES_CACHE = 2**16  # numbers
_AT_ONCE_ON_A_GPU = 2**24


def width_of(parameter: Tensor, parts: int) -> int:
    """Return the length of each rank's run of a parameter, as ZeRO-3 cuts it. The last runs may be short or empty."""
    return -(-torch.Size(shape_of(parameter)).numel() // parts)


def slice_length(device: torch.device) -> int:
    """Return how many numbers to work on at a time, so that temporary ones stay in the cache, or stay few."""
    return _IN_A_CORES_CACHE if device.type == "cpu" else _AT_ONCE_ON_A_GPU


class Bucket:
    """Parameters that share their collectives. Its tables have a row for each rank, with that rank's run of each.

    At ZeRO stage 0 there is one row, which every rank keeps. From stage 2 on, the other ranks' rows last for one pass.
    """

    def __init__(self, parameters: Sequence[Tensor], dtype: torch.dtype, ranks: Ranks, stage: int) -> None:
        self.parameters = parameters
        self.dtype = dtype
        self.ranks = ranks
        self.parts = ranks.size if stage else 1
        self.is_sent_each_pass = stage >= 2 and ranks.size > 1
        widths = [width_of(parameter, self.parts) for parameter in parameters]
        self._columns = {
            parameter: slice(stop - width, stop)
            for parameter, width, stop in zip(parameters, widths, accumulate(widths), strict=True)
        }
        self._row = ranks.rank if stage else 0
        self._table: Tensor | None = None
        self._own = torch.zeros(sum(widths), dtype=dtype, device=ranks.device)
        if not self.is_sent_each_pass:
            self._table = self._new_table() if self.parts > 1 else self._own[None]
            self._own = self._table[self._row]

    @property
    def has_unsent(self) -> bool:
        return self.is_sent_each_pass and self._table is not None

    def own_sums(self, parameter: Tensor) -> Tensor:
        """Return this rank's run of a parameter's sums, with its padding."""
        return self._own[self._columns[parameter]]

    def table(self) -> Tensor:
        if self._table is None:
            self._table = self._new_table()
        return self._table

    def add(self, parameter: Tensor, gradient: Tensor, scale: float) -> Tensor:
        """Add a gradient times `scale`, rounded to integers, and return its largest element's size. It is spoilt."""
        extremes: list[Tensor] = []
        for values, sums in _side_by_side(gradient.reshape(-1), self.table()[:, self._columns[parameter]]):
            extremes += values.aminmax()
            sums.add_(values.mul_(scale).round_().to(sums.dtype))
        return torch.stack(extremes).abs().max()

    def send(self) -> "Sending":
        """Begin to sum the table over the ranks."""
        table, group = self.table(), self.ranks.group
        if self.is_sent_each_pass:
            self._table = None
        if self.parts == 1 or table.is_cpu:  # gloo would scatter by an all-reduce too, of a copy
            work = dist.all_reduce(table, group=group, async_op=True)
        else:
            work = dist.reduce_scatter_tensor(table[self._row], table.view(-1), group=group, async_op=True)
        return Sending(work, table[self._row], self._own if self.is_sent_each_pass else None, self.ranks)

    def clear(self) -> None:
        (self._own if self._table is None else self._table).zero_()

    def share_weights(self, own_runs: Mapping[Tensor, Tensor]) -> None:
        """Fill the whole parameters with every rank's run of them."""
        table = self.parameters[0].new_zeros(self.parts, len(self._own))
        for parameter, columns in self._columns.items():
            table[self._row, columns][: len(own_runs[parameter])] = own_runs[parameter]
        with self.ranks.waiting[-1](on_host=False):
            dist.all_gather_into_tensor(table.view(-1), table[self._row].clone(), self.ranks.group)
        for parameter, columns in self._columns.items():
            for weights, runs in _side_by_side(parameter.data.view(-1), table[:, columns]):
                weights.copy_(runs)

    def _new_table(self) -> Tensor:
        return self._own.new_zeros(self.parts, len(self._own))


class Sending:
    """A sum over the ranks that is under way. Its result, `arriving`, is then added to any `total`."""

    def __init__(self, work: Any, arriving: Tensor, total: Tensor | None, ranks: Ranks) -> None:
        self._work, self._arriving, self._total, self._ranks = work, arriving, total, ranks

    def finish(self) -> None:
        with self._ranks.waiting[-1](on_host=False):
            self._work.wait()
        if self._total is not None:
            self._total.add_(self._arriving)


def _side_by_side(flat: Tensor, rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield slices of a flat tensor, each with the same elements of the table in whose rows it lies."""
    full, rest = divmod(len(flat), rows.shape[1])
    step = max(1, slice_length(flat.device) // full)
    yield from zip(flat[: len(flat) - rest].view(full, -1).split(step, 1), rows[:full].split(step, 1), strict=True)
    if rest:
        yield from zip(flat[-rest:].split(step * full), rows[full, :rest].split(step * full), strict=True)
