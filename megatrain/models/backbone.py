"""A decoder-only transformer up to its output layer. Its settings make it a GPT, a Llama, a GLM, or anything between.

An export with no published family carries this file and what it imports, so those need only torch. Shapes: B samples, S
positions, W the hidden size.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatrain.config.glm_markers import embedding_rows
from megatrain.config.model import ModelSettings
from megatrain.models.attention import Attention, AttentionContext, Cache, CoreAttention
from megatrain.models.experts.mixture import Mixture, Routing
from megatrain.models.latent_attention import LatentAttention
from megatrain.models.layers import EmbeddingTable, FeedForward, make_norm
from megatrain.models.masks import Mask, MaskMaker, by_rows_on_a_cpu, mask_for, plain
from megatrain.models.rotary import Rotation, rotation_at

Scope = tuple[Rotation | None, Mask]  # what one block's attention knows of the positions


class Embedding(nn.Module):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        learned = not settings.use_rotary_position_embeddings
        self.tokens = EmbeddingTable(embedding_rows(settings), settings.hidden_size)
        self.positions = EmbeddingTable(settings.max_position_embeddings, settings.hidden_size) if learned else None
        # GLM's second position: 0 in the text, and from 1 at the start of a piece.
        self.spans = (
            EmbeddingTable(settings.max_position_embeddings + 2, settings.hidden_size) if settings.block_lm else None
        )
        self.dropout = nn.Dropout(settings.hidden_dropout)
        self._scale = settings.hidden_size**0.5 if settings.scale_embeddings else None

    def forward(self, tokens: Tensor, positions: Tensor, spans: Tensor | None) -> Tensor:
        x = self.tokens(tokens)
        if self._scale is not None:
            x = x * x.new_full((), self._scale)  # rounded to the weights' type, as it was in Gemma's training
        if self.positions is not None:
            x = x + self.positions(positions)
        if self.spans is not None:
            x = x + self.spans(spans)
        return self.dropout(x)


class Block(nn.Module):
    """With a value residual (Zhou and others, 2024), blocks hand on the first one's values beside the residual stream.

    They share one tensor, so that a pipeline sends them as it does the stream alone.
    """

    def __init__(self, settings: ModelSettings, layer: int) -> None:
        super().__init__()

        def norm(unless: str) -> nn.Module:
            return nn.Identity() if settings.norm_position == unless else make_norm(settings)

        self.attention_norm = norm(unless="after")
        self.attention = LatentAttention(settings) if settings.multi_latent_attention else Attention(settings)
        self.core: nn.Module = CoreAttention(settings)
        self.attention_output_norm = norm(unless="before")
        self.feed_forward_norm = norm(unless="after")
        has_experts = layer in settings.expert_layers
        self.feed_forward = Mixture(settings) if has_experts else FeedForward(settings, settings.ffn_hidden_size)
        self.feed_forward_output_norm = norm(unless="before")
        self.dropout = nn.Dropout(settings.hidden_dropout)
        self.routings: list[Routing] | None = None  # the engine sets a list here to record a mixture's calls
        self.carried_width = settings.key_size if settings.value_residual else 0  # beside the residual stream
        self._is_first = layer == 0
        self._is_last = layer == settings.num_layers - 1

    def forward(self, x: Tensor, rotation: Rotation | None, mask: Mask, cache: Cache | None) -> Tensor:
        first_values = None
        if carried := self.carried_width:
            x = F.pad(x, (0, carried)) if self._is_first else x  # zeros, so that all blocks share their compiled code
            x, first_values = x.split([x.shape[-1] - carried, carried], dim=-1)
        x, values, *routing = self.compute(x, rotation, mask, cache, first_values)
        if routing and self.routings is not None:
            self.routings.append(Routing(*routing))
        if first_values is None or self._is_last:
            return x
        return torch.cat([x, values if self._is_first else first_values], dim=-1)

    def compute(
        self, x: Tensor, rotation: Rotation | None, mask: Mask, cache: Cache | None, first_values: Tensor | None
    ) -> tuple[Any, ...]:
        """Return the output, the values if they are wanted, and then the fields of any `Routing`.

        It has no side effect, so it can be recomputed.
        """
        context = AttentionContext(x, self.core, rotation, mask, cache, first_values)
        update = self.attention(self.attention_norm(x), context)
        x = x + self.dropout(self.attention_output_norm(update))
        update = self.feed_forward(self.feed_forward_norm(x))
        update, routing = update if isinstance(self.feed_forward, Mixture) else (update, ())
        x = x + self.dropout(self.feed_forward_output_norm(update))
        return x, context.values, *routing


class Backbone(nn.Module):
    """The embedding, the blocks and the final norm: everything but the output layer."""

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        self.settings = settings
        self.embedding = Embedding(settings)
        self.blocks = nn.ModuleList(Block(settings, layer) for layer in range(settings.num_layers))
        self.norm = make_norm(settings)
        self._usual_mask: MaskMaker = plain if settings.attention_dropout or settings.block_lm else by_rows_on_a_cpu
        self.training_mask = self._usual_mask  # an attribute, so that a GPU's compiled blocks can be given another

    def hidden(
        self,
        tokens: Tensor,
        positions: Tensor | None,
        documents: Tensor | None,
        caches: Sequence[Cache] | None = None,
        spans: Tensor | None = None,
    ) -> Tensor:
        """Return the last block's output (B, S, W), before the norm. Every tensor argument is (B, S).

        Tokens attend only to those with the same number in `documents`. `caches` holds the tokens before these, and
        `documents` then numbers those too. In a GLM, all tokens see those whose number in `spans` is 0.
        """
        settings = self.settings
        past = caches[0].length if caches else 0
        if positions is None:
            positions = torch.arange(past, past + tokens.shape[1], device=tokens.device)[None]
        if spans is None and settings.block_lm:
            spans = torch.zeros_like(tokens)

        make = plain if caches else self.training_mask if self.training else self._usual_mask

        @cache
        def scope(has_window: bool) -> Scope:
            mask = mask_for(tokens, past, documents, spans, settings.window_size if has_window else None, make)
            is_rotary = settings.use_rotary_position_embeddings
            return rotation_at(positions, settings, has_window) if is_rotary else None, mask

        scopes = [scope(settings.has_window(layer)) for layer in range(settings.num_layers)]
        x = self.embed(tokens, positions, spans, is_cached=bool(caches))  # (B, S, W)
        return self.run_blocks(x, scopes, caches)

    def run_blocks(self, x: Tensor, scopes: Sequence[Scope], caches: Sequence[Cache] | None) -> Tensor:
        """Apply the blocks. A split model overrides this."""
        for layer, block in enumerate(self.blocks):
            x = block(x, *scopes[layer], caches[layer] if caches else None)
        return x

    def embed(self, tokens: Tensor, positions: Tensor, spans: Tensor | None, is_cached: bool) -> Tensor:
        """Return the first block's input. A split model overrides this."""
        return self.embedding(tokens, positions, spans)
