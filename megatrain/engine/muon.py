"""Muon over ZeRO's partitions.

The momentum is elementwise, so it stays sharded. Orthogonalising needs a whole matrix: each matrix goes to one rank,
which sends the result back in the same pieces. The update is then the same however the ranks cut the matrix.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megatrain.config.settings import OptimizerSettings
from megatrain.distributed.ranks import Ranks
from megatrain.engine.shards import Shard
from megatrain.optim.muon import orthogonalised
from megatrain.parallel.collectives import exchanged


@dataclass(frozen=True)
class _Matrix:
    shape: tuple[int, ...]
    lengths: list[int]  # of each rank's piece; the pieces lie in the order of the ranks
    own: Shard | None


class Muon:
    def __init__(self, settings: OptimizerSettings, precision: str, ranks: Ranks) -> None:
        self._settings, self._ranks = settings, ranks
        self._dtype = torch.bfloat16 if precision == "bf16" else torch.float32
        self.shards: Sequence[Shard] = ()  # to be set once DeepSpeed has cut them
        self._momenta: dict[Tensor, Tensor] = {}
        self._matrices: dict[Tensor, list[_Matrix]] = {}

    def moments(self, master: Tensor) -> dict[str, Tensor]:
        if master not in self._momenta:
            self._momenta[master] = torch.zeros_like(master)
        return {"momentum": self._momenta[master]}

    def step(self, group: dict[str, Any], lr: float) -> None:
        """Every rank must call it. The gradients are overwritten with the updates."""
        masters, beta = group["params"], self._settings.muon_momentum
        if not masters:
            return
        for master in masters:
            momentum = self.moments(master)["momentum"].lerp_(master.grad, 1 - beta)
            master.grad.lerp_(momentum, beta)  # Nesterov's
        if self._ranks.size == 1 or any(shard.replicated and shard.trainable for shard in self.shards):
            for shard in self._shards_in(masters):
                _update_of(shard).copy_(self._orthogonalised(_update_of(shard), shard.shape))
        else:
            matrices, size = self._matrices_in(masters), self._ranks.size
            for first in range(0, len(matrices), size):
                self._orthogonalise_together(matrices[first : first + size])
        for master in masters:
            master.mul_(1 - lr * group["weight_decay"])
            master.add_(master.grad, alpha=-lr * self._settings.muon_extra_scale_factor)

    def _orthogonalised(self, flat: Tensor, shape: tuple[int, ...]) -> Tensor:
        matrix = flat.to(self._ranks.device).view(shape)  # an offloaded one is multiplied on the GPU
        settings = self._settings
        return orthogonalised(matrix, settings.muon_num_ns_steps, self._dtype, settings.muon_scale_mode).reshape(-1)

    def _shards_in(self, masters: list[Tensor]) -> list[Shard]:
        among = set(masters)
        return [shard for shard in self.shards if shard.master in among]

    def _matrices_in(self, masters: list[Tensor]) -> list[_Matrix]:
        """Those that any rank has a piece of, with the ones of a size together so that the ranks' work is even."""
        if masters[0] not in self._matrices:
            own = {shard.name: shard for shard in self._shards_in(masters)}
            held = self._ranks.gather({name: (shard.shape, shard.length) for name, shard in own.items()})
            shapes = {name: shape for pieces in held for name, (shape, _) in pieces.items()}
            self._matrices[masters[0]] = [
                _Matrix(shapes[name], [pieces[name][1] if name in pieces else 0 for pieces in held], own.get(name))
                for name in sorted(shapes, key=lambda name: (math.prod(shapes[name]), name))
            ]
        return self._matrices[masters[0]]

    def _orthogonalise_together(self, matrices: list[_Matrix]) -> None:
        """Rank r does the r-th."""
        rank, size, device = self._ranks.rank, self._ranks.size, self._ranks.device
        mine = matrices[rank] if rank < len(matrices) else None
        pieces = [_update_of(matrix.own) if matrix.own else torch.empty(0) for matrix in matrices]
        sent = [len(piece) for piece in pieces] + [0] * (size - len(matrices))
        received = mine.lengths if mine else [0] * size

        whole = exchanged(torch.cat([piece.to(device) for piece in pieces]), sent, received, self._ranks)
        results = exchanged(self._orthogonalised(whole, mine.shape) if mine else whole, received, sent, self._ranks)
        for piece, result in zip(pieces, results.split(sent), strict=False):
            piece.copy_(result)


def _update_of(shard: Shard) -> Tensor:
    return shard.within(shard.gradient)
