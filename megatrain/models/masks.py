"""Which keys each query sees, and attention under such a rule in memory that is linear in the length.

Shapes: B samples, S queries, L keys, H heads, D features in a head.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

from megatrain.models.strips import attend_by_products, gradients_by_products, suits_products

LONGEST_DENSE = 2048  # up to this many keys, the whole mask is made once and all layers share it
ROWS = 512  # beyond that, it is made for this many queries at a time
_ROWS_ON_A_CPU = 128  # few enough for their scores to stay in the cache
_KEY_STEP = 32  # a kernel is built for each number of keys, so there should be few
_ENDLESS = 2**30


class Visibility(NamedTuple):
    """Causal attention, within a window and within documents. The queries follow `past` cached tokens."""

    past: int
    reach: int
    documents: Tensor | None  # (B, L)
    in_view: Tensor | None  # (B, L): the keys that earlier queries see too, as in a GLM's text

    def sees(self, sample: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        seen = (key <= query + self.past) & (key > query + (self.past - self.reach))
        if self.in_view is not None:
            seen = seen | self.in_view[sample, key]
        if self.documents is not None:
            seen = seen & (self.documents[sample, query + self.past] == self.documents[sample, key])
        return seen

    def dense(self, samples: int, queries: range, keys: range, device: torch.device) -> Tensor:
        """Return the mask for these queries and keys, as booleans."""
        spans = (range(samples), queries, keys)
        sample, query, key = (torch.arange(span.start, span.stop, device=device) for span in spans)
        return self.sees(sample[:, None, None, None], sample[:1], query[:, None], key)


Mask = Tensor | BlockMask | Visibility | None  # None is the plain causal mask
MaskMaker = Callable[[Visibility, int, int, int, torch.device], Mask]


def mask_for(
    tokens: Tensor, past: int, documents: Tensor | None, spans: Tensor | None, window: int | None, make: MaskMaker
) -> Mask:
    """Return the attention mask for `tokens` (B, S), which follow `past` cached ones.

    `documents` numbers both the cached and the new tokens, and `spans` only the new.
    """
    length = past + tokens.shape[1]
    reach = window or _ENDLESS  # and not the length, for each of which compiled code would be made again
    if not past and documents is None and spans is None and reach >= length:
        return None
    in_view = None if spans is None else F.pad(spans == 0, (past, 0))
    return make(Visibility(past, reach, documents, in_view), len(tokens), tokens.shape[1], length, tokens.device)


def plain(rule: Visibility, samples: int, queries: int, keys: int, device: torch.device) -> Mask:
    """Return a small mask as a tensor, and a large one as its rule."""
    if keys > LONGEST_DENSE and queries > ROWS:
        return rule
    return rule.dense(samples, range(queries), range(keys), device)


def by_rows_on_a_cpu(rule: Visibility, samples: int, queries: int, keys: int, device: torch.device) -> Mask:
    """Return the rule for documents on a CPU, whose attention then skips the keys of other documents."""
    return rule if device.type == "cpu" and rule.documents is not None else plain(rule, samples, queries, keys, device)


def by_blocks(rule: Visibility, samples: int, queries: int, keys: int, device: torch.device) -> Mask:
    """Return the mask for FlexAttention, which skips the blocks that no query sees, such as other documents'."""

    def sees(sample: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return rule.sees(sample, head, query, key)

    create = _compiled_block_mask() if keys > LONGEST_DENSE else create_block_mask
    return create(sees, samples, None, queries, keys, device)


@cache
def _compiled_block_mask() -> Callable[..., BlockMask]:
    """Compile the making of a block mask, which would otherwise start from the dense one."""
    return torch.compile(create_block_mask, dynamic=False)


def attend_densely(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, dropout: float) -> Tensor:
    groups = queries.shape[1] // keys.shape[1]
    if groups > 1 and queries.is_cuda and (mask is not None or queries.dtype == torch.float32):
        # The fused kernel for these cases takes no groups, and torch would fall back to storing every score.
        keys = keys.repeat_interleave(groups, 1)
        values = values.repeat_interleave(groups, 1)
        groups = 1
    return F.scaled_dot_product_attention(
        queries, keys, values, attn_mask=mask, dropout_p=dropout, is_causal=mask is None, enable_gqa=groups > 1
    )


@torch.library.custom_op("megatrain::attend_by_rows", mutates_args=())
def attend_by_rows(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    past: int,
    reach: int,
    documents: Tensor | None,
    in_view: Tensor | None,
    dropout: float,
    seed: Tensor | None,
) -> Tensor:
    """Attend over (B, H, S, D) under a `Visibility`, a few queries at a time. No mask or score is kept.

    It is an operator, so that a compiled block calls it and does not unroll it.
    """
    output = torch.empty_like(queries, memory_format=torch.contiguous_format)
    attend = attend_by_products if suits_products(queries, dropout) else partial(attend_densely, dropout=dropout)
    with _seeded(seed, queries.device):
        for rows, seen, mask in _strips(Visibility(past, reach, documents, in_view), queries, keys):
            output[:, :, rows] = attend(queries[:, :, rows], keys[:, :, seen], values[:, :, seen], mask)
    return output


@torch.library.custom_op("megatrain::attend_by_rows_backward", mutates_args=())
def _gradients_by_rows(
    gradient: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    past: int,
    reach: int,
    documents: Tensor | None,
    in_view: Tensor | None,
    dropout: float,
    seed: Tensor | None,
) -> list[Tensor]:
    sums = [each.new_zeros(each.shape, dtype=torch.float32) for each in (queries, keys, values)]
    with _seeded(seed, queries.device):
        for rows, seen, mask in _strips(Visibility(past, reach, documents, in_view), queries, keys):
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
    queries, keys, values, ctx.past, ctx.reach, documents, in_view, ctx.dropout, seed = inputs
    ctx.save_for_backward(queries, keys, values, documents, in_view, seed)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    queries, keys, values, documents, in_view, seed = ctx.saved_tensors
    rule = Visibility(ctx.past, ctx.reach, documents, in_view)
    return *_gradients_by_rows(gradient, queries, keys, values, *rule, ctx.dropout, seed), *[None] * 6


attend_by_rows.register_fake(lambda queries, *rest: queries.new_empty(queries.shape))
attend_by_rows.register_autograd(_backward, setup_context=_keep_inputs)
_gradients_by_rows.register_fake(lambda gradient, *inputs: [each.new_empty(each.shape) for each in inputs[:3]])


def _strips(rule: Visibility, queries: Tensor, keys: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yield some queries, the keys that they may see, and their mask."""
    step = min(ROWS, _ROWS_ON_A_CPU) if queries.is_cpu else ROWS
    for first in range(0, queries.shape[2], step):
        rows = range(queries.shape[2])[first : first + step]
        seen = range(keys.shape[2])
        if rule.in_view is None:
            seen = range(max(0, rule.past + first + 1 - rule.reach), rule.past + rows.stop)
        if queries.is_cpu and rule.documents is not None:  # on a GPU, finding where they start would wait for it
            own = rule.documents[:, rule.past + rows.start : rule.past + rows.stop].unique()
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
