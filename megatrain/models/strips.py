"""Attention of a strip of queries as plain matrix products, where torch's flash kernel uses bf16 instructions badly.

Shapes: B samples, H query heads, K key heads, R queries, L keys, D features in a head. A mask is (B, 1, R, L).
"""

import math

import torch
from torch import Tensor

from megatrain.utils import hardware, torch_private


def suits_products(queries: Tensor, dropout: float) -> bool:
    return queries.is_cpu and queries.dtype == torch.bfloat16 and not dropout and hardware.has_slow_bf16_attention()


def attend_by_products(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    weights = _weights(_grouped(queries * _scale(keys), keys), keys, mask)
    return (weights @ values).view(queries.shape)


def gradients_by_products(
    gradient: Tensor, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of the queries, keys and values, given that of the output."""
    scaled = _grouped(queries * _scale(keys), keys)
    gradient = _grouped(gradient, keys)
    weights = _weights(scaled, keys, mask)
    of_scores = torch_private.softmax_backward(gradient @ values.mT, weights, -1, weights.dtype)
    return (of_scores @ keys).view(queries.shape) * _scale(keys), of_scores.mT @ scaled, weights.mT @ gradient


def _scale(keys: Tensor) -> float:
    return keys.shape[-1] ** -0.5


def _grouped(x: Tensor, keys: Tensor) -> Tensor:
    """Turn (B, H, R, D) into (B, K, H / K x R, D), so that one product serves all the query heads of a key head."""
    return x.reshape(*keys.shape[:2], -1, x.shape[-1])


def _weights(grouped: Tensor, keys: Tensor, mask: Tensor) -> Tensor:
    scores = grouped @ keys.mT
    scores.view(len(scores), -1, *mask.shape[-2:]).add_(torch.where(mask, scores.new_zeros(()), -math.inf))
    return scores.softmax(-1)
