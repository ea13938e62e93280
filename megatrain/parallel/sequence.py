"""Ulysses (Jacobs and others, 2023): each rank has some positions of all heads, but attends over all of some heads.

Every rank ends with the whole loss, and with gradients whose mean over the ranks is the true one, as ZeRO expects.
A call with a cache is not split.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatrain.distributed.ranks import Ranks
from megatrain.models.attention import Attention, Cache, Rotation
from megatrain.models.masks import Mask
from megatrain.models.transformer import Backbone, Transformer
from megatrain.parallel.collectives import exchanged, own_noise, summed
from megatrain.parallel.mesh import spans


def split_positions(model: Backbone, ranks: Ranks) -> None:
    vars(model)["hidden"] = partial(_hidden, model, model.hidden, ranks)
    for attention in (module for module in model.modules() if isinstance(module, Attention)):
        vars(attention)["attend"] = partial(_attend, attention.attend, ranks)
    if isinstance(model, Transformer):
        vars(model.head)["forward"] = partial(_predict, model.head.forward, ranks)


def _hidden(
    model: Backbone,
    hidden: Callable[..., Tensor],
    ranks: Ranks,
    tokens: Tensor,
    positions: Tensor | None,
    documents: Tensor | None,
    caches: Sequence[Cache] | None = None,
    spans: Tensor | None = None,
) -> Tensor:
    if caches:
        return hidden(tokens, positions, documents, caches, spans)
    length = tokens.shape[1]
    positions = torch.arange(length, device=tokens.device)[None] if positions is None else positions
    spans = torch.zeros_like(tokens) if spans is None and model.settings.block_lm else spans

    def padded(values: Tensor | None, value: int = 0) -> Tensor | None:
        """To a multiple of the ranks. No token sees what is on its right, unless a GLM's span there is 0."""
        return None if values is None else F.pad(values, (0, -length % ranks.size), value=value)

    def own_part(embedding: Any, inputs: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
        return tuple(None if values is None else values.chunk(ranks.size, dim=1)[ranks.rank] for values in inputs)

    is_noisy = model.training and model.settings.has_dropout
    noise = own_noise(f"sequence {ranks.rank}", tokens.device) if is_noisy else nullcontext()
    with model.embedding.register_forward_pre_hook(own_part), noise:
        x = hidden(padded(tokens), padded(positions), padded(documents), None, padded(spans, 1))
    everyones = exchanged(x.expand(ranks.size, *x.shape), [1] * ranks.size, [1] * ranks.size, ranks)
    return everyones.transpose(0, 1).flatten(1, 2)[:, :length]


def _attend(
    attend: Callable[..., Tensor],
    ranks: Ranks,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    rotation: Rotation | None,
    mask: Mask,
    cache: Cache | None,
) -> Tensor:
    if cache is not None:
        return attend(queries, keys, values, rotation, mask, cache)
    heads = queries.shape[1]
    if keys.shape[1] % ranks.size:  # the groups would straddle the ranks
        keys, values = (each.repeat_interleave(heads // each.shape[1], dim=1) for each in (keys, values))
    attended = attend(*(_by_heads(each, ranks) for each in (queries, keys, values)), rotation, mask, None)
    by_rank = attended.unflatten(2, (ranks.size, -1)).permute(2, 1, 0, 3, 4).flatten(0, 1)
    counts = [len(span) for span in spans(heads, ranks.size)]
    return exchanged(by_rank, [counts[ranks.rank]] * ranks.size, counts, ranks).transpose(0, 1)


def _by_heads(x: Tensor, ranks: Ranks) -> Tensor:
    """From (B, H, S / ranks, D) to (B, H / ranks, S, D)."""
    counts = [len(span) for span in spans(x.shape[1], ranks.size)]
    arrived = exchanged(x.transpose(0, 1), counts, [counts[ranks.rank]] * ranks.size, ranks)
    return arrived.unflatten(0, (ranks.size, -1)).permute(2, 1, 0, 3, 4).flatten(2, 3)


def _predict(head: Callable[..., Tensor], ranks: Ranks, x: Tensor, labels: Tensor | None) -> Tensor:
    if labels is None:
        return head(x, None)
    x, labels = (each.tensor_split(ranks.size)[ranks.rank] for each in (x.flatten(0, -2), labels.flatten()))
    return summed(head(x, labels), ranks, value=True, gradient=True)
