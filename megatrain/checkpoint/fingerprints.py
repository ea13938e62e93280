"""Fingerprints of weights: digests of all their values, by which a run knows them under any name."""

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from megatrain.distributed.ranks import Ranks
from megatrain.utils.files import json_digest

WHOLE = "sha256:"  # begins a fingerprint. A run from before checkpoint version 4 has spot checks instead
READ_AT_ONCE = 2**22
_SPOT = 256

Shapes = Mapping[str, tuple[int, ...]]
Read = Callable[[str, int, int], Tensor]  # a range of a tensor's elements


def fingerprint_of(*facts: Any) -> str:
    return WHOLE + json_digest(facts)


def tensor_digests(shapes: Shapes, chunks_of: Callable[[str], Iterator[Tensor]], ranks: Ranks) -> dict[str, Any]:
    """Return each tensor's shape and the digest of its values. All ranks call this, and divide the tensors."""
    if ranks.is_rehearsed:
        ranks = Ranks()
    own = {}
    with ranks.together():
        for name in own_share(shapes, ranks):
            digest = hashlib.sha256()
            for chunk in chunks_of(name):
                digest.update((chunk.float() if chunk.is_floating_point() else chunk).contiguous().numpy().data)
            own[name] = [list(shapes[name]), digest.hexdigest()]
    return {name: entry for each in ranks.gather(own) for name, entry in each.items()}


def own_share(shapes: Shapes, ranks: Ranks) -> list[str]:
    """Return this rank's tensors. They are dealt out by size, so that the shares are about equal."""
    return sorted(sorted(shapes, key=lambda name: (-math.prod(shapes[name]), name))[ranks.rank :: ranks.size])


def in_chunks(read: Read, name: str, shape: tuple[int, ...]) -> Iterator[Tensor]:
    size = math.prod(shape)
    return (read(name, start, min(size, start + READ_AT_ONCE)) for start in range(0, size, READ_AT_ONCE))


def spot_check(read: Read, shapes: Shapes) -> str:
    """Return the digest of both ends of each tensor, which is all that an earlier release recorded."""
    digest = hashlib.sha256()
    for name in sorted(shapes):
        size = math.prod(shapes[name])
        for start, stop in [(0, min(size, _SPOT)), (max(0, size - _SPOT), size)]:
            digest.update(read(name, start, stop).to(torch.float32).numpy().tobytes())
    return digest.hexdigest()
