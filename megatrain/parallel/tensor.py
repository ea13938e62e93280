"""Megatron's tensor parallelism (Shoeybi and others, 2019): each rank has some heads, features and vocabulary.

Attention and the feed-forward layer take the same input on every rank, and give summands of their output.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatrain.distributed.ranks import Ranks
from megatrain.models.attention import Attention
from megatrain.models.layers import FeedForward
from megatrain.models.transformer import Backbone, Transformer
from megatrain.parallel.collectives import own_noise, summed
from megatrain.parallel.cuts import Columns, Cut, Rows
from megatrain.parallel.mesh import spans
from megatrain.parallel.vocabulary import look_up, predict
from megatrain.utils import torch_private

Cuts = dict[Tensor, Cut]


def split_layers(model: Backbone, ranks: Ranks) -> tuple[Cuts, set[Tensor]]:
    """Returns how each parameter is to be cut, and the uncut ones of whose gradient each rank finds only a summand."""
    cuts, inside = _split_vocabulary(model, ranks), set()
    for block in model.blocks:
        attention, feed_forward = block.get_submodule("attention"), block.get_submodule("feed_forward")
        assert isinstance(attention, Attention)
        cuts |= _split_attention(attention, ranks)
        for layer in feed_forward.modules():
            cuts |= _split_feed_forward(layer, ranks) if isinstance(layer, FeedForward) else {}
        for module in (attention, feed_forward):
            is_noisy = any(getattr(each, "dropout", 0) for each in module.modules())
            module.forward = partial(_added_up, module, module.forward, ranks, is_noisy)
            inside |= set(module.parameters())
    return cuts, {parameter for parameter in inside if parameter not in cuts}


def _added_up(
    module: nn.Module, forward: Callable[..., Tensor], ranks: Ranks, is_noisy: bool, x: Tensor, *rest: Any
) -> Tensor:
    x = summed(x, ranks, value=False, gradient=True)
    summand = _with_own_noise(forward, ranks, x, *rest) if is_noisy and module.training else forward(x, *rest)
    return summed(summand, ranks, value=True, gradient=False)


@torch_private.never_compiled
def _with_own_noise(forward: Callable[..., Tensor], ranks: Ranks, x: Tensor, *rest: Any) -> Tensor:
    with own_noise(f"tensor {ranks.rank}", x.device):
        return forward(x, *rest)


def _split_vocabulary(model: Backbone, ranks: Ranks) -> Cuts:
    table = model.embedding.tokens
    everyones = spans(table.num_embeddings, ranks.size)
    table.forward = partial(look_up, table, everyones[ranks.rank], ranks)  # type: ignore[method-assign]
    weights = [table.weight]
    if isinstance(model, Transformer):
        model.head.forward = partial(predict, model.head, everyones, ranks)  # type: ignore[method-assign]
        weights.append(model.head.weight)
    return {weight: Rows(tuple(weight.shape), [everyones[ranks.rank]]) for weight in weights}


def _split_attention(attention: Attention, ranks: Ranks) -> Cuts:
    (query_heads, key_heads, _), size = attention.heads, attention.head_size
    group = query_heads // key_heads
    if key_heads % ranks.size == 0 or group == 1:
        own = spans(key_heads, ranks.size)[ranks.rank]
        heads, keys = _scaled(own, group), _scaled(own, size)
        attention.heads = [len(heads), len(own), len(own)]
    else:
        # Ranks would share a key head. Each computes some of all the keys' features instead, so no weight is repeated.
        heads, keys = spans(query_heads, ranks.size)[ranks.rank], spans(key_heads * size, ranks.size)[ranks.rank]
        needed = [head // group for head in heads]
        needed = needed[:1] if needed[0] == needed[-1] else needed
        attention.heads = [len(heads), len(needed), len(needed)]
        attention.qkv.register_forward_hook(partial(_with_whole_keys, keys, key_heads, size, needed, ranks))
    queries, starts = _scaled(heads, size), [query_heads * size, (query_heads + key_heads) * size]
    stretches = [queries, *(_moved(keys, start) for start in starts)]
    return _split_outputs(attention.qkv, stretches) | _split_inputs(attention.out, queries, ranks)


def _with_whole_keys(
    own: range, heads: int, size: int, needed: list[int], ranks: Ranks, layer: nn.Module, inputs: Any, output: Tensor
) -> Tensor:
    queries, parts = output.tensor_split([-2 * len(own)], dim=-1)
    placed = F.pad(parts.unflatten(-1, (2, -1)), (own.start, heads * size - own.stop))
    whole = summed(placed, ranks, value=True, gradient=True).unflatten(-1, (heads, size))
    return torch.cat([queries, whole[..., needed, :].flatten(-3)], dim=-1)


def _split_feed_forward(layer: FeedForward, ranks: Ranks) -> Cuts:
    width = layer.out.in_features
    own = spans(width, ranks.size)[ranks.rank]
    stretches = [own, _moved(own, width)] if layer.gated else [own]
    return _split_outputs(layer.up, stretches) | _split_inputs(layer.out, own, ranks)


def _split_outputs(layer: nn.Linear, stretches: Sequence[range]) -> Cuts:
    parameters = (value for name, value in layer.named_parameters() if name != "lora.right")
    return {parameter: Rows(tuple(parameter.shape), stretches) for parameter in parameters}


def _split_inputs(layer: nn.Linear, columns: range, ranks: Ranks) -> Cuts:
    layer.forward = partial(_summand, layer, ranks.size)  # type: ignore[method-assign]
    parameters = (value for name, value in layer.named_parameters() if name in ("weight", "lora.right"))
    return {parameter: Columns(tuple(parameter.shape), columns) for parameter in parameters}


def _summand(layer: nn.Linear, ranks: int, x: Tensor) -> Tensor:
    output = F.linear(x, layer.weight, None if layer.bias is None else layer.bias / ranks)
    return output + layer.get_submodule("lora")(x) if hasattr(layer, "lora") else output


def _scaled(span: range, factor: int) -> range:
    return range(span.start * factor, span.stop * factor)


def _moved(span: range, offset: int) -> range:
    return range(span.start + offset, span.stop + offset)
