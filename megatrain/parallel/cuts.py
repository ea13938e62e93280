"""A `Cut` maps a tensor rank's part of a tensor to the whole."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from megatrain.contracts import Piece, TensorSource


@dataclass(frozen=True)
class RowCut:
    """A cut that keeps some ranges of a tensor's first dimension, concatenated."""

    whole: tuple[int, ...]
    ranges: Sequence[range]

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(map(len, self.ranges)), *self.whole[1:])

    def pieces(self, name: str, start: int, values: Tensor) -> Iterator[Piece]:
        """Yield the pieces of the whole tensor for `values`, which begin at element `start` of this rank's part."""
        runs = list(self._runs(start, start + len(values)))
        for run, own in zip(runs, values.split([len(run) for run in runs]), strict=True):
            yield Piece(name, self.whole, run.start, own)

    def read(self, source: TensorSource, name: str, start: int, stop: int) -> Tensor:
        return torch.cat([source.read(name, run.start, run.stop) for run in self._runs(start, stop)])

    def _runs(self, start: int, stop: int) -> Iterator[range]:
        width = math.prod(self.whole[1:])
        passed = 0
        for rows in self.ranges:
            elements = range(rows.start * width, rows.stop * width)
            if run := elements[max(0, start - passed) : max(0, stop - passed)]:
                yield run
            passed += len(elements)


@dataclass(frozen=True)
class ColumnCut:
    """A cut that keeps one range of a matrix's columns."""

    whole: tuple[int, ...]
    columns: range

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.whole[0], len(self.columns))

    def pieces(self, name: str, start: int, values: Tensor) -> Iterator[Piece]:
        yield Piece(name, self.whole, start, values, self.columns)

    def read(self, source: TensorSource, name: str, start: int, stop: int) -> Tensor:
        width = self.whole[1]
        own = len(self.columns)
        first, last = start // own, -(-stop // own)
        rows = source.read(name, first * width, last * width).view(-1, width)
        return rows[:, self.columns.start : self.columns.stop].flatten()[start - first * own : stop - first * own]


Cut = RowCut | ColumnCut
Cuts = dict[Tensor, Cut]


def cut_outputs(layer: nn.Linear, rows: Sequence[range]) -> Cuts:
    parameters = (value for name, value in layer.named_parameters() if name != "lora.right")
    return {parameter: RowCut(tuple(parameter.shape), rows) for parameter in parameters}


def cut_inputs(layer: nn.Linear, columns: range) -> Cuts:
    parameters = (value for name, value in layer.named_parameters() if name in ("weight", "lora.right"))
    return {parameter: ColumnCut(tuple(parameter.shape), columns) for parameter in parameters}


def scaled(span: range, factor: int) -> range:
    return range(span.start * factor, span.stop * factor)


def moved(span: range, offset: int) -> range:
    return range(span.start + offset, span.stop + offset)
