"""Which keys each query sees: as a rule, and as the mask that suits each kernel.

Shapes: B samples, S queries, L keys, H heads, D features in a head.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, create_mask

LONGEST_DENSE = 2048  # up to this many keys, the whole mask is made once and all layers share it
ROWS = 512  # beyond that, it is made for this many queries at a time
_ENDLESS = 2**30


class Share(NamedTuple):
    """A rank's share of each sample, under context parallelism. By default it is all of it.

    The rank holds one of some equal `parts` of the positions. It attends for one of some `stripes` of the queries:
    with two, for the even positions or the odd.
    """

    part: int = 0
    parts: int = 1
    stripe: int = 0
    stripes: int = 1

    def of(self, values: Tensor) -> Tensor:
        """Return the part of (B, S) that the rank holds."""
        return values.chunk(self.parts, dim=1)[self.part]


WHOLE = Share()


class Visibility(NamedTuple):
    """Causal attention, within a window and within documents. Query i is at position `first` + i x `stride`."""

    first: int
    reach: int
    documents: Tensor | None  # (B, L)
    in_view: Tensor | None  # (B, L): the keys that earlier queries see too, as in a GLM's text
    stride: int = 1

    def position_of(self, query: Any) -> Any:
        return query * self.stride + self.first

    def sees(self, sample: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        position = self.position_of(query)
        seen = (key <= position) & (key > position - self.reach)
        if self.in_view is not None:
            seen = seen | self.in_view[sample, key]
        if self.documents is not None:
            seen = seen & (self.documents[sample, position] == self.documents[sample, key])
        return seen

    def dense(self, samples: int, queries: range, keys: range, device: torch.device) -> Tensor:
        """Return the mask for these queries and keys, as booleans."""
        spans = (range(samples), queries, keys)
        sample, query, key = (torch.arange(span.start, span.stop, device=device) for span in spans)
        return self.sees(sample[:, None, None, None], sample[:1], query[:, None], key)


Mask = Tensor | BlockMask | Visibility | None  # None is the plain causal mask
MaskMaker = Callable[[Visibility, int, int, int, torch.device], Mask]


def mask_for(
    tokens: Tensor,
    past: int,
    documents: Tensor | None,
    spans: Tensor | None,
    window: int | None,
    make: MaskMaker,
    share: Share = WHOLE,
) -> Mask:
    """Return the attention mask for `tokens` (B, S), which follow `past` cached ones.

    `documents` numbers both the cached and the new tokens, and `spans` only the new.
    """
    length = past + tokens.shape[1]
    reach = window or _ENDLESS  # and not the length, for each of which compiled code would be made again
    if not past and documents is None and spans is None and reach >= length and share.stripes == 1:
        return None
    in_view = None if spans is None else F.pad(spans == 0, (past, 0))
    rule = Visibility(past + share.stripe, reach, documents, in_view, share.stripes)
    return make(rule, len(tokens), tokens.shape[1] // share.stripes, length, tokens.device)


def plain(rule: Visibility, samples: int, queries: int, keys: int, device: torch.device) -> Mask:
    """Return a small mask as a tensor, and a large one as its rule."""
    if keys > LONGEST_DENSE and queries > ROWS:
        return rule
    return rule.dense(samples, range(queries), range(keys), device)


def as_rule(rule: Visibility, samples: int, queries: int, keys: int, device: torch.device) -> Mask:
    """Return the rule itself, for a layer that needs only its documents."""
    return rule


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


def dense_mask(mask: Mask, samples: int, length: int, device: torch.device) -> Tensor:
    """Return any mask of a call with no cache as (B, 1, S, S) booleans."""
    if isinstance(mask, BlockMask):
        mask = create_mask(mask.mask_mod, samples, 1, length, length, device)
    if not isinstance(mask, Tensor):
        mask = (mask or Visibility(0, _ENDLESS, None, None)).dense(samples, range(length), range(length), device)
    return mask.expand(samples, 1, length, length)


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
