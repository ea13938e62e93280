"""Differentiable collectives. In a compiled block they are part of its graph."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from megatrain.distributed.ranks import Ranks
from megatrain.utils import torch_private


def all_reduced(x: Tensor, ranks: Ranks, op: str = "sum") -> Tensor:
    """Return the reduction over the ranks as a new tensor, with no gradient."""
    if torch.compiler.is_compiling():
        return torch_private.traced_all_reduce(x.contiguous(), op, ranks.group_name)
    total = x.detach().clone(memory_format=torch.contiguous_format)
    with ranks.waiting[-1](on_host=False):
        dist.all_reduce(total, getattr(dist.ReduceOp, op.upper()), ranks.group)
    return total


def summed(x: Tensor, ranks: Ranks, *, value: bool, gradient: bool) -> Tensor:
    """Return `x`, with its value or its gradient or both summed over the ranks."""
    return _Summed.apply(x, ranks, value, gradient)


def exchanged(rows: Tensor, sent: list[int], received: list[int], ranks: Ranks) -> Tensor:
    """Send `sent[r]` of the rows to each rank r, and return those received from all ranks: an all-to-all."""
    return _Exchanged.apply(rows, sent, received, ranks)


def scattered(rows: Tensor, ranks: Ranks, *, sums: bool) -> Tensor:
    """Return this rank's share of the rows or, if it `sums`, of all ranks' sum. Rows of zeros make the shares equal."""
    return _Scattered.apply(padded_rows(rows, ranks), ranks, sums)


def gathered(rows: Tensor, count: int, ranks: Ranks, *, sums_gradient: bool) -> Tensor:
    """Return the `count` rows of which these are this rank's share."""
    joined = _Gathered.apply(rows, ranks, sums_gradient)
    return joined if len(joined) == count else joined[:count]


def padded_rows(rows: Tensor, ranks: Ranks, value: int = 0) -> Tensor:
    """Return the rows, with enough more to be a multiple of the ranks."""
    missing = -len(rows) % ranks.size
    return F.pad(rows, (0, 0) * (rows.dim() - 1) + (0, missing), value=value) if missing else rows


class _Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ranks: Ranks, value: bool, gradient: bool) -> Tensor:
        ctx.ranks = ranks
        ctx.is_summed = gradient
        return all_reduced(x, ranks) if value else x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return all_reduced(gradient, ctx.ranks) if ctx.is_summed else gradient, None, None, None


class _Exchanged(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], ranks: Ranks) -> Tensor:
        ctx.way_back = (received, sent, ranks)
        return _all_to_all(rows, sent, received, ranks)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _all_to_all(gradient, *ctx.way_back), None, None, None


class _Scattered(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, ranks: Ranks, sums: bool) -> Tensor:
        ctx.ranks = ranks
        return _scatter(rows, ranks, sums)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _all_gather(gradient, ctx.ranks), None, None


class _Gathered(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, ranks: Ranks, sums_gradient: bool) -> Tensor:
        ctx.way_back = (ranks, sums_gradient)
        return _all_gather(rows, ranks)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _scatter(gradient, *ctx.way_back), None, None


def _scatter(rows: Tensor, ranks: Ranks, sums: bool) -> Tensor:
    shares = rows.unflatten(0, (ranks.size, len(rows) // ranks.size))
    if not sums:
        return shares[ranks.rank].clone()  # a view would keep all the rows alive
    if rows.is_cpu:  # gloo's reduce-scatter is an all-reduce, which sends twice as much
        one_each = [1] * ranks.size
        return _all_to_all(shares, one_each, one_each, ranks).sum(0)
    if torch.compiler.is_compiling():
        return torch_private.traced_reduce_scatter(rows.contiguous(), ranks.size, ranks.group_name)
    own = rows.new_empty(shares.shape[1:])
    with ranks.waiting[-1](on_host=False):
        dist.reduce_scatter_tensor(own, rows.contiguous(), group=ranks.group)
    return own


def _all_gather(rows: Tensor, ranks: Ranks) -> Tensor:
    if torch.compiler.is_compiling():
        return torch_private.traced_all_gather(rows.contiguous(), ranks.size, ranks.group_name)
    joined = rows.new_empty(ranks.size * len(rows), *rows.shape[1:])
    with ranks.waiting[-1](on_host=False):
        dist.all_gather_into_tensor(joined, rows.contiguous(), ranks.group)
    return joined


def _all_to_all(rows: Tensor, sent: list[int], received: list[int], ranks: Ranks) -> Tensor:
    if torch.compiler.is_compiling():
        return torch_private.traced_all_to_all(rows.contiguous(), received, sent, ranks.group_name)
    arrived = rows.new_empty(sum(received), *rows.shape[1:])
    with ranks.waiting[-1](on_host=False):
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent, ranks.group)
    return arrived
