"""Lines the tokens up by expert. No shape depends on the routing, so the host never waits to learn one.

Shapes: T tokens, E experts, K choices for each token, R rows, W the hidden size. An index of -1 stands for a row of
zeros.
"""

from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# A queue's length is a multiple of this. A GPU's grouped products need it, and a CPU builds a kernel for each length.
ALIGNMENT = 16


def places_in_line(choices: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Return each choice's place (T, K) in its expert's queue, and the queues' lengths (E). First choices go first."""
    wanted, order = choices.T.flatten().sort(stable=True)
    starts = torch.searchsorted(wanted, torch.arange(experts + 1, device=choices.device))
    in_order = torch.arange(len(order), device=choices.device) - starts[wanted]
    return torch.empty_like(order).scatter(0, order, in_order).view(choices.T.shape).T, starts.diff()


@dataclass(frozen=True)
class Queues:
    """The experts' queues, one after another in R rows. The last queue also has the rows that are left over."""

    lengths: Tensor  # (E), without padding
    ends: Tensor  # (E)
    rows: Tensor  # (T, K): the row of each choice
    sources: Tensor  # (R): the choice in each row, as a flat index into `rows`

    @classmethod
    def of(cls, choices: Tensor, experts: int, alignment: int) -> "Queues":
        """Line up the `choices` (T, K), apart from those of E."""
        places, lengths = places_in_line(choices, experts)
        starts = F.pad(((lengths + alignment - 1) // alignment * alignment).cumsum(0), (1, 0))
        size = (choices.numel() + experts * (alignment - 1)) // alignment * alignment
        rows = (starts[choices] + places).where(choices < experts, -1).contiguous()
        numbers = torch.arange(choices.numel(), device=choices.device)
        sources = numbers.new_full((size + 1,), -1).index_put((rows.flatten(),), numbers)[:size]
        return cls(lengths, torch.cat([starts[1:-1], starts.new_full((1,), size)]).int(), rows, sources)

    def dispatch(self, tokens: Tensor) -> Tensor:
        """Return the rows (R, W) for the tokens (T, W)."""
        return _Gather.apply(tokens, self.sources // self.rows.shape[1], self.rows)

    def collect(self, outputs: Tensor) -> Tensor:
        """Return each choice's row (T, K, W) of the `outputs` (R, W)."""
        return _Gather.apply(outputs, self.rows.flatten(), self.sources[:, None]).unflatten(0, self.rows.shape)


class _Gather(torch.autograd.Function):
    """Picks rows. `uses` lists where each went, so its gradient is gathered too: a scatter-add has no fixed order."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, picks: Tensor, uses: Tensor) -> Tensor:
        ctx.save_for_backward(uses)
        return _rows_of(x, picks)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (uses,) = ctx.saved_tensors
        if gradient.is_cpu and torch.compiler.is_compiling():  # a sum over the uses would fetch one number at a time
            return reduce(torch.add, [_rows_of(gradient, use) for use in uses.unbind(1)]), None, None
        return _rows_of(gradient, uses).sum(1), None, None


def _rows_of(x: Tensor, indices: Tensor) -> Tensor:
    return F.pad(x, (0, 0, 0, 1))[indices]
