"""The built-in model: the backbone with an output layer, as a language model or a classifier.

Shapes: B samples, S positions, W the hidden size, V the vocabulary.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatrain.config.glm_markers import embedding_rows
from megatrain.config.model import ModelSettings
from megatrain.models.attention import Cache
from megatrain.models.backbone import Backbone
from megatrain.models.layers import Linear
from megatrain.models.loss import (
    Criterion,
    Kernel,
    OutputLayer,
    VocabularyPart,
    chunked_cross_entropy,
    exponentiate_eagerly,
)
from megatrain.models.own_layers import own_layers, substitutes_in
from megatrain.utils import torch_private

Labels = Tensor | Criterion | None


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


class Transformer(Backbone):
    """A transformer that predicts tokens."""

    output_layer = "head"

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__(settings, substitutes_in(settings))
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

    def can_generate(self) -> bool:
        """Say that it writes text, as a model of `transformers` does."""
        return True

    def _shares_embedding(self) -> bool:
        if not self.is_tied:
            return False
        head = torch_private.registered_parameters(self.head)
        return head["weight"] is torch_private.registered_parameters(self.embedding.tokens)["weight"]


def flops_per_token(settings: ModelSettings, seq_length: int) -> int:
    """Return the FLOPs of the matrix products in a forward and a backward pass, counted as Megatron does.

    Recomputation is not counted.
    """
    products = product_flops(settings, settings.num_layers, len(settings.expert_layers))
    reach = min(settings.window_size or seq_length, seq_length)
    attending = (layer for layer in range(settings.num_layers) if not settings.is_delta(layer))
    keys = sum(reach if settings.has_window(layer) else seq_length for layer in attending)
    mixing = flops_for_a_key(settings) * keys + delta_flops(settings) * len(settings.delta_layers)
    return round(3 * (products + mixing + 2 * settings.vocab_size * settings.hidden_size))


def product_flops(settings: ModelSettings, layers: int, routed: int) -> float:
    """Return a token's forward FLOPs by the weights of some `layers`, of which `routed` have experts."""
    flops = {
        "attention": 2.0 * layers * settings.weights_in_attention,
        "feed_forward": 2.0 * settings.weights_in_feed_forward(layers, routed),
    }
    flops |= {place: layers * own.traits.flops.fixed for place, own in own_layers(settings).items()}
    return sum(flops.values())


def flops_for_a_key(settings: ModelSettings) -> float:
    """Return a token's forward FLOPs in one block for each key that it attends to."""
    if own := own_layers(settings).get("attention"):
        return own.traits.flops.for_a_key
    values = settings.v_head_dim if settings.multi_latent_attention else settings.head_size
    return 2 * settings.num_attention_heads * (settings.head_size + values)


def delta_flops(settings: ModelSettings) -> int:
    """Return a token's forward FLOPs in a gated delta net's convolution, and in four passes over its state."""
    sizes = settings.delta_sizes
    return 2 * (sizes.taps * sizes.mixed_features + 4 * sizes.key_size * sizes.value_features)


class Classifier(Backbone):
    """A transformer that gives each sequence a class, from its last token."""

    output_layer = "score"

    def __init__(self, settings: ModelSettings, labels: list[str]) -> None:
        super().__init__(settings, substitutes_in(settings))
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
