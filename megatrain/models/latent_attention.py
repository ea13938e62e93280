"""DeepSeek's multi-head latent attention: all heads' keys and values are made from one narrow vector for each token.

A key is a part from that vector, followed by a rotated part that the heads share. Shapes: B samples, S positions, H
heads.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatrain.config.model import ModelSettings
from megatrain.models.attention import AttentionContext
from megatrain.models.layers import Linear

_EPSILON = 1e-6  # of the latent vectors' norms, whatever the other norms have


class LatentAttention(nn.Module):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        width = settings.hidden_size
        heads = settings.num_attention_heads
        self.value_size = settings.v_head_dim
        self._key_parts = [settings.qk_head_dim, settings.qk_pos_emb_head_dim]
        self.query_head_size = sum(self._key_parts)
        self._latent_parts = [settings.kv_lora_rank, settings.qk_pos_emb_head_dim]
        self._is_interleaved = settings.rotary_interleaved
        self._padded_size = settings.padded_head_size
        rank = settings.q_lora_rank
        self.query_down = Linear(width, rank, bias=False) if rank else nn.Identity()
        self.query_norm = nn.RMSNorm(rank, _EPSILON) if rank else nn.Identity()
        self.query_up = Linear(rank or width, settings.query_size, bias=False)
        self.key_value_down = Linear(width, sum(self._latent_parts), bias=False)
        self.key_value_norm = nn.RMSNorm(settings.kv_lora_rank, _EPSILON)
        self.key_value_up = Linear(settings.kv_lora_rank, heads * (settings.qk_head_dim + self.value_size), bias=False)
        self.out = Linear(heads * self.value_size, width, bias=False)

    def forward(self, x: Tensor, context: AttentionContext) -> Tensor:
        queries = self.query_up(self.query_norm(self.query_down(x))).unflatten(-1, (-1, self.query_head_size))
        latent, shared = self.key_value_down(x).split(self._latent_parts, dim=-1)
        sizes = [self._key_parts[0], self.value_size]
        keys, values = self.key_value_up(self.key_value_norm(latent)).unflatten(-1, (-1, sum(sizes))).split(sizes, -1)
        queries = self._heads_of(*queries.split(self._key_parts, dim=-1))
        keys = self._heads_of(keys, shared[:, :, None].expand(-1, -1, keys.shape[2], -1))
        padded = (F.pad(each, (self._padded_size - each.shape[-1], 0)) for each in (queries, keys, values))
        attended = context.attend(*(each.transpose(1, 2) for each in padded))
        return self.out(attended[..., -self.value_size :].transpose(1, 2).flatten(2))

    def _heads_of(self, fixed: Tensor, rotated: Tensor) -> Tensor:
        """Return heads (B, S, H, features), whose last features are paired as `rotate` expects."""
        halves = (rotated[..., 0::2], rotated[..., 1::2]) if self._is_interleaved else (rotated,)
        return torch.cat([fixed, *halves], dim=-1)
