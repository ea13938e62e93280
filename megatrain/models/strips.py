"""Attention for a strip of queries at a time, in memory that is linear in the length.

Where torch's flash kernel uses bf16 instructions badly, a strip is plain matrix products. Shapes: B samples, H query
heads, K key heads, S positions, R queries in a strip, L keys, D features in a head. A mask is (B, 1, R, L).
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from megatrain.models.masks import ROWS, Visibility, attend_densely
from megatrain.utils import hardware, torch_private

_ROWS_ON_A_CPU = 128  # few enough for their scores to stay in the cache
_KEY_STEP = 32  # a kernel is built for each number of keys, so there should be few
# Limits of chunked attention. A shorter sequence gains nothing, and a longer one's scores take too much memory.
_SHORTEST, _LONGEST = 256, 2048
_LEAST_ROWS, _MOST_CHUNKS = 128, 4  # each chunk is compiled separately


@torch.library.custom_op("megatrain::attend_by_rows", mutates_args=())
def attend_by_rows(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    first: int,
    reach: int,
    documents: Tensor | None,
    in_view: Tensor | None,
    stride: int,
    dropout: float,
    seed: Tensor | None,
) -> Tensor:
    """Attend over (B, H, S, D) under a `Visibility`, a few queries at a time. No mask or score is kept.

    It is an operator, so that a compiled block calls it and does not unroll it.
    """
    output = torch.empty_like(queries, memory_format=torch.contiguous_format)
    attend = attend_by_products if suits_products(queries, dropout) else partial(attend_densely, dropout=dropout)
    with _seeded(seed, queries.device):
        for rows, seen, mask in _strips(Visibility(first, reach, documents, in_view, stride), queries, keys):
            output[:, :, rows] = attend(queries[:, :, rows], keys[:, :, seen], values[:, :, seen], mask)
    return output


@torch.library.custom_op("megatrain::attend_by_rows_backward", mutates_args=())
def _gradients_by_rows(
    gradient: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    first: int,
    reach: int,
    documents: Tensor | None,
    in_view: Tensor | None,
    stride: int,
    dropout: float,
    seed: Tensor | None,
) -> list[Tensor]:
    sums = [each.new_zeros(each.shape, dtype=torch.float32) for each in (queries, keys, values)]
    with _seeded(seed, queries.device):
        for rows, seen, mask in _strips(Visibility(first, reach, documents, in_view, stride), queries, keys):
            parts = (queries[:, :, rows], keys[:, :, seen], values[:, :, seen])
            if suits_products(queries, dropout):
                gradients = gradients_by_products(gradient[:, :, rows], *parts, mask)
            else:
                _, pull_back, *_ = torch.func.vjp(partial(attend_densely, mask=mask, dropout=dropout), *parts)
                gradients = pull_back(gradient[:, :, rows])
            for total, span, part in zip(sums, (rows, seen, seen), gradients, strict=True):
                total[:, :, span] += part
    return [total.to(each.dtype) for total, each in zip(sums, (queries, keys, values), strict=True)]


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    queries, keys, values, ctx.first, ctx.reach, documents, in_view, ctx.stride, ctx.dropout, seed = inputs
    ctx.save_for_backward(queries, keys, values, documents, in_view, seed)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    queries, keys, values, documents, in_view, seed = ctx.saved_tensors
    rule = Visibility(ctx.first, ctx.reach, documents, in_view, ctx.stride)
    return *_gradients_by_rows(gradient, queries, keys, values, *rule, ctx.dropout, seed), *[None] * 7


attend_by_rows.register_fake(lambda queries, *rest: queries.new_empty(queries.shape))
attend_by_rows.register_autograd(_backward, setup_context=_keep_inputs)
_gradients_by_rows.register_fake(lambda gradient, *inputs: [each.new_empty(each.shape) for each in inputs[:3]])


def _strips(rule: Visibility, queries: Tensor, keys: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yield some queries, the keys that they may see, and their mask."""
    step = min(ROWS, _ROWS_ON_A_CPU) if queries.is_cpu else ROWS
    for start in range(0, queries.shape[2], step):
        rows = range(queries.shape[2])[start : start + step]
        first, last = rule.position_of(rows[0]), rule.position_of(rows[-1])
        seen = range(keys.shape[2])
        if rule.in_view is None:
            seen = range(max(0, first + 1 - rule.reach), last + 1)
        if queries.is_cpu and rule.documents is not None:  # on a GPU, finding where they start would wait for it
            own = rule.documents[:, first : last + 1].unique()
            unseen = int(torch.isin(rule.documents[:, seen.start : seen.stop], own).any(0).byte().argmax())
            seen = seen[unseen - unseen % _KEY_STEP :]
        mask = rule.dense(len(queries), rows, seen, queries.device)
        yield slice(rows.start, rows.stop), slice(seen.start, seen.stop), mask


@contextmanager
def _seeded(seed: Tensor | None, device: torch.device) -> Iterator[None]:
    """Draw the same dropout in the backward pass as in the forward pass."""
    with torch.random.fork_rng([device] if device.type == "cuda" else [], enabled=seed is not None):
        if seed is not None:
            torch.default_generator.manual_seed(int(seed))
        if seed is not None and device.type == "cuda":
            torch.cuda.manual_seed(int(seed))
        yield


def suit_chunks(queries: Tensor) -> bool:
    return queries.dtype == torch.bfloat16 and _SHORTEST <= queries.shape[2] <= _LONGEST


def attend_in_chunks(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Compute plain causal attention in a few strips, for a compiled block, which fuses each strip's softmax.

    The backward pass recomputes the scores, so none are kept.
    """
    length = queries.shape[2]
    rows = max(_LEAST_ROWS, math.ceil(length / _MOST_CHUNKS))
    causal = Visibility(0, length, None, None)
    chunks = []
    for start in range(0, length, rows):
        end = min(start + rows, length)
        mask = causal.dense(1, range(start, end), range(end), queries.device)
        parts = (queries[:, :, start:end], keys[:, :, :end], values[:, :, :end], mask)
        chunks.append(checkpoint(attend_by_products, *parts, use_reentrant=False))
    return torch.cat(chunks, dim=2)


def suits_products(queries: Tensor, dropout: float) -> bool:
    return queries.is_cpu and queries.dtype == torch.bfloat16 and not dropout and hardware.has_slow_bf16_attention()


def attend_by_products(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    if torch.compiler.is_compiling():  # where widening and scaling the scores costs no pass over them
        scores = (_grouped(queries, keys) @ keys.mT).float() / math.sqrt(keys.shape[-1])
    else:
        scores = _grouped(queries * _scale(keys), keys) @ keys.mT
    return (_weights(scores, mask).to(values.dtype) @ values).view(queries.shape)


def gradients_by_products(
    gradient: Tensor, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of the queries, keys and values, given that of the output."""
    scaled = _grouped(queries * _scale(keys), keys)
    gradient = _grouped(gradient, keys)
    weights = _weights(scaled @ keys.mT, mask)
    of_scores = torch_private.softmax_backward(gradient @ values.mT, weights, -1, weights.dtype)
    return (of_scores @ keys).view(queries.shape) * _scale(keys), of_scores.mT @ scaled, weights.mT @ gradient


def _scale(keys: Tensor) -> float:
    return keys.shape[-1] ** -0.5


def _grouped(x: Tensor, keys: Tensor) -> Tensor:
    """Turn (B, H, R, D) into (B, K, H / K x R, D), so that one product serves all the query heads of a key head."""
    return x.reshape(*keys.shape[:2], -1, x.shape[-1])


def _weights(scores: Tensor, mask: Tensor) -> Tensor:
    scores.view(len(scores), -1, *mask.shape[-2:]).add_(torch.where(mask, scores.new_zeros(()), -math.inf))
    return scores.softmax(-1)
