"""Weights that are kept in host memory, for a run that has no folder."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from megatrain.contracts import Piece
from megatrain.distributed.ranks import Ranks


def copied_to_host(pieces: Iterable[Piece]) -> list[Piece]:
    return [replace(piece, values=piece.values.detach().to("cpu", copy=True)) for piece in pieces]


class HeldWeights:
    """Every rank must build this, from its own pieces. Each can then read any run of any tensor."""

    def __init__(self, own: list[Piece], aliases: Mapping[str, str], ranks: Ranks) -> None:
        self._aliases = aliases
        self.pieces: defaultdict[str, list[Piece]] = defaultdict(list)
        for pieces in ranks.gather(own):
            for piece in pieces:
                self.pieces[piece.name].append(piece)

    def read(self, name: str, start: int, stop: int) -> Tensor:
        name = self._aliases.get(name, name)
        if len(self.pieces[name]) > 1:
            self.pieces[name] = [_joined(self.pieces[name])]
        return self.pieces[name][0].values[start:stop]


def _joined(pieces: Sequence[Piece]) -> Piece:
    first = pieces[0]
    whole = torch.empty(math.prod(first.shape), dtype=first.values.dtype)
    for piece in pieces:
        stop = piece.start + len(piece.values)
        if piece.columns:
            places, width = torch.arange(piece.start, stop), len(piece.columns)
            whole.view(first.shape)[places // width, piece.columns.start + places % width] = piece.values
        else:
            whole[piece.start : stop] = piece.values
    return Piece(first.name, first.shape, 0, whole)
