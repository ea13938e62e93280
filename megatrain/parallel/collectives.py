"""Collectives that gradients flow through. They stay outside compiled code."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatrain.distributed.ranks import Ranks
from megatrain.utils import torch_private
from megatrain.utils.seeds import derive_seed


def all_reduced(x: Tensor, ranks: Ranks, op: Any = dist.ReduceOp.SUM) -> Tensor:
    """A new tensor, with no gradient."""
    total = x.detach().clone(memory_format=torch.contiguous_format)
    with ranks.waiting[-1](on_host=False):
        dist.all_reduce(total, op, ranks.group)
    return total


@torch_private.never_compiled
def summed(x: Tensor, ranks: Ranks, *, value: bool, gradient: bool) -> Tensor:
    """`x`, with its value or its gradient or both added up over the ranks."""
    return _Summed.apply(x, ranks, value, gradient)


@torch_private.never_compiled
def exchanged(rows: Tensor, sent: list[int], received: list[int], ranks: Ranks) -> Tensor:
    """Send so many of `rows` to each rank in turn, and return those that come from each."""
    return _Exchanged.apply(rows, sent, received, ranks)


@contextmanager
def own_noise(label: str, device: torch.device) -> Iterator[None]:
    """Draw other random numbers than the ranks with other labels, and then go on drawing the same as they."""
    seed = derive_seed(int(torch.randint(2**62, ())), label)
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.manual_seed(seed)
        yield


class _Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ranks: Ranks, value: bool, gradient: bool) -> Tensor:
        ctx.ranks, ctx.is_summed = ranks, gradient
        return all_reduced(x, ranks) if value else x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return all_reduced(gradient, ctx.ranks) if ctx.is_summed else gradient, None, None, None


class _Exchanged(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], ranks: Ranks) -> Tensor:
        ctx.way_back = (received, sent, ranks)
        arrived = rows.new_empty(sum(received), *rows.shape[1:])
        with ranks.waiting[-1](on_host=False):
            dist.all_to_all_single(arrived, rows.contiguous(), received, sent, ranks.group)
        return arrived

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _Exchanged.apply(gradient, *ctx.way_back), None, None, None
