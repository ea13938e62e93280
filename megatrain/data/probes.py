"""Sums up a few of a user's examples, to notice other data without reading all of it."""

import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from megatrain.data.samples import seed_host_generators

_EXAMPLES = 8
_TOLERANCE = 1e-3  # examples that are computed may round differently on another machine

Probe = list[list[float] | None]


def probe(dataset: Any) -> Probe:
    """Return the checksums of evenly spaced examples, with None for one that is not the same when it is read again."""
    indexes = sorted({len(dataset) * number // _EXAMPLES for number in range(_EXAMPLES)})
    pairs = [(_read(dataset, index), _read(dataset, index)) for index in indexes]
    return [first if first == second else None for first, second in pairs]


def probes_differ(one: Probe, other: Probe) -> bool:
    for ours, theirs in zip(one, other, strict=False):
        if ours is not None and theirs is not None:
            is_close = len(ours) == len(theirs) and np.allclose(ours, theirs, rtol=_TOLERANCE, atol=_TOLERANCE)
            if not is_close:
                return True
    return False


def checksums(value: Any) -> list[float]:
    """Return a number for each tensor, number and text in an example or a batch. Paths may move, and are left out."""
    if isinstance(value, Tensor):
        value = value.detach().cpu().to_dense().double().numpy()
    if isinstance(value, Mapping):
        return [number for key in sorted(value, key=str) for number in checksums(value[key])]
    if isinstance(value, str):
        return [] if value.startswith("/") else [float(zlib.crc32(value.encode(errors="replace")))]
    if isinstance(value, Sequence) and not all(isinstance(item, int | float) for item in value):
        return [number for item in value for number in checksums(item)]
    numbers = np.asarray(value) if isinstance(value, np.ndarray | np.generic | Sequence | int | float) else None
    if numbers is None or numbers.dtype.kind not in "biuf":
        return []
    sizes = np.abs(numbers.astype(np.float64).ravel())
    total = float(sizes @ np.linspace(1, 2, len(sizes)))  # the weights make the order count
    return [total if math.isfinite(total) else 0.0]


def _read(dataset: Any, index: int) -> list[float] | None:
    seed_host_generators(index)
    try:
        return checksums(dataset[index])
    except Exception:  # training reports it, if it comes to that example
        return None
