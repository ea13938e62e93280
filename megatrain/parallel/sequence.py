"""Megatron's sequence parallelism (Korthikanti and others, 2022): tensor ranks divide tokens between products.

Each all-reduce becomes its two halves: an all-gather before a sublayer, and a reduce-scatter after it. The norms,
dropout and the residual stream lie between the halves. A rank holds (1, T, W): a run of the B x S tokens, counted
through all samples. So gathering moves nothing in memory, and only the last run may need padding.
"""

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from megatrain.distributed.ranks import Ranks
from megatrain.models.attention import AttentionContext
from megatrain.models.backbone import Backbone, Block, Scope
from megatrain.parallel.collectives import gathered, padded_rows, scattered
from megatrain.parallel.mesh import Mesh
from megatrain.utils import torch_private


def divide_tokens(model: Backbone, ranks: Ranks) -> set[Tensor]:
    """Have the blocks of a tensor-parallel model take only this rank's tokens.

    Return the parameters that now see only those, so that their gradients must be summed over the ranks.
    """
    outside: set[Tensor] = set()
    for block in model.blocks:
        assert isinstance(block, Block)
        block.call_attention = block.call_feed_forward = _Gathering(ranks)
        block.carried_width *= ranks.size
        outside |= {*block.parameters()} - {*block.attention.parameters(), *block.feed_forward.parameters()}
    return outside


def overlapping_exchanges(mesh: Mesh) -> AbstractContextManager[None]:
    """Have blocks compile with torch's asynchronous tensor parallelism, in which GPUs read each other's memory."""
    can_overlap = mesh.is_sequence_parallel and mesh.world.device.type == "cuda" and not mesh.world.is_rehearsed
    return torch_private.overlapping_products(mesh.tensor.group_name) if can_overlap else nullcontext()


def own_shape(shape: tuple[int, ...], ranks: Ranks) -> tuple[int, int]:
    """Return the first two dimensions of what a rank holds of (B, S) tokens."""
    return 1, math.ceil(math.prod(shape) / ranks.size)


def own_tokens(x: Tensor, ranks: Ranks, *, sums: bool) -> Tensor:
    """Return this rank's (1, T, W) of (B, S, W), or of the sum of all ranks' if it `sums`."""
    return scattered(x.flatten(0, 1), ranks, sums=sums).unsqueeze(0)


def all_tokens(x: Tensor, shape: tuple[int, int], ranks: Ranks, *, sums_gradient: bool) -> Tensor:
    """Join the ranks' (1, T, W) into (B, S, W)."""
    return gathered(x.squeeze(0), shape[0] * shape[1], ranks, sums_gradient=sums_gradient).unflatten(0, shape)


@dataclass(frozen=True)
class _Gathering:
    """Calls a divided sublayer on all tokens, and returns this rank's tokens of the ranks' summed outputs."""

    ranks: Ranks

    def __call__(self, sublayer: nn.Module, x: Tensor, scope: Scope, context: AttentionContext | None = None) -> Any:
        x = all_tokens(x, scope.shape, self.ranks, sums_gradient=True)
        result = sublayer(x) if context is None else self._attended(sublayer, x, context)
        if isinstance(result, tuple):  # a mixture's output and its routing
            return own_tokens(result[0], self.ranks, sums=True), result[1]
        return own_tokens(result, self.ranks, sums=True)

    def _attended(self, attention: nn.Module, x: Tensor, context: AttentionContext) -> Tensor:
        """Attend. A value residual has all tokens of this rank's heads, and is carried in T rows beside the stream."""
        if (carried := context.first_values) is None:
            return attention(x, context)
        rows = carried.reshape(-1, carried.shape[-1] // self.ranks.size)
        context.first_values = rows[: x.shape[0] * x.shape[1]].unflatten(0, x.shape[:2])
        output = attention(x, context)
        if context.values is not None:
            context.values = padded_rows(context.values.flatten(0, 1), self.ranks).reshape(carried.shape)
        return output
