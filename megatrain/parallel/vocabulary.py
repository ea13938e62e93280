"""The embedding and the loss when each rank has some of the vocabulary. The loss never gathers the logits."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from megatrain.distributed.ranks import Ranks
from megatrain.models.layers import EmbeddingTable, Replacement
from megatrain.models.loss import expected_gradient, rows_in_a_chunk
from megatrain.models.transformer import Head
from megatrain.parallel.collectives import all_reduced, summed


class VocabParallelEmbedding(Replacement, EmbeddingTable):
    """The rows of the embedding for this rank's `own` ids."""

    def __init__(self, table: EmbeddingTable, own: range, ranks: Ranks) -> None:
        super().__init__(table)
        self._own = own
        self._ranks = ranks

    def forward(self, tokens: Tensor) -> Tensor:
        rows, is_own = _among(self._own, tokens)
        found = F.embedding(rows, self.weight, sparse=self.sparse) * is_own[..., None]
        return summed(found, self._ranks, value=True, gradient=False)


class VocabParallelHead(Replacement, Head):
    """The rows of the output layer for this rank's ids. `ids_by_rank` has every rank's."""

    def __init__(self, head: Head, ids_by_rank: Sequence[range], ranks: Ranks) -> None:
        super().__init__(head)
        self._ids_by_rank = ids_by_rank
        self._ranks = ranks

    def forward(self, x: Tensor, labels: Tensor | None) -> Tensor:
        ranks = self._ranks
        own = self._ids_by_rank[ranks.rank]
        x = summed(x, ranks, value=False, gradient=True)
        if labels is None:
            placed = F.pad(F.linear(x, self.weight), (own.start, self._ids_by_rank[-1].stop - own.stop))
            return summed(placed, ranks, value=True, gradient=False)
        rows = rows_in_a_chunk(max(1, labels.numel()), len(self._ids_by_rank[0]), x.device.type)
        weight = self.weight if torch.is_grad_enabled() else self.weight.detach()
        return _CrossEntropy.apply(x.flatten(0, -2), weight, labels.flatten(), own, rows, self.z_loss, ranks)


def _among(own: range, ids: Tensor) -> tuple[Tensor, Tensor]:
    """A row of this rank's for each id, and whether it is that id's."""
    return (ids - own.start).clamp(0, len(own) - 1), (own.start <= ids) & (ids < own.stop)


class _CrossEntropy(torch.autograd.Function):
    """In chunks whose gradients are computed while their logits are at hand, as in `models/loss.py`."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, own: range, rows: int, z_loss: float, ranks: Ranks
    ) -> Tensor:
        ctx.factor, total = expected_gradient.get(), hidden.new_zeros((), dtype=torch.float32)
        hidden_gradient = torch.empty_like(hidden) if any(ctx.needs_input_grad) else None
        weight_gradient = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        for chunk in (slice(start, start + rows) for start in range(0, len(hidden), rows)):
            logits, counted = (hidden[chunk] @ weight.T).float(), labels[chunk, None] >= 0
            places, is_own = _among(own, labels[chunk, None])
            shifts = all_reduced(logits.amax(1, keepdim=True), ranks, dist.ReduceOp.MAX)
            picked = logits.sub_(shifts).gather(1, places).where(is_own, 0)
            picked, sums = all_reduced(torch.stack([picked, logits.exp_().sum(1, keepdim=True)]), ranks)
            total += (sums.log() - picked).where(counted, 0).sum()
            if hidden_gradient is None:
                continue
            factors = counted * ctx.factor
            logits.mul_(factors * (1 + 2 * z_loss * (shifts + sums.log())) / sums)
            gradient = logits.scatter_add_(1, places, -factors * is_own).to(weight.dtype)
            torch.mm(gradient, weight, out=hidden_gradient[chunk])
            if weight_gradient is not None:
                weight_gradient.addmm_(gradient.T, hidden[chunk])
        ctx.save_for_backward(hidden_gradient, weight_gradient)
        return total

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gradients = [None if saved is None else saved * (gradient / ctx.factor) for saved in ctx.saved_tensors]
        return *gradients, None, None, None, None, None
