"""The contract of anything that batches are drawn from, and its form for a user's own dataset."""

import random
from collections.abc import Callable
from functools import lru_cache
from typing import Any, Protocol

import numpy as np
import torch
from torch.utils.data import IterableDataset

from megatrain.data.permutation import permute
from megatrain.errors import InputError
from megatrain.utils.seeds import derive_seed

_BLOCK = 1024


class Samples(Protocol):
    """An endless sequence in which each stretch of `len` samples, an epoch, has an order of its own."""

    def __len__(self) -> int: ...

    def sample(self, position: int) -> Any: ...


def shuffled_index(position: int, size: int, seed: int) -> tuple[int, int]:
    """The epoch that a position falls in, and the index that the epoch's shuffle puts there."""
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
    """A user's dataset. Whatever its `__getitem__` draws at random is a function of the sample's position."""

    def __init__(self, dataset: Any, seed: int) -> None:
        self._dataset, self._seed = dataset, seed

    def __len__(self) -> int:
        return len(self._dataset)

    def sample(self, position: int) -> Any:
        seed_host_generators(derive_seed(self._seed, "example", position))
        return self._dataset[self.index(position)]

    def index(self, position: int) -> int:
        return shuffled_index(position, len(self), self._seed)[1]


class InOrder(Examples):
    """A dataset to score, in its own order."""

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
