"""Muon over ZeRO's partitions.

The momentum is elementwise, so it stays sharded. Orthogonalising needs a whole matrix: each matrix goes to one rank,
which sends the result back in the same pieces. The update is then the same however the ranks cut the matrix.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from megatrain.distributed.ranks import Ranks
from megatrain.optim.contract import RuleInputs
from megatrain.optim.muon.config import MuonSettings
from megatrain.parallel.mesh import exchanged

if TYPE_CHECKING:
    from megatrain.engine.shards import Shard

_QUINTIC = (3.4445, -4.7750, 2.0315)  # steep at 0, at the price of leaving singular values between 0.7 and 1.2
_ADAMS_RMS = 0.2


def orthogonalised(update: Tensor, steps: int, dtype: torch.dtype, scale_mode: str | None = None) -> Tensor:
    """Return the matrix with its singular values brought near 1, and then scaled by its shape."""
    is_tall = update.shape[0] > update.shape[1]
    x = update.T if is_tall else update
    x = (x / torch.linalg.vector_norm(x, dim=1).norm().clamp(min=1e-12)).to(dtype)
    a, b, c = _QUINTIC
    for _ in range(steps):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.T if is_tall else x).float() * _scale(scale_mode, *update.shape)


def _scale(mode: str | None, rows: int, columns: int) -> float:
    if mode == "unit_rms_norm":
        return math.sqrt(rows / columns)
    if mode == "shape_scaling":
        return math.sqrt(max(1, rows / columns))
    spectral = math.sqrt(max(rows, columns))  # which gives the elements an RMS of 1
    return spectral if mode == "spectral" else _ADAMS_RMS * spectral


@dataclass(frozen=True)
class _Matrix:
    shape: tuple[int, ...]
    lengths: list[int]  # of each rank's piece; the pieces lie in the order of the ranks
    own: "Shard | None"


class Muon:
    name = "Muon"

    def __init__(self, inputs: RuleInputs) -> None:
        self._settings: MuonSettings = inputs.settings
        self._mesh = inputs.mesh
        self._shards = inputs.shards
        self._dtype = torch.bfloat16 if inputs.precision == "bf16" else torch.float32
        self._momenta: dict[Tensor, Tensor] = {}
        self._matrices: dict[Tensor, list[_Matrix]] = {}

    def moments(self, master: Tensor) -> dict[str, Tensor]:
        if master not in self._momenta:
            self._momenta[master] = torch.zeros_like(master)
        return {"momentum": self._momenta[master]}

    def step(self, groups: Sequence[dict[str, Any]], lr: float, steps_taken: int) -> None:
        """Every rank must call this. It overwrites the gradients with the updates."""
        for group in groups:
            self._step_group(group, lr, self._mesh.expert_replicas if group["moe"] else self._mesh.replicas)

    def _step_group(self, group: dict[str, Any], lr: float, ranks: Ranks) -> None:
        masters = group["params"]
        beta = self._settings.muon_momentum
        if not masters:
            return
        for master in masters:
            momentum = self.moments(master)["momentum"].lerp_(master.grad, 1 - beta)
            master.grad.lerp_(momentum, beta)  # Nesterov's
        if ranks.size == 1 or any(shard.replicated and shard.trainable for shard in self._shards):
            for shard in self._shards_in(masters):
                _update_of(shard).copy_(self._orthogonalised(_update_of(shard), shard.shape))
        else:
            matrices = self._matrices_in(masters, ranks)
            for first in range(0, len(matrices), ranks.size):
                self._orthogonalise_together(matrices[first : first + ranks.size], ranks)
        for master in masters:
            master.mul_(1 - lr * group["weight_decay"])
            master.add_(master.grad, alpha=-lr * self._settings.muon_extra_scale_factor)

    def _orthogonalised(self, flat: Tensor, shape: tuple[int, ...]) -> Tensor:
        matrix = flat.to(self._mesh.world.device).view(shape)  # an offloaded one is multiplied on the GPU
        settings = self._settings
        return orthogonalised(matrix, settings.muon_num_ns_steps, self._dtype, settings.muon_scale_mode).reshape(-1)

    def _shards_in(self, masters: list[Tensor]) -> "list[Shard]":
        among = set(masters)
        return [shard for shard in self._shards if shard.master in among]

    def _matrices_in(self, masters: list[Tensor], ranks: Ranks) -> list[_Matrix]:
        """Return the matrices that any rank has a piece of, sorted by size so that the ranks' work is even."""
        if masters[0] not in self._matrices:
            own = {shard.name: shard for shard in self._shards_in(masters)}
            held = ranks.gather({name: (shard.shape, shard.length) for name, shard in own.items()})
            shapes = {name: shape for pieces in held for name, (shape, _) in pieces.items()}
            self._matrices[masters[0]] = [
                _Matrix(shapes[name], [pieces[name][1] if name in pieces else 0 for pieces in held], own.get(name))
                for name in sorted(shapes, key=lambda name: (math.prod(shapes[name]), name))
            ]
        return self._matrices[masters[0]]

    def _orthogonalise_together(self, matrices: list[_Matrix], ranks: Ranks) -> None:
        """Send the r-th matrix to rank r, which orthogonalises it and sends the pieces back."""
        rank = ranks.rank
        size = ranks.size
        device = ranks.device
        mine = matrices[rank] if rank < len(matrices) else None
        pieces = [_update_of(matrix.own) if matrix.own else torch.empty(0) for matrix in matrices]
        sent = [len(piece) for piece in pieces] + [0] * (size - len(matrices))
        received = mine.lengths if mine else [0] * size

        whole = exchanged(torch.cat([piece.to(device) for piece in pieces]), sent, received, ranks)
        results = exchanged(self._orthogonalised(whole, mine.shape) if mine else whole, received, sent, ranks)
        for piece, result in zip(pieces, results.split(sent), strict=False):
            piece.copy_(result)


def _update_of(shard: "Shard") -> Tensor:
    return shard.within(shard.gradient)
