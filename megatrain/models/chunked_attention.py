"""Causal attention as plain products, for processors on which torch's flash kernel does not use bf16 instructions well.

The queries go in a few chunks, and each skips the keys that lie after it. It pays only when compiled.

Shapes: B samples, S positions, K key heads, G query heads to a key head, R rows in a chunk, D features in a head.
"""

import math

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

SHORTEST, LONGEST = 256, 2048  # a shorter row gains nothing, and a longer one's scores take too much memory
_LEAST_ROWS, _MOST_CHUNKS = 128, 4  # each chunk is compiled apart


def attend_in_chunks(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """All are (B, heads, S, D). The backward pass computes the scores again, so none are kept."""
    length = queries.shape[2]
    rows = max(_LEAST_ROWS, math.ceil(length / _MOST_CHUNKS))
    queries, chunks = queries.unflatten(1, (keys.shape[1], -1)), []  # (B, K, G, S, D)
    for start in range(0, length, rows):
        end = start + rows
        parts = (queries[..., start:end, :], keys[..., :end, :], values[..., :end, :])
        chunks.append(checkpoint(_attend_last, *parts, use_reentrant=False))
    return torch.cat(chunks, dim=3).flatten(1, 2)


def _attend_last(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """`queries` (B, K, G, R, D) are those of the last R keys."""
    *_, groups, rows, size = queries.shape
    scores = (queries.flatten(2, 3) @ keys.mT).unflatten(2, (groups, rows)).float() / math.sqrt(size)
    places = torch.arange(keys.shape[2], device=keys.device)
    weights = scores.masked_fill(places > places[-rows:, None], -math.inf).softmax(-1).to(values.dtype)
    return (weights.flatten(2, 3) @ values).unflatten(2, (groups, rows))
