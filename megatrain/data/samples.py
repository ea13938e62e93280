"""The `Samples` contract that batches are drawn from, its seeded shuffle, and its form for a user's dataset."""

import math
import random
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.utils.data import IterableDataset

from megatrain.errors import InputError
from megatrain.utils.seeds import derive_seed

_ROUNDS = 6
_LEAST_HALF_BITS = 3  # a narrower network reaches too few orders

_BLOCK = 1024

_EXAMPLES = 8
_TOLERANCE = 1e-3  # examples that are computed may round differently on another machine

Probe = list[list[float] | None]


def permute(positions: ArrayLike, size: int, seed: int) -> np.ndarray:
    """Return the values at `positions` in the shuffle of `range(size)` that `seed` picks, without building it.

    It is a Feistel network over the next power of four, applied again until the value is in range. Stored runs resume
    through it, so its values must never change; numpy does not promise that of its own shuffles.
    """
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


class Samples(Protocol):
    """An endless sequence of samples, in which each epoch of `len` samples has its own order."""

    def __len__(self) -> int: ...

    def sample(self, position: int) -> Any: ...


def shuffled_index(position: int, size: int, seed: int) -> tuple[int, int]:
    """Return the epoch that a position falls in, and the dataset index that the epoch's shuffle puts there."""
    epoch, place = divmod(position, size)
    return epoch, int(_block(place // _BLOCK, size, derive_seed(seed, "order", epoch))[place % _BLOCK])


@lru_cache(maxsize=1024)
def _block(block: int, size: int, seed: int) -> np.ndarray:
    return permute(np.arange(block * _BLOCK, min(size, (block + 1) * _BLOCK)), size, seed)


def seed_host_generators(seed: int) -> None:
    """Seed the global generators that users' code draws from on the CPU."""
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def seed_generators(seed: int, device: torch.device) -> None:
    seed_host_generators(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


class Examples:
    """A user's dataset as `Samples`. Random draws in its `__getitem__` are seeded by the sample's position."""

    def __init__(self, dataset: Any, seed: int) -> None:
        self._dataset, self._seed = dataset, seed

    def __len__(self) -> int:
        return len(self._dataset)

    def sample(self, position: int) -> Any:
        seed_host_generators(derive_seed(self._seed, "example", position))
        return self._dataset[self.index(position)]

    def index(self, position: int) -> int:
        return shuffled_index(position, len(self), self._seed)[1]


class RunningTotal:
    """Sums a number that each example has over the first samples of a shuffle, however many epochs those span."""

    def __init__(self, examples: Examples, values: np.ndarray) -> None:
        self._examples, self._values = examples, values
        self._whole = int(values.sum())
        self._samples = self._total = 0

    def __call__(self, samples: int) -> int:
        epoch, rest = divmod(samples, len(self._values))
        if not samples - rest <= self._samples <= samples:
            self._samples, self._total = samples - rest, epoch * self._whole
        self._total += int(sum(self._values[self._examples.index(each)] for each in range(self._samples, samples)))
        self._samples = samples
        return self._total


class InOrder(Examples):
    """An evaluation dataset as `Samples`, without shuffling."""

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset, seed=0)

    def index(self, position: int) -> int:
        return position


class Once:
    """One epoch of samples, as a dataset."""

    def __init__(self, samples: Samples) -> None:
        self._samples = samples

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> Any:
        return self._samples.sample(range(len(self))[index])


def check_dataset(dataset: Any, name: str) -> None:
    if isinstance(dataset, str | dict | IterableDataset) or not all(
        hasattr(dataset, m) for m in ("__len__", "__getitem__")
    ):
        raise InputError(f"{name} is a {type(dataset).__name__}; give a list, a Dataset or an iterable of examples")
    if not len(dataset):
        raise InputError(f"{name} is empty; give at least one example")


Collate = Callable[[list[Any]], Any]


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
