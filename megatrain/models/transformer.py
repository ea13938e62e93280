"""A decoder-only transformer. Its settings make it a GPT, a Llama, or anything between.

Shapes: B samples, S positions, W the hidden size, V the vocabulary.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatrain.config.settings import ModelSettings
from megatrain.models.attention import Attention, KeyValueCache, Rotation, rotation_at
from megatrain.models.layers import FeedForward, Table, make_norm
from megatrain.models.loss import chunked_cross_entropy, softmax_in_place


class Embedding(nn.Module):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        learned = not settings.use_rotary_position_embeddings
        self.tokens = Table(settings.vocab_size, settings.hidden_size)
        self.positions = Table(settings.max_position_embeddings, settings.hidden_size) if learned else None
        self.dropout = nn.Dropout(settings.hidden_dropout)

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        x = self.tokens(tokens)
        return self.dropout(x if self.positions is None else x + self.positions(positions))


class Block(nn.Module):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        self.attention_norm, self.attention = make_norm(settings), Attention(settings)
        self.feed_forward_norm, self.feed_forward = make_norm(settings), FeedForward(settings)
        self.dropout = nn.Dropout(settings.hidden_dropout)

    def forward(self, x: Tensor, rotation: Rotation | None, mask: Tensor | None, cache: KeyValueCache | None) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x), rotation, mask, cache))
        return x + self.dropout(self.feed_forward(self.feed_forward_norm(x)))


class Head(nn.Module):
    def __init__(self, settings: ModelSettings, tied_weight: Tensor | None) -> None:
        super().__init__()
        shape = (settings.vocab_size, settings.hidden_size)
        self.weight = nn.Parameter(torch.empty(shape)) if tied_weight is None else tied_weight
        self.kernel = softmax_in_place  # an attribute, so that it can be swapped for its compiled form

    def forward(self, x: Tensor, labels: Tensor | None) -> Tensor:
        if labels is None:
            return F.linear(x, self.weight)
        return chunked_cross_entropy(x.flatten(0, 1), self.weight, labels.flatten(), self.kernel)


class Backbone(nn.Module):
    """All but the output layer."""

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        self.settings = settings
        self.embedding = Embedding(settings)
        self.blocks = nn.ModuleList(Block(settings) for _ in range(settings.num_layers))
        self.norm = make_norm(settings)

    def hidden(
        self,
        tokens: Tensor,
        positions: Tensor | None,
        documents: Tensor | None,
        caches: list[KeyValueCache] | None = None,
    ) -> Tensor:
        """The last block's output (B, S, W), before the norm. Every tensor argument is (B, S).

        Tokens attend only to those with the same number in `documents`. `caches` holds the tokens before these.
        """
        settings, past = self.settings, caches[0].length if caches else 0
        steps = torch.arange(past + tokens.shape[1], device=tokens.device)
        if positions is None:
            positions = steps[None, past:]

        mask = _mask(steps, past, documents, settings.window_size)
        rotation = rotation_at(positions, settings) if settings.use_rotary_position_embeddings else None

        x = self.embedding(tokens, positions)  # (B, S, W)
        for layer, block in enumerate(self.blocks):
            x = block(x, rotation, mask, caches[layer] if caches else None)
        return x


def _mask(steps: Tensor, past: int, documents: Tensor | None, window: int | None) -> Tensor | None:
    """Which keys each query sees. None if that is plainly causal, which the fused kernels do fastest."""
    window = window or len(steps)
    if not past and documents is None and window >= len(steps):
        return None
    distance = steps[past:, None] - steps[None, :]
    mask = (distance >= 0) & (distance < window)
    return mask if documents is None else mask & (documents[:, None, :, None] == documents[:, None, None, :])


class Transformer(Backbone):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__(settings)
        tied = not settings.untie_embeddings_and_output_weights
        self.head = Head(settings, self.embedding.tokens.weight if tied else None)

    def forward(
        self,
        tokens: Tensor,
        labels: Tensor | None = None,
        positions: Tensor | None = None,
        documents: Tensor | None = None,
        caches: list[KeyValueCache] | None = None,
    ) -> Tensor:
        """The logits (B, S, V) or, given labels, their summed cross-entropy. With `caches`, only the last logits."""
        x = self.hidden(tokens, positions, documents, caches)
        return self.head(self.norm(x[:, -1:] if caches else x), labels)


def flops_per_token(settings: ModelSettings, seq_length: int) -> int:
    """Of the matrix products in a forward and a backward pass, counted as Megatron does. Recomputation adds none."""
    width, inner = settings.hidden_size, settings.ffn_hidden_size
    queries, keys = (
        heads * settings.head_size for heads in (settings.num_attention_heads, settings.num_key_value_heads)
    )
    block = 2 * width * (queries + keys) + (3 if settings.swiglu else 2) * width * inner + 2 * queries * seq_length
    return 6 * (settings.num_layers * block + settings.vocab_size * width)
