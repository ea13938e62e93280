"""Self-attention with grouped queries, rotary positions, and a key-value cache or a memory.

Shapes: B samples, S positions, H heads, D features in a head.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.utils.checkpoint import checkpoint

from megatrain.config.model import ModelSettings
from megatrain.models.layers import Linear, make_norm
from megatrain.models.masks import Mask, Visibility, attend_by_rows, attend_densely
from megatrain.models.rotary import Rotation, rotate

# Limits of chunked attention. A shorter sequence gains nothing, and a longer one's scores take too much memory.
_SHORTEST, _LONGEST = 256, 2048
_LEAST_ROWS, _MOST_CHUNKS = 128, 4  # each chunk is compiled separately


class KeyValueCache:
    """One layer's keys and values so far, in a buffer that doubles when it is full."""

    def __init__(self) -> None:
        self.length = 0
        self._buffer: Tensor | None = None  # (2, B, H, capacity, D)

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        new = torch.stack([keys, values])
        start = self.length
        self.length = self.length + new.shape[-2]
        if self._buffer is None:
            self._buffer = new
        elif self.length > self._buffer.shape[-2]:
            self._buffer = F.pad(self._buffer, (0, 0, 0, self.length))
        self._buffer[..., start : self.length, :] = new
        return self._buffer[0, ..., : self.length, :], self._buffer[1, ..., : self.length, :]


class Memory:
    """One layer's keys and values from earlier segments of a text. No gradient flows into them.

    `extend` leaves them as they are, so that activation checkpointing can repeat it.
    """

    def __init__(self, past: Tensor | None = None) -> None:
        self._past = self._seen = past  # (2, B, H, length, D)
        self.length = 0 if past is None else past.shape[-2]

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        new = torch.stack([keys, values])
        both = new if self._past is None else torch.cat([self._past, new], dim=-2)
        self._seen = both.detach()
        return both[0], both[1]

    def keeping(self, places: Tensor) -> "Memory":
        """Return the next segment's memory: the positions `places` (B, length) of all that this segment saw."""
        assert self._seen is not None
        return Memory(self._seen.take_along_dim(places[None, :, None, :, None], dim=-2))


Cache = KeyValueCache | Memory


class Attention(nn.Module):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        width = settings.hidden_size
        bias = not settings.disable_bias_linear
        self.heads = [settings.num_attention_heads, settings.num_key_value_heads, settings.num_key_value_heads]
        self.head_size = settings.head_size
        self.widths = [heads * self.head_size for heads in self.heads]  # of the rows of queries, keys and values
        self.qkv = Linear(width, sum(self.widths), bias or settings.add_qkv_bias)
        self.out = Linear(self.widths[0], width, bias)
        self.norms_across_heads = settings.qk_norm_across_heads
        self._norms_each_head = settings.qk_layernorm and not self.norms_across_heads
        if self.norms_across_heads or self._norms_each_head:
            self.query_norm = make_norm(settings, self.head_size if self._norms_each_head else self.widths[0])
            self.key_norm = make_norm(settings, self.head_size if self._norms_each_head else self.widths[1])
        self.core: nn.Module = CoreAttention(settings, self.head_size)

    def forward(
        self, x: Tensor, rotation: Rotation | None, mask: Mask, cache: Cache | None, first_values: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the output, and this layer's own values (B, S, H x D). It uses their mean with any `first_values`."""
        queries, keys, values = self.project(x).unflatten(-1, (-1, self.head_size)).split(self.heads, dim=2)
        own_values = values.flatten(2)
        if first_values is not None:
            values = (values + first_values.view_as(values)) / 2
        if self._norms_each_head:
            queries, keys = self.query_norm(queries), self.key_norm(keys)
        queries, keys, values = (part.transpose(1, 2) for part in (queries, keys, values))
        return self.out(self.core(queries, keys, values, rotation, mask, cache).transpose(1, 2).flatten(2)), own_values

    def project(self, x: Tensor) -> Tensor:
        """Return the queries, keys and values, side by side in the last dimension."""
        if not self.norms_across_heads:
            return self.qkv(x)
        queries, keys, values = self.qkv(x).split(self.widths, dim=-1)
        return torch.cat([self.query_norm(queries), self.key_norm(keys), values], dim=-1)


class CoreAttention(nn.Module):
    """Attention between the projections, which has no weights. Its inputs and output are (B, H, S, D)."""

    def __init__(self, settings: ModelSettings, head_size: int) -> None:
        """`head_size` is D, which latent attention may have padded."""
        super().__init__()
        self.dropout = settings.attention_dropout
        # The kernels divide the scores by the root of D, so the queries take the rest of the scale.
        factor = (settings.softmax_scale or settings.head_size**-0.5) * math.sqrt(head_size)
        self._factor = None if math.isclose(factor, 1) else factor
        self.prefers_chunks = False  # set for compiled blocks on some processors

    def forward(
        self, queries: Tensor, keys: Tensor, values: Tensor, rotation: Rotation | None, mask: Mask, cache: Cache | None
    ) -> Tensor:
        if self._factor is not None:
            queries = queries * self._factor
        if rotation is not None:
            queries, keys = rotate(queries, rotation), rotate(keys, rotation)
        if cache is not None:
            keys, values = cache.extend(keys, values)
        if self.prefers_chunks and self.training and mask is None and not self.dropout and _suit_chunks(queries):
            return attend_in_chunks(queries, keys, values)
        return _attend(queries, keys, values, mask, self.dropout if self.training else 0.0)


def _suit_chunks(queries: Tensor) -> bool:
    return queries.dtype == torch.bfloat16 and _SHORTEST <= queries.shape[2] <= _LONGEST


def _attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Mask, dropout: float) -> Tensor:
    if isinstance(mask, BlockMask):
        return flex_attention(queries, keys, values, block_mask=mask, enable_gqa=queries.shape[1] > keys.shape[1])
    if isinstance(mask, Visibility):
        seed = torch.randint(2**62, ()) if dropout else None
        return attend_by_rows(queries, keys, values, *mask, dropout, seed)
    return attend_densely(queries, keys, values, mask, dropout)


def attend_in_chunks(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Compute causal attention over (B, H, S, D) as plain matrix products, a few chunks of queries at a time.

    It is for processors on which torch's flash kernel uses bf16 instructions badly, and pays only when compiled. Each
    chunk skips the keys that lie after it. The backward pass recomputes the scores, so none are kept.
    """
    length = queries.shape[2]
    rows = max(_LEAST_ROWS, math.ceil(length / _MOST_CHUNKS))
    queries = queries.unflatten(1, (keys.shape[1], -1))  # (B, key heads, query heads of each, S, D)
    chunks = []
    for start in range(0, length, rows):
        end = start + rows
        parts = (queries[..., start:end, :], keys[..., :end, :], values[..., :end, :])
        chunks.append(checkpoint(_attend_last, *parts, use_reentrant=False))
    return torch.cat(chunks, dim=3).flatten(1, 2)


def _attend_last(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Attend with the `queries` of the last R positions: (B, K, G, R, D) for K key heads of G query heads each."""
    *_, groups, rows, size = queries.shape
    scores = (queries.flatten(2, 3) @ keys.mT).unflatten(2, (groups, rows)).float() / math.sqrt(size)
    places = torch.arange(keys.shape[2], device=keys.device)
    weights = scores.masked_fill(places > places[-rows:, None], -math.inf).softmax(-1).to(values.dtype)
    return (weights.flatten(2, 3) @ values).unflatten(2, (groups, rows))
