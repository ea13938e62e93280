"""Megatron's tensor parallelism (Shoeybi and others, 2019): each rank has some heads, features and vocabulary.

Attention and the feed-forward layer take the same input on every rank, and their partial outputs are summed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatrain.distributed.ranks import Ranks
from megatrain.models.attention import Attention, AttentionContext
from megatrain.models.backbone import Backbone, Block, Scope
from megatrain.models.delta.layer import GatedDeltaNet
from megatrain.models.latent_attention import LatentAttention
from megatrain.models.layers import EmbeddingTable, FeedForward, Linear, Replacement
from megatrain.models.lora import LoraLinear
from megatrain.models.loss import VocabularyPart, rows_among
from megatrain.models.transformer import Head, Labels
from megatrain.parallel.collectives import all_reduced, summed
from megatrain.parallel.cuts import Cuts, RowCut, cut_inputs, cut_outputs, moved, scaled
from megatrain.parallel.mesh import own_noise, spans
from megatrain.utils import torch_private


class RowParallelLinear(Replacement, Linear):
    """A linear layer over this rank's input features. The ranks' outputs add up to the whole layer's.

    The name is Megatron's, which describes the transposed weight: here the weight has a `ColumnCut`.
    """

    def __init__(self, layer: Linear, ranks: Ranks) -> None:
        super().__init__(layer)
        self._rank_count = ranks.size
        self._has_lora = isinstance(layer, LoraLinear)

    def forward(self, x: Tensor) -> Tensor:
        output = super().forward(x)
        return output + self.get_submodule("lora")(x) if self._has_lora else output

    def added_bias(self) -> Tensor | None:
        return None if self.bias is None else self.bias / self._rank_count


class GatheredLinear(Replacement, Linear):
    """A linear layer in a layer of the user's. Each rank computes its `own` output features, and gets all of them.

    So whatever the user's code does between its products, it does as on one rank.
    """

    def __init__(self, layer: Linear, own: range, ranks: Ranks) -> None:
        super().__init__(layer)
        self._padding = (own.start, layer.out_features - own.stop)
        self._ranks = ranks
        self._has_lora = isinstance(layer, LoraLinear)

    def forward(self, x: Tensor) -> Tensor:
        x = summed(x, self._ranks, value=False, gradient=True)
        output = super().forward(x)
        output = output + self.get_submodule("lora")(x) if self._has_lora else output
        return summed(F.pad(output, self._padding), self._ranks, value=True, gradient=False)


class _SlicedNorm(Replacement, nn.RMSNorm):
    """An RMSNorm over features that the ranks divide. Each rank keeps the whole weight, and uses its `own` part."""

    def __init__(self, norm: nn.Module, own: range, ranks: Ranks) -> None:
        super().__init__(norm)
        self._own = slice(own.start, own.stop)
        self._ranks = ranks

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        squares = summed(wide.square().sum(-1, keepdim=True), self._ranks, value=True, gradient=True)
        return (wide * (squares / len(self.weight) + (self.eps or 0)).rsqrt() * self.weight[self._own]).to(x.dtype)


@dataclass(frozen=True)
class _AllReducing:
    """Calls a divided sublayer: it takes the same input on every rank, and the ranks' partial outputs are summed."""

    ranks: Ranks
    has_dropout: bool

    def __call__(self, sublayer: nn.Module, x: Tensor, scope: Scope, *context: AttentionContext) -> Any:
        """A mixture also returns its routing, which needs no sum."""
        x = summed(x, self.ranks, value=False, gradient=True)  # Megatron's f
        is_random = self.has_dropout and sublayer.training
        result = self._with_own_noise(sublayer, x, *context) if is_random else sublayer(x, *context)
        return (self._joined(result[0]), result[1]) if isinstance(result, tuple) else self._joined(result)

    def _joined(self, partial: Tensor) -> Tensor:
        return summed(partial, self.ranks, value=True, gradient=False)  # Megatron's g

    @torch_private.never_compiled
    def _with_own_noise(self, sublayer: nn.Module, x: Tensor, *context: AttentionContext) -> Any:
        with own_noise(f"tensor {self.ranks.rank}", x.device):
            return sublayer(x, *context)


def has_dropout(*layers: nn.Module) -> bool:
    """Return whether these sublayers, or the core of attention, drop anything."""
    return any(getattr(module, "dropout", 0) for layer in layers for module in layer.modules())


class TensorParallelAttention(Replacement, Attention):
    """Attention over this rank's `query_features`, which are whole heads, and its `key_features`.

    If ranks would share a key head, each computes a slice of all the keys and values instead, so that no weight is
    repeated. They are then gathered, and each rank picks the heads that its queries need.
    """

    def __init__(self, attention: Attention, ranks: Ranks) -> None:
        super().__init__(attention)
        self._ranks = ranks
        query_heads, self._key_heads, _ = attention.heads
        group = query_heads // self._key_heads
        self._picked_heads: list[int] = []
        if self._key_heads % ranks.size == 0 or group == 1:
            own_keys = spans(self._key_heads, ranks.size)[ranks.rank]
            own_queries = scaled(own_keys, group)
            self.key_features = scaled(own_keys, self.head_size)
            key_count = len(own_keys)
        else:
            own_queries = spans(query_heads, ranks.size)[ranks.rank]
            self.key_features = spans(self._key_heads * self.head_size, ranks.size)[ranks.rank]
            needed = [head // group for head in own_queries]
            self._picked_heads = needed[:1] if needed[0] == needed[-1] else needed
            key_count = len(self._picked_heads)
        self.query_features = scaled(own_queries, self.head_size)
        self.query_rows = scaled(self.query_features, 2 if self.is_gated else 1)
        self.heads = [len(own_queries), key_count, key_count]
        self.widths = [len(self.query_rows), len(self.key_features), len(self.key_features)]
        if self.norms_across_heads:
            self.query_norm = _SlicedNorm(self.query_norm, self.query_features, ranks)
            self.key_norm = _SlicedNorm(self.key_norm, self.key_features, ranks)

    def project(self, x: Tensor) -> Tensor:
        output = super().project(x)
        if not self._picked_heads:
            return output
        own = self.key_features
        queries, slices = output.tensor_split([-2 * len(own)], dim=-1)
        placed = F.pad(slices.unflatten(-1, (2, -1)), (own.start, self._key_heads * self.head_size - own.stop))
        whole = summed(placed, self._ranks, value=True, gradient=True).unflatten(-1, (self._key_heads, self.head_size))
        return torch.cat([queries, whole[..., self._picked_heads, :].flatten(-3)], dim=-1)


class VocabParallelEmbedding(Replacement, EmbeddingTable):
    """The rows of the embedding for this rank's `own` ids."""

    def __init__(self, table: EmbeddingTable, own: range, ranks: Ranks) -> None:
        super().__init__(table)
        self._own = own
        self._ranks = ranks

    def forward(self, tokens: Tensor) -> Tensor:
        rows, is_own = rows_among(self._own, tokens)
        found = F.embedding(rows, self.weight, sparse=self.sparse) * is_own[..., None]
        return summed(found, self._ranks, value=True, gradient=False)


class VocabParallelHead(Replacement, Head):
    """The rows of the output layer for this rank's ids. `ids_by_rank` has every rank's."""

    def __init__(self, head: Head, ids_by_rank: Sequence[range], ranks: Ranks) -> None:
        super().__init__(head)
        self._ids_by_rank = ids_by_rank
        self._ranks = ranks

    def forward(self, x: Tensor, labels: Labels) -> Tensor:
        ranks = self._ranks
        own = self._ids_by_rank[ranks.rank]
        x = summed(x, ranks, value=False, gradient=True)
        if labels is None:
            placed = F.pad(F.linear(x, self.weight), (own.start, self._ids_by_rank[-1].stop - own.stop))
            return summed(placed, ranks, value=True, gradient=False)
        first, last = self._ids_by_rank[0], self._ids_by_rank[-1]
        part = VocabularyPart(own, len(first), last.stop, lambda values, op: all_reduced(values, ranks, op))
        return self.loss(x, labels, part)


def split_layers(model: Backbone, ranks: Ranks) -> tuple[Cuts, set[Tensor]]:
    """Replace the model's layers with tensor-parallel ones.

    Return how each parameter is to be cut, and the uncut parameters whose gradients must be summed over the ranks.
    """
    cuts = _split_vocabulary(model, ranks)
    inside: set[Tensor] = set()
    for block in model.blocks:
        assert isinstance(block, Block)
        for place, split in [("attention", _split_attention), ("feed_forward", _split_feed_forward)]:
            if getattr(model.substitutes, place):
                cuts |= _split_own_layer(block, place, ranks)
            else:
                cuts |= split(block, ranks)
                inside.update(block.get_submodule(place).parameters())
    inside.update(*(module.parameters() for module in model.modules() if isinstance(module, GatheredLinear)))
    return cuts, {parameter for parameter in inside if parameter not in cuts}


def _split_vocabulary(model: Backbone, ranks: Ranks) -> Cuts:
    ids_by_rank = spans(model.embedding.tokens.num_embeddings, ranks.size)
    own = ids_by_rank[ranks.rank]
    model.embedding.tokens = VocabParallelEmbedding(model.embedding.tokens, own, ranks)
    weights = [model.embedding.tokens.weight]
    if isinstance(head := model.get_submodule(model.output_layer), Head):
        model.head = VocabParallelHead(head, ids_by_rank, ranks)
        weights.append(head.weight)
    return {weight: RowCut(tuple(weight.shape), [own]) for weight in weights}


def _split_attention(block: Block, ranks: Ranks) -> Cuts:
    block.call_attention = _AllReducing(ranks, has_dropout(block.attention, block.core))
    if isinstance(block.attention, GatedDeltaNet):
        return _split_delta_net(block.attention, ranks)
    if isinstance(block.attention, LatentAttention):
        return _split_latent_attention(block.attention, ranks)
    query_rows, key_rows, _ = block.attention.widths
    block.attention = attention = TensorParallelAttention(block.attention, ranks)
    attention.out = RowParallelLinear(attention.out, ranks)
    if block.carried_width:
        block.carried_width = attention.heads[-1] * attention.head_size
    keys = moved(attention.key_features, query_rows)
    rows = [attention.query_rows, keys, moved(keys, key_rows)]
    return cut_outputs(attention.qkv, rows) | cut_inputs(attention.out, attention.query_features)


def _split_latent_attention(attention: LatentAttention, ranks: Ranks) -> Cuts:
    """Divide the heads. Every rank computes the latent vectors, which are narrow."""
    heads = attention.out.in_features // attention.value_size
    own = spans(heads, ranks.size)[ranks.rank]
    attention.out = RowParallelLinear(attention.out, ranks)
    cuts = cut_inputs(attention.out, scaled(own, attention.value_size))
    for layer in (attention.query_up, attention.key_value_up):
        cuts |= cut_outputs(layer, [scaled(own, layer.out_features // heads)])
    return cuts


def _split_delta_net(net: GatedDeltaNet, ranks: Ranks) -> Cuts:
    """Divide the key heads, in whose order every tensor lies. Only the norm is shared."""
    heads = net.sizes.key_heads
    own = spans(heads, ranks.size)[ranks.rank]
    net.out = RowParallelLinear(net.out, ranks)
    cuts = cut_inputs(net.out, scaled(own, net.out.in_features // heads))
    for layer in (net.qkvz, net.ba):
        cuts |= cut_outputs(layer, [scaled(own, layer.out_features // heads)])
    for each in (net.a_log, net.dt_bias, net.get_parameter("mixer.weight")):
        cuts[each] = RowCut(tuple(each.shape), [scaled(own, len(each) // heads)])
    return cuts


def _split_feed_forward(block: Block, ranks: Ranks) -> Cuts:
    """Divide the inner features of the layer, or of each expert."""
    cuts: Cuts = {}
    for layer in [module for module in block.feed_forward.modules() if isinstance(module, FeedForward)]:
        width = layer.out.in_features
        own = spans(width, ranks.size)[ranks.rank]
        layer.out = RowParallelLinear(layer.out, ranks)
        cuts |= cut_outputs(layer.up, [own, moved(own, width)] if layer.gated else [own])
        cuts |= cut_inputs(layer.out, own)
    block.call_feed_forward = _AllReducing(ranks, has_dropout(block.feed_forward))
    return cuts


def _split_own_layer(block: Block, place: str, ranks: Ranks) -> Cuts:
    """Divide each linear layer that has a feature for every rank. All else is the same on each."""
    cuts: Cuts = {}
    for name, layer in list(block.get_submodule(place).named_modules(prefix=place, remove_duplicate=False)):
        if isinstance(layer, Linear) and layer.out_features >= ranks.size:
            own = spans(layer.out_features, ranks.size)[ranks.rank]
            block.set_submodule(name, GatheredLinear(layer, own, ranks))
            cuts |= cut_outputs(layer, [own])
    return cuts
