"""Self-attention with grouped queries, rotary positions, and a key-value cache or a memory.

Shapes: B samples, S positions, H heads, D features in a head.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from megatrain.config.model import ModelSettings
from megatrain.models.layers import Linear, make_norm
from megatrain.models.masks import Mask, Visibility, attend_densely, dense_mask
from megatrain.models.rotary import Rotation, rotate
from megatrain.models.strips import attend_by_rows


class KeyValueCache:
    """One layer's keys and values so far, in a buffer that doubles when it is full.

    A gated delta net keeps its `state` here instead, and the latest inputs of its convolution.
    """

    def __init__(self) -> None:
        self.length = 0
        self._buffer: Tensor | None = None  # (2, B, H, capacity, D)
        self.state: Tensor | None = None
        self._latest: Tensor | None = None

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

    def after_latest(self, inputs: Tensor, count: int) -> Tensor:
        """Return new inputs (B, S, H, D) after the `count` before them, which are zeros at first."""
        latest = inputs.new_zeros(len(inputs), count, *inputs.shape[2:]) if self._latest is None else self._latest
        joined = torch.cat([latest, inputs], dim=1)
        self._latest = joined[:, inputs.shape[1] :].clone()
        self.length += inputs.shape[1]
        return joined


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


@dataclass
class AttentionContext:
    """What an attention layer is given beside its input: where the tokens are, and which of them each one sees."""

    x: Tensor  # the block's input (B, S, W)
    core: nn.Module
    rotation: Rotation | None
    visible: Mask
    cache: Cache | None = None
    first_values: Tensor | None = None  # of a value residual, (B, S, H x D)
    values: Tensor | None = None  # this layer's own, which `attend` leaves here for a value residual

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Return softmax attention over (B, H, S, D), with the rotary positions, the mask and the cache applied.

        Keys and values may have fewer heads than the queries.
        """
        if self.first_values is not None:
            own = values.transpose(1, 2)
            self.values = own.flatten(2)
            values = ((own + self.first_values.view_as(own)) / 2).transpose(1, 2)
        return self.core(queries, keys, values, self.rotation, self.visible, self.cache)

    def rotate(self, heads: Tensor) -> Tensor:
        """Return queries or keys (B, H, S, D) with their rotary positions, if the model has those."""
        return heads if self.rotation is None else rotate(heads, self.rotation)

    @property
    def mask(self) -> Tensor:
        """Whether each query sees each key, as (B, 1, S, S) booleans. It has the documents and any window."""
        return dense_mask(self.visible, self.x.shape[0], self.x.shape[1], self.x.device)


class Attention(nn.Module):
    """The built-in attention layer: `qkv` projects to the heads, and `out` back.

    If it `is_gated`, each query head's rows are followed by as many for the gate on that head's output.
    """

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        width = settings.hidden_size
        bias = not settings.disable_bias_linear
        self.heads = [settings.num_attention_heads, settings.num_key_value_heads, settings.num_key_value_heads]
        self.head_size = settings.head_size
        self.is_gated = settings.attention_output_gate
        self.widths = [settings.query_rows, settings.key_size, settings.key_size]  # rows of queries, keys and values
        self._rotated_size = settings.rotated_size if settings.use_rotary_position_embeddings else self.head_size
        self.qkv = Linear(width, sum(self.widths), bias or settings.add_qkv_bias)
        self.out = Linear(settings.query_size, width, bias)
        self.norms_across_heads = settings.qk_norm_across_heads
        self._norms_each_head = settings.qk_layernorm and not self.norms_across_heads
        if self.norms_across_heads or self._norms_each_head:
            self.query_norm = make_norm(settings, self.head_size if self._norms_each_head else self.widths[0])
            self.key_norm = make_norm(settings, self.head_size if self._norms_each_head else self.widths[1])

    def forward(self, x: Tensor, context: AttentionContext) -> Tensor:
        heads = [self.heads[0] * (2 if self.is_gated else 1), *self.heads[1:]]
        queries, keys, values = self.project(x).unflatten(-1, (-1, self.head_size)).split(heads, dim=2)
        queries, gates = queries.unflatten(2, (-1, 2)).unbind(3) if self.is_gated else (queries, None)
        if self._norms_each_head:
            queries, keys = self.query_norm(queries), self.key_norm(keys)
        if (rotated := self._rotated_size) < self.head_size:  # the first features, and `rotate` turns the last
            queries, keys = (torch.cat([each[..., rotated:], each[..., :rotated]], dim=-1) for each in (queries, keys))
        attended = context.attend(*(part.transpose(1, 2) for part in (queries, keys, values))).transpose(1, 2)
        return self.out((attended if gates is None else attended * gates.sigmoid()).flatten(2))

    def project(self, x: Tensor) -> Tensor:
        """Return the queries, keys and values, side by side in the last dimension."""
        if not self.norms_across_heads:
            return self.qkv(x)
        queries, keys, values = self.qkv(x).split(self.widths, dim=-1)
        return torch.cat([self.query_norm(queries), self.key_norm(keys), values], dim=-1)


class CoreAttention(nn.Module):
    """Attention between the projections, which has no weights. Its inputs and output are (B, H, S, D)."""

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        self.dropout = settings.attention_dropout
        # The kernels divide the scores by the root of D, so the queries take the rest of the scale.
        factor = (settings.softmax_scale or settings.head_size**-0.5) * math.sqrt(settings.padded_head_size)
        self._factor = None if math.isclose(factor, 1) else factor

    def forward(
        self, queries: Tensor, keys: Tensor, values: Tensor, rotation: Rotation | None, mask: Mask, cache: Cache | None
    ) -> Tensor:
        if self._factor is not None:
            queries = queries * self._factor
        if rotation is not None:
            queries, keys = _rotated_in_order(queries, rotation), _rotated_in_order(keys, rotation)
        if cache is not None:
            keys, values = cache.extend(keys, values)
        if not queries.is_meta and torch.is_autocast_enabled(device := queries.device.type):  # which leaves them mixed
            queries, keys, values = (each.to(torch.get_autocast_dtype(device)) for each in (queries, keys, values))
        return self.attend(queries, keys, values, mask, self.dropout if self.training else 0.0)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Mask, dropout: float) -> Tensor:
        """Call the kernel that takes this kind of mask."""
        if isinstance(mask, BlockMask):
            return flex_attention(queries, keys, values, block_mask=mask, enable_gqa=queries.shape[1] > keys.shape[1])
        if isinstance(mask, Visibility):
            seed = torch.randint(2**62, ()) if dropout else None
            return attend_by_rows(queries, keys, values, *mask, dropout, seed)
        return attend_densely(queries, keys, values, mask, dropout)


def _rotated_in_order(heads: Tensor, rotation: Rotation) -> Tensor:
    """Rotate. On a GPU, leave each position's heads side by side in memory, as the projection has them.

    Attention's output lies as its queries do. So it then needs no copy for the next product, which would be kept too.
    """
    if not heads.is_cuda:
        return rotate(heads, rotation)
    cos, sin = rotation
    return rotate(heads.transpose(1, 2), (cos.transpose(1, 2), sin.transpose(1, 2))).transpose(1, 2)
