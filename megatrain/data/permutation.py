"""A seeded shuffle that can be asked for any position, with no table.

It is a Feistel network over the next power of four, walked until it lands inside the range. Stored runs resume through
it, so its values must never change; numpy promises no such thing of its own shuffles.
"""

import numpy as np
from numpy.typing import ArrayLike

from megatrain.utils.seeds import derive_seed

_ROUNDS = 6
_LEAST_HALF_BITS = 3  # a narrower network reaches too few orders


def permute(positions: ArrayLike, size: int, seed: int) -> np.ndarray:
    """What stands at `positions` in the shuffle of `range(size)` that `seed` picks."""
    half_bits = max(_LEAST_HALF_BITS, ((size - 1).bit_length() + 1) // 2)
    keys = [np.uint64(derive_seed(seed, round)) for round in range(_ROUNDS)]
    values = _encipher(np.array(positions, np.uint64), np.uint64(half_bits), keys)
    outside = np.flatnonzero(values >= size)
    while len(outside):
        values[outside] = _encipher(values[outside], np.uint64(half_bits), keys)
        outside = outside[values[outside] >= size]
    return values.astype(np.int64)


def _encipher(values: np.ndarray, half_bits: np.uint64, keys: list[np.uint64]) -> np.ndarray:
    mask = (np.uint64(1) << half_bits) - np.uint64(1)
    left, right = values >> half_bits, values & mask
    for key in keys:
        mixed = (right + key) * np.uint64(0x9E3779B97F4A7C15)
        mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xD6E8FEB86659FD93)
        left, right = right, left ^ (mixed >> (np.uint64(64) - half_bits))
    return (left << half_bits) | right
