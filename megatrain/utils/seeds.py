"""Randomness as a pure function of the run's seed and a logical position."""

import hashlib


def derive_seed(*position: int | str) -> int:
    """Return a 63-bit seed for a position, such as `(seed, "epoch", 3)`.

    Stored runs resume through this function, so its values must never change.
    """
    name = "/".join(map(str, position))
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "little") >> 1
