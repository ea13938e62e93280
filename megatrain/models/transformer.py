"""A decoder-only transformer, as a language model or a classifier. Its settings make it a GPT, a Llama, a GLM, or
anything between.

Shapes: B samples, S positions, W the hidden size, V the vocabulary.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatrain.config.glm_markers import embedding_rows
from megatrain.config.model import ModelSettings
from megatrain.models.attention import Attention, Cache
from megatrain.models.experts.mixture import Mixture, Routing
from megatrain.models.latent_attention import LatentAttention
from megatrain.models.layers import EmbeddingTable, FeedForward, Linear, make_norm
from megatrain.models.loss import (
    Criterion,
    Kernel,
    OutputLayer,
    VocabularyPart,
    chunked_cross_entropy,
    exponentiate_eagerly,
)
from megatrain.models.masks import Mask, MaskMaker, by_rows_on_a_cpu, mask_for, plain
from megatrain.models.rotary import Rotation, rotation_at
from megatrain.utils import torch_private

Scope = tuple[Rotation | None, Mask]  # what one block's attention knows of the positions
Labels = Tensor | Criterion | None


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
        self.attention_output_norm = norm(unless="before")
        self.feed_forward_norm = norm(unless="after")
        has_experts = layer in settings.expert_layers
        self.feed_forward = Mixture(settings) if has_experts else FeedForward(settings, settings.ffn_hidden_size)
        self.feed_forward_output_norm = norm(unless="before")
        self.dropout = nn.Dropout(settings.hidden_dropout)
        self.routings: list[Routing] | None = None  # the engine sets a list here to record a mixture's calls
        self._has_value_residual = settings.value_residual
        self._is_first = layer == 0
        self._is_last = layer == settings.num_layers - 1

    @property
    def carried_width(self) -> int:
        """The features that pass between blocks beside the residual stream."""
        if self._has_value_residual and isinstance(self.attention, Attention):
            return self.attention.heads[-1] * self.attention.head_size
        return 0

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
        update, values = self.attention(self.attention_norm(x), rotation, mask, cache, first_values)
        x = x + self.dropout(self.attention_output_norm(update))
        update = self.feed_forward(self.feed_forward_norm(x))
        update, routing = update if isinstance(self.feed_forward, Mixture) else (update, ())
        x = x + self.dropout(self.feed_forward_output_norm(update))
        return x, None if first_values is None else values, *routing


class Head(nn.Module):
    def __init__(self, settings: ModelSettings, tied_weight: Tensor | None) -> None:
        super().__init__()
        shape = (embedding_rows(settings), settings.hidden_size)
        self.weight = nn.Parameter(torch.empty(shape)) if tied_weight is None else tied_weight
        self.kernel: Kernel = exponentiate_eagerly  # an attribute, so that it can be swapped for a compiled one
        self.z_loss = settings.z_loss

    def forward(self, x: Tensor, labels: Labels) -> Tensor:
        return F.linear(x, self.weight) if labels is None else self.loss(x, labels)

    def loss(self, x: Tensor, labels: Tensor | Criterion, part: VocabularyPart | None = None) -> Tensor:
        device = x.device.type  # the loss picks its own precisions, so autocast only gives it its inputs'
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
        with torch.autocast(device, enabled=False):
            x = x.flatten(0, -2).to(dtype)
            layer = OutputLayer(self.weight.to(dtype), self.kernel, self.z_loss, part)
            return chunked_cross_entropy(x, layer, labels.flatten()) if isinstance(labels, Tensor) else labels(x, layer)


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


class Transformer(Backbone):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__(settings)
        self.is_tied = not settings.untie_embeddings_and_output_weights
        self.head = Head(settings, self.embedding.tokens.weight if self.is_tied else None)

    def forward(
        self,
        tokens: Tensor,
        labels: Labels = None,
        positions: Tensor | None = None,
        documents: Tensor | None = None,
        caches: Sequence[Cache] | None = None,
        spans: Tensor | None = None,
        picks: Tensor | None = None,
    ) -> Tensor:
        """Return the logits (B, S, V) or, given labels, their summed cross-entropy, or what a `Criterion` gives.

        With `picks`, only the logits at those flat indices are computed. Otherwise, with `caches`, only each row's last
        are.
        """
        # A sparse embedding gradient is added straight to the tied output layer's, which saves a table of zeros.
        is_sparse = labels is not None and tokens.is_cpu and self._shares_embedding()
        if is_sparse:
            self.embedding.tokens.sparse = True
        x = self.hidden(tokens, positions, documents, caches, spans)
        if is_sparse:
            self.embedding.tokens.sparse = False
        if picks is not None:
            x = x.flatten(0, 1)[picks]
        elif caches:
            x = x[:, -1:]
        return self.predict(self.norm(x), labels)

    def predict(self, x: Tensor, labels: Labels) -> Tensor:
        """Apply the output layer. A split model overrides this."""
        return self.head(x, labels)

    def _shares_embedding(self) -> bool:
        if not self.is_tied:
            return False
        head = torch_private.registered_parameters(self.head)
        return head["weight"] is torch_private.registered_parameters(self.embedding.tokens)["weight"]


def flops_per_token(settings: ModelSettings, seq_length: int) -> int:
    """Return the FLOPs of the matrix products in a forward and a backward pass, counted as Megatron does.

    Recomputation is not counted.
    """
    weights = settings.weights_for_a_token(settings.num_layers, len(settings.expert_layers))
    values = settings.v_head_dim if settings.multi_latent_attention else settings.head_size
    attended = settings.num_attention_heads * (settings.head_size + values)
    reach = min(settings.window_size or seq_length, seq_length)
    keys = sum(reach if settings.has_window(layer) else seq_length for layer in range(settings.num_layers))
    return 6 * (weights + attended * keys + settings.vocab_size * settings.hidden_size)


class Classifier(Backbone):
    """A transformer that gives each sequence a class, from its last token."""

    def __init__(self, settings: ModelSettings, labels: list[str]) -> None:
        super().__init__(settings)
        self.labels = labels
        self.score = Linear(settings.hidden_size, len(labels), bias=False)

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor | None = None,
        documents: Tensor | None = None,
        ends: Tensor | None = None,
    ) -> Tensor:
        """Return logits for each row of tokens or, if sequences share a row, for each flat index in `ends`."""
        x = self.hidden(tokens, positions, documents)
        return self.predict(self.norm(x[:, -1] if ends is None else x.flatten(0, 1)[ends]))

    def predict(self, x: Tensor) -> Tensor:
        """Apply the output layer. A split model overrides this."""
        return self.score(x)


def built_in_model(settings: ModelSettings, labels: list[str] | None) -> nn.Module:
    return Classifier(settings, labels) if labels else Transformer(settings)
