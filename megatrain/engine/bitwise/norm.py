"""Turns integer sums into fp32 gradients, and measures their norm so that no cut into shards can change it.

Each square is rounded down to a grid of its tensor's, and those too are added as integers.
"""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from megatrain.distributed.ranks import Ranks
from megatrain.engine.bitwise.buckets import slice_length

_SQUARE_BITS = 44
_SUMMED_AT_ONCE = 2**18  # such squares, in 63 bits
_LOW_BITS = 31  # of such a sum. Its two halves are added separately, so that fp64 holds their totals exactly.


def grid_of_squares(largest: float) -> float:
    """Return the unit in which to count the squares of numbers that are below `largest`."""
    return 2.0 ** (2 * math.frexp(largest)[1] - _SQUARE_BITS)


def convert_(sums: Tensor, gradient: Tensor, factor: float, grid: float) -> Tensor:
    """Write the sums times `factor` to a gradient, which may begin in their memory. Return the squares' halves."""
    totals = [sums.new_zeros(1, dtype=torch.int64)]
    zero = gradient.new_zeros(())
    step = slice_length(sums.device)
    for start in range(0, len(gradient), step):
        own = gradient[start : start + step]
        values = sums[start : start + len(own)].float()
        torch.mul(values, factor, out=own)
        squares = torch.addcmul(zero, values, values, value=1 / grid, out=values).long()
        whole = len(squares) // _SUMMED_AT_ONCE * _SUMMED_AT_ONCE
        if whole:
            totals.append(squares[:whole].view(-1, _SUMMED_AT_ONCE).sum(1))
        totals.append(squares[whole:].sum(0, keepdim=True))
    joined = torch.cat(totals)
    return torch.stack([joined >> _LOW_BITS, joined & (2**_LOW_BITS - 1)]).sum(1)


def norm_over(ranks: Ranks, names: Sequence[str], halves: Mapping[str, Tensor], units: Mapping[str, float]) -> float:
    """Return the norm of all ranks' gradients. Each gives the `halves` of those that it counts, with their `units`."""
    worth = [[units.get(name, 0.0) * 2**_LOW_BITS, units.get(name, 0.0)] for name in names]
    nothing = torch.zeros(2, dtype=torch.int64, device=ranks.device)
    own = torch.stack([halves.get(name, nothing) for name in names]).cpu() * torch.tensor(worth, dtype=torch.float64)
    return math.sqrt(math.fsum(ranks.sum([own])))
