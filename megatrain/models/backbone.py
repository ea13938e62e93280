"""A decoder-only transformer up to its output layer. Its settings make it a GPT, a Llama, a GLM, or anything between.

An export with no published family carries this file and what it imports, so those need only torch. Shapes: B samples, S
positions, W the hidden size.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatrain.config.glm_markers import embedding_rows
from megatrain.config.model import ModelSettings
from megatrain.errors import InputError
from megatrain.models.attention import Attention, AttentionContext, Cache, CoreAttention
from megatrain.models.delta.layer import GatedDeltaNet
from megatrain.models.experts.mixture import Mixture, Routing
from megatrain.models.latent_attention import LatentAttention
from megatrain.models.layers import (
    EmbeddingTable,
    FeedForward,
    LayerBuilder,
    build_own_layer,
    initialising_by,
    make_norm,
)
from megatrain.models.masks import WHOLE, Mask, MaskMaker, as_rule, by_rows_on_a_cpu, mask_for, plain
from megatrain.models.rotary import Rotation, rotation_at


class Scope(NamedTuple):
    """What a block knows of the positions."""

    rotation: Rotation | None
    mask: Mask
    shape: tuple[int, int]  # (B, S), which a block's input does not show if tensor ranks divide it


def call_whole(sublayer: nn.Module, x: Tensor, scope: Scope, *context: AttentionContext) -> Any:
    return sublayer(x, *context)


class Substitutes(NamedTuple):
    """The layers of the user's that each block has in place of the built-in ones, and what follows from them."""

    attention: LayerBuilder | None = None
    feed_forward: LayerBuilder | None = None
    is_cacheable: bool = True  # if not, generation reads the whole context for each token
    is_random: bool = False
    crosses_documents: str | None = None  # the name of one that mixes positions whatever the mask says


NO_SUBSTITUTES = Substitutes()


class Embedding(nn.Module):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        learned = not settings.use_rotary_position_embeddings
        self.tokens = EmbeddingTable(embedding_rows(settings), settings.hidden_size)
        self.positions = EmbeddingTable(settings.max_position_embeddings, settings.hidden_size) if learned else None
        # GLM's second position: 0 in the text, and from 1 at the start of a piece.
        span_positions = settings.max_position_embeddings + 2
        self.spans = EmbeddingTable(span_positions, settings.hidden_size) if settings.block_lm else None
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
    """Attention or a gated delta net, and a feed-forward layer, each with its norms and its residual connection.

    With a value residual (Zhou and others, 2024), blocks hand on the first one's values beside the residual stream.
    They share one tensor, so that a pipeline sends them as it does the stream alone.
    """

    def __init__(self, settings: ModelSettings, layer: int, substitutes: Substitutes = NO_SUBSTITUTES) -> None:
        super().__init__()

        def norm(unless: str) -> nn.Module:
            return nn.Identity() if settings.norm_position == unless else make_norm(settings)

        attention = LatentAttention if settings.multi_latent_attention else Attention
        feed_forward = Mixture if layer in settings.expert_layers else FeedForward

        def sublayer(own: LayerBuilder | None, built_in: LayerBuilder) -> Any:
            return build_own_layer(own, settings) if own else built_in(settings)

        self.attention_norm = norm(unless="after")
        self.attention = sublayer(substitutes.attention, GatedDeltaNet if settings.is_delta(layer) else attention)
        self.core: nn.Module = CoreAttention(settings)
        self.attention_output_norm = norm(unless="before")
        self.feed_forward_norm = norm(unless="after")
        self.feed_forward = sublayer(substitutes.feed_forward, feed_forward)
        self.feed_forward_output_norm = norm(unless="before")
        self.dropout = nn.Dropout(settings.hidden_dropout)
        # Tensor parallelism puts its exchanges around the sublayers here.
        self.call_attention: Callable[..., Any] = call_whole
        self.call_feed_forward: Callable[..., Any] = call_whole
        self.routings: list[Routing] | None = None  # the engine sets a list here to record a mixture's calls
        self.carried_width = settings.key_size if settings.value_residual else 0  # beside the residual stream
        self._is_first = layer == 0
        self._is_last = layer == settings.num_layers - 1

    def forward(self, x: Tensor, scope: Scope, cache: Cache | None) -> Tensor:
        first_values = None
        if carried := self.carried_width:
            x = F.pad(x, (0, carried)) if self._is_first else x  # zeros, so that all blocks share their compiled code
            x, first_values = x.split([x.shape[-1] - carried, carried], dim=-1)
        x, values, *routing = self.compute(x, scope, cache, first_values)
        if routing and self.routings is not None:
            self.routings.append(Routing(*routing))
        if first_values is None or self._is_last:
            return x
        return torch.cat([x, values if self._is_first else first_values], dim=-1)

    def compute(self, x: Tensor, scope: Scope, cache: Cache | None, first_values: Tensor | None) -> tuple[Any, ...]:
        """Return the output, the values if they are wanted, and then the fields of any `Routing`.

        It has no side effect, so it can be recomputed.
        """
        context = AttentionContext(x, self.core, scope.rotation, scope.mask, cache, first_values)
        update = self.call_attention(self.attention, self.attention_norm(x), scope, context)
        x = x + self.dropout(self.attention_output_norm(update))
        update = self.call_feed_forward(self.feed_forward, self.feed_forward_norm(x), scope)
        update, routing = update if isinstance(self.feed_forward, Mixture) else (update, ())
        x = x + self.dropout(self.feed_forward_output_norm(update))
        return x, context.values, *routing


class Backbone(nn.Module):
    """The embedding, the blocks and the final norm: everything but the output layer."""

    output_layer = ""  # the name under which a subclass has it
    is_tied = False  # whether that shares its weight with the embedding
    share = WHOLE  # of each sample, in a call with no cache

    def __init__(self, settings: ModelSettings, substitutes: Substitutes = NO_SUBSTITUTES) -> None:
        super().__init__()
        self.settings = settings
        self.substitutes = substitutes
        self.embedding = Embedding(settings)
        with initialising_by(lambda linear: None):
            self.blocks = nn.ModuleList(Block(settings, layer, substitutes) for layer in range(settings.num_layers))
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
        if positions is None:
            past = caches[0].length if caches else 0
            positions = torch.arange(past, past + tokens.shape[1], device=tokens.device)[None]
        if spans is None and self.settings.block_lm:
            spans = torch.zeros_like(tokens)
        if caches and not self.substitutes.is_cacheable:
            return self._read_again(tokens, positions, documents, caches[0], spans)
        if documents is not None and (layer := self.substitutes.crosses_documents):
            raise InputError(
                f"{layer} mixes the positions of different documents, which this run keeps apart; mix them under the "
                "context.mask of an attention layer, or leave out --reset-attention-mask"
            )
        return self._read(tokens, positions, documents, caches, spans)

    def _read(
        self, tokens: Tensor, positions: Tensor, documents: Tensor | None, caches: Sequence[Cache] | None, spans: Any
    ) -> Tensor:
        settings = self.settings
        past = caches[0].length if caches else 0
        make = plain if caches else self.training_mask if self.training else self._usual_mask
        share = WHOLE if caches else self.share
        own_tokens, own_positions = share.of(tokens), share.of(positions)
        shape = len(tokens), own_tokens.shape[1]

        @cache
        def scope(has_window: bool) -> Scope:
            mask = mask_for(tokens, past, documents, spans, settings.window_size if has_window else None, make, share)
            is_rotary = settings.use_rotary_position_embeddings
            rotation = rotation_at(own_positions, settings, has_window) if is_rotary else None
            return Scope(rotation, mask, shape)

        of_delta = Scope(None, mask_for(tokens, past, documents, None, None, as_rule), shape)
        layers = range(settings.num_layers)
        scopes = [of_delta if settings.is_delta(layer) else scope(settings.has_window(layer)) for layer in layers]
        x = self.embed(own_tokens, own_positions, None if spans is None else share.of(spans))  # (B, S, W)
        return self.run_blocks(x, scopes, caches)

    def _read_again(
        self, tokens: Tensor, positions: Tensor, documents: Tensor | None, cache: Cache, spans: Tensor | None
    ) -> Tensor:
        """Read the cached tokens again before the new ones, for layers that can't use cached keys and values.

        The cache holds the inputs instead. Padding, which is document 0, is moved to the end, where no layer sees it.
        """
        new = torch.stack([tokens, positions.expand_as(tokens), tokens if spans is None else spans], dim=-1)[:, None]
        inputs = cache.extend(new, new)[0][:, 0]  # (B, all positions, 3)
        is_padding = torch.zeros_like(inputs[..., 0]) if documents is None else (documents == 0).long()
        order = is_padding.argsort(dim=1, stable=True)
        all_tokens, all_positions, all_spans = inputs.take_along_dim(order[..., None], dim=1).unbind(-1)
        documents = None if documents is None else documents.gather(1, order)
        x = self._read(all_tokens, all_positions, documents, None, None if spans is None else all_spans)
        return x.take_along_dim(order.argsort(dim=1)[:, -tokens.shape[1] :, None], dim=1)

    def run_blocks(self, x: Tensor, scopes: Sequence[Scope], caches: Sequence[Cache] | None) -> Tensor:
        """Apply the blocks. A split model overrides this."""
        for layer, block in enumerate(self.blocks):
            x = block(x, scopes[layer], caches[layer] if caches else None)
        return x

    def embed(self, tokens: Tensor, positions: Tensor, spans: Tensor | None) -> Tensor:
        """Return the first block's input. A split model overrides this."""
        return self.embedding(tokens, positions, spans)
