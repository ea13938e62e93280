"""Checksums of examples that come from Python, by which a resume notices that they have changed.

Whole numbers and texts must stay the same exactly. Other numbers may round differently on another machine, so they are
compared through weighted sums, within a tolerance.
"""

import hashlib
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
from torch import Tensor

from megatrain.data.samples import seed_host_generators, shuffled_index

MOST_BYTES, MOST_SECONDS = 2**28, 30  # of the examples that a first start reads
_TOLERANCE = 1e-4
_GROUPS, _FIELDS = 16, 4  # whose sums are kept apart, so that a small change is not lost in a large sum
_READ_TWICE = 64  # examples, to find whether they are the same each time
_ARRAYS = ("__array__", "__array_interface__")

Checksums = dict[str, Any]


def checksums_of(read: Callable[[int], Any], size: int, before: Checksums | None = None) -> Checksums:
    """Return the checksums of a dataset's examples: of as many as were read `before`, or else up to the limits.

    They are read in a fixed random order, so that a part stands for the whole. A dataset whose examples differ from one
    read to the next has no checksums.
    """
    digest = hashlib.sha256()
    sums, squares = np.zeros((2, _GROUPS, _FIELDS))
    count = taken = 0
    deadline = time.monotonic() + MOST_SECONDS
    while count < (min(size, before["count"]) if before else size):
        if not before and (taken > MOST_BYTES or time.monotonic() > deadline):
            break
        index = shuffled_index(count, size, 0)[1]
        leaves = _read(read, index)
        if count < _READ_TWICE and not _are_same(leaves, _read(read, index)):
            return {"count": 0, "sha256": "", "sums": [], "norms": []}
        for field, leaf in enumerate(leaf for leaf in leaves if leaf.dtype.kind == "f"):
            values = np.nan_to_num(leaf.ravel().astype(np.float64), nan=-1, posinf=2, neginf=-2)
            values = np.arcsinh(values)  # or a large number, such as a time, would hide changes to those beside it
            sums[count % _GROUPS, field % _FIELDS] += values @ _weights(index, len(values))
            squares[count % _GROUPS, field % _FIELDS] += values @ values
        for leaf in leaves:
            digest.update(repr(leaf.shape).encode() + (b"" if leaf.dtype.kind == "f" else leaf.tobytes()))
            taken += leaf.nbytes
        count += 1
    totals, norms = (np.nan_to_num(each).ravel().tolist() if squares.any() else [] for each in (sums, np.sqrt(squares)))
    return {"count": count, "sha256": digest.hexdigest(), "sums": totals, "norms": norms}


def checksums_differ(before: Checksums | None, now: Checksums | None) -> bool:
    if not (before and now and before["count"] and now["count"]):
        return False
    if before["sha256"] != now["sha256"] or len(before["sums"]) != len(now["sums"]):
        return True
    return bool((np.abs(np.subtract(before["sums"], now["sums"])) > _TOLERANCE * np.array(before["norms"])).any())


def _read(read: Callable[[int], Any], index: int) -> list[np.ndarray]:
    seed_host_generators(index)
    try:
        return list(_leaves(read(index)))
    except Exception:  # training reports it, if it comes to that example
        return []


def _are_same(one: list[np.ndarray], other: list[np.ndarray]) -> bool:
    return [leaf.tobytes() for leaf in one] == [leaf.tobytes() for leaf in other]


def _weights(index: int, size: int) -> np.ndarray:
    """Return weights of either sign, from 1 to 2 in size, which differ from place to place."""
    phases = (np.arange(size) * 0.6180339887498949 + index * 0.7548776662466927) % 1 * 2 - 1
    return phases + np.copysign(1, phases)


def _leaves(value: Any, is_attribute: bool = False) -> Iterator[np.ndarray]:
    """Yield each tensor, number and text in an example. Of a file's path, only its name counts: the file may move.

    An object stands for its public attributes. Other objects among those, such as a shared tokenizer, are left out.
    """
    if isinstance(value, Tensor):
        value = value.detach().cpu().to_dense()
        value = (value.float() if value.is_floating_point() else value).numpy()
    if isinstance(value, os.PathLike) or (isinstance(value, str) and value.startswith("/") and os.path.exists(value)):
        value = os.path.basename(value)
    if is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, Mapping):
        for key in sorted(value, key=str):
            yield from _leaves(value[key], is_attribute)
    elif isinstance(value, str | bytes):
        yield np.frombuffer(value.encode(errors="replace") if isinstance(value, str) else value, np.uint8)
    elif isinstance(value, Sequence) and not all(isinstance(item, int | float) for item in value):
        for item in value:
            yield from _leaves(item, is_attribute)
    elif isinstance(value, int) and value.bit_length() > 63:
        yield from _leaves(str(value))
    elif isinstance(value, Sequence | int | float | np.generic) or any(hasattr(value, name) for name in _ARRAYS):
        array = np.asarray(value)
        if array.dtype.kind in "OUS":
            for item in array.ravel().tolist():
                yield from _leaves(item, is_attribute=True)
        elif array.dtype.kind == "c":
            yield np.stack([array.real, array.imag])
        else:
            yield array.astype(np.int64) if array.dtype.kind in "bi" else array
    elif not is_attribute:
        public = {name: each for name, each in getattr(value, "__dict__", {}).items() if not name.startswith("_")}
        yield from _leaves(public, is_attribute=True)
