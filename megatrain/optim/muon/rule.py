"""Muon over ZeRO's partitions and the tensor ranks' cuts.

The momentum is elementwise, so it stays sharded. Orthogonalising needs a whole matrix: each matrix goes to one rank,
which sends the result back in the same pieces. The update is then the same however the ranks cut the matrix.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megatrain.distributed.ranks import Ranks
from megatrain.errors import InputError
from megatrain.optim.contract import RuleInputs, Shard
from megatrain.optim.muon.config import MuonSettings
from megatrain.parallel.collectives import exchanged
from megatrain.parallel.cuts import ColumnCut, Cut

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
    shape: tuple[int, ...]  # of this tensor rank's part
    lengths: list[int]  # of each replica's piece of that part; the pieces lie in the order of the ranks
    own: Shard | None
    cuts: list[Cut]  # of each tensor rank, or none if each has the whole


class Muon:
    name = "Muon"

    def __init__(self, inputs: RuleInputs) -> None:
        self._settings: MuonSettings = inputs.settings
        self._mesh = inputs.mesh
        self._cuts = inputs.cuts
        self._shards = inputs.shards
        self._dtype = torch.bfloat16 if inputs.precision == "bf16" else torch.float32
        self._momenta: dict[Tensor, Tensor] = {}
        self._matrices: dict[Tensor, list[_Matrix]] = {}

    def moments(self, master: Tensor) -> dict[str, Tensor]:
        if master not in self._momenta:
            self._momenta[master] = torch.zeros_like(master)
        return {"momentum": self._momenta[master]}

    def step(self, groups: Sequence[dict[str, Any]], lr: float, steps_taken: int) -> None:
        """Take a step, overwriting the gradients with the updates. Every rank must call this."""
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
        if any(shard.replicated and shard.trainable for shard in self._shards):
            ranks = Ranks(device=ranks.device)
        matrices = self._matrices_in(masters, ranks)
        at_once = ranks.size * self._mesh.tensor.size
        for first in range(0, len(matrices), at_once):
            self._orthogonalise_together(matrices[first : first + at_once], ranks)
        for master in masters:
            master.mul_(1 - lr * group["weight_decay"])
            master.add_(master.grad, alpha=-lr * self._settings.muon_extra_scale_factor)

    def _matrices_in(self, masters: list[Tensor], ranks: Ranks) -> list[_Matrix]:
        """Return the matrices that any rank has a piece of, sorted by size so that the ranks' work is even."""
        if masters[0] not in self._matrices:
            among = set(masters)
            own = {shard.name: shard for shard in self._shards if shard.master in among}
            held = ranks.gather({name: (shard.shape, shard.length) for name, shard in own.items()})
            shapes = {name: shape for pieces in held for name, (shape, _) in pieces.items()}
            cuts = self._mesh.tensor.gather({name: self._cuts.get(name) for name in shapes})
            if any(theirs.keys() != shapes.keys() for theirs in cuts):
                raise InputError(
                    "ZeRO-3 steps the tensor ranks' uneven parts in different groups, and Muon needs a matrix's parts "
                    'together; raise "sub_group_size" in the DeepSpeed config, or use --zero-stage 2'
                )
            wholes = {name: self._cuts[name].whole if name in self._cuts else shape for name, shape in shapes.items()}
            self._matrices[masters[0]] = [
                _Matrix(
                    shapes[name],
                    [pieces[name][1] if name in pieces else 0 for pieces in held],
                    own.get(name),
                    [cut for theirs in cuts if (cut := theirs[name])],
                )
                for name in sorted(shapes, key=lambda name: (math.prod(wholes[name]), name))
            ]
        return self._matrices[masters[0]]

    def _orthogonalise_together(self, matrices: list[_Matrix], ranks: Ranks) -> None:
        """Deal the matrices to the replicas, and each replica's to its tensor ranks, which get one each."""
        with ExitStack() as stack:
            divided, parts = [], []
            for first in range(0, len(matrices), ranks.size):
                dealt = matrices[first : first + ranks.size]
                mine = dealt[ranks.rank] if ranks.rank < len(dealt) else None
                pieces = [_update_of(matrix.own) if matrix.own else torch.empty(0) for matrix in dealt]
                part = stack.enter_context(_collected(pieces, mine.lengths if mine else None, ranks))
                if mine and mine.cuts:
                    divided.append(mine)
                    parts.append(part)
                elif mine:
                    part.copy_(self._orthogonalised(part.view(mine.shape)).reshape(-1))
            if divided:
                tensor = self._mesh.tensor
                cuts = divided[tensor.rank].cuts if tensor.rank < len(divided) else []
                with _collected(parts, [math.prod(cut.shape) for cut in cuts], tensor) as joined:
                    if cuts:
                        self._orthogonalise_parts(joined, cuts)

    def _orthogonalise_parts(self, joined: Tensor, cuts: list[Cut]) -> None:
        """Orthogonalise in place the matrix whose parts lie one after another in `joined`."""
        places = [place for cut in cuts for place in _places_of(cut)]
        whole = joined.new_empty(cuts[0].whole)
        blocks = joined.split([whole[place].numel() for place in places])
        for place, block in zip(places, blocks, strict=True):
            whole[place] = block.view_as(whole[place])
        whole = self._orthogonalised(whole)
        for place, block in zip(places, blocks, strict=True):
            block.view_as(whole[place]).copy_(whole[place])

    def _orthogonalised(self, matrix: Tensor) -> Tensor:
        matrix = matrix.to(self._mesh.world.device)  # an offloaded one is multiplied on the GPU
        return orthogonalised(matrix, self._settings.muon_num_ns_steps, self._dtype, self._settings.muon_scale_mode)


@contextmanager
def _collected(pieces: list[Tensor], lengths: list[int] | None, ranks: Ranks) -> Iterator[Tensor]:
    """Send the r-th piece to rank r, and yield those that arrive, of these `lengths`. Changes to them are sent back."""
    if ranks.size == 1:
        yield pieces[0]
        return
    sent = [len(piece) for piece in pieces] + [0] * (ranks.size - len(pieces))
    received = lengths or [0] * ranks.size
    joined = exchanged(torch.cat([piece.to(ranks.device) for piece in pieces]), sent, received, ranks)
    yield joined
    for piece, result in zip(pieces, exchanged(joined, received, sent, ranks).split(sent), strict=False):
        piece.copy_(result)


def _places_of(cut: Cut) -> list[tuple[slice, slice]]:
    """Return the rows and columns of the whole matrix that a part is made of, in its order."""
    if isinstance(cut, ColumnCut):
        return [(slice(None), slice(cut.columns.start, cut.columns.stop))]
    return [(slice(rows.start, rows.stop), slice(None)) for rows in cut.ranges]


def _update_of(shard: Shard) -> Tensor:
    return shard.within(shard.gradient)
