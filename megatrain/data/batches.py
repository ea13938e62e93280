"""Deals each global batch to the ranks as micro-batches. What a global batch holds never depends on the layout."""

from collections.abc import Generator, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from megatrain.contracts import MicroBatch
from megatrain.data.blend import Blend, Draw
from megatrain.data.parallel import map_ahead
from megatrain.data.samples import Collate
from megatrain.distributed import Ranks
from megatrain.seeds import derive_seed


@dataclass(frozen=True)
class Dealer:
    ranks: Ranks
    micro_batch_size: int
    collate: Collate

    def deal(self, blend: Blend, draws: Sequence[Draw], seed: int, first: int = 0) -> Iterator[MicroBatch]:
        """This rank's micro-batches of `draws`, which stand at position `first` of the data. All ranks get as many."""
        size = self.micro_batch_size
        for turn in range(0, len(draws), size * self.ranks.size):
            start = turn + size * self.ranks.rank
            own = draws[start : start + size]
            data = self.collate(blend.load(own or draws[:size]))
            yield MicroBatch(data, data, len(own), derive_seed(seed, "pass", first + start))


def to_device(batch: MicroBatch, device: torch.device) -> MicroBatch:
    return batch if device.type == "cpu" else replace(batch, data=_moved(batch.data, device))


def _moved(data: Any, device: torch.device) -> Any:
    def move(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):  # from pinned memory, so that the copy does not make the host wait for the GPU
            return (leaf.pin_memory() if leaf.is_cpu and device.type == "cuda" else leaf).to(device, non_blocking=True)
        if is_dataclass(leaf) and not isinstance(leaf, type):
            return replace(
                leaf, **{part.name: _moved(getattr(leaf, part.name), device) for part in fields(leaf) if part.init}
            )
        return copy(leaf).to(device) if hasattr(leaf, "to") else leaf  # such as the BatchEncoding of transformers

    return pytree.tree_map(move, data)


class TrainingBatches:
    """The endless stream of this rank's share of each iteration. Its whole state is one cursor for each source.

    Batches are loaded ahead by `processes`, or else by a thread if the samples are `thread_safe`. Those that draw from
    the global generators are not: they would race with dropout. With an `epoch_size`, no batch crosses the end of
    an epoch, so the last of each may be short.
    """

    def __init__(
        self,
        blend: Blend,
        dealer: Dealer,
        global_batch_size: int,
        seed: int,
        processes: int = 0,
        thread_safe: bool = False,
        epoch_size: int | None = None,
    ) -> None:
        self.global_batch_size, self.epoch_size = global_batch_size, epoch_size
        self._blend, self._dealer, self._seed = blend, dealer, seed
        self._processes, self._loads_ahead = processes, processes > 0 or thread_safe
        self._cursors = [0] * len(blend.sources)
        self._loaded: Generator[tuple[list[MicroBatch], list[int]], None, None] | None = None

    def __next__(self) -> list[MicroBatch]:
        if self._loaded is None:
            plans = self._plans(self._cursors)
            on_demand = (self._load(plan) for plan in plans)
            self._loaded = map_ahead(self._load, plans, self._processes) if self._loads_ahead else on_demand
        micro_batches, self._cursors = next(self._loaded)
        return micro_batches

    @property
    def consumed(self) -> int:
        return sum(self._cursors)

    @property
    def epochs_done(self) -> int:
        return self.consumed // self.epoch_size if self.epoch_size else 0

    def state_dict(self) -> dict[str, Any]:
        return {"cursors": self._cursors}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.close()
        self._cursors = list(state["cursors"])

    def close(self) -> None:
        if self._loaded is not None:
            self._loaded.close()
            self._loaded = None

    def _plans(self, cursors: list[int]) -> Iterator[tuple[list[Draw], list[int]]]:
        while True:
            left = self.epoch_size - sum(cursors) % self.epoch_size if self.epoch_size else self.global_batch_size
            draws, cursors = self._blend.draw(cursors, min(left, self.global_batch_size))
            yield draws, cursors

    def _load(self, plan: tuple[list[Draw], list[int]]) -> tuple[list[MicroBatch], list[int]]:
        draws, cursors = plan
        if self._processes:
            torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        return list(self._dealer.deal(self._blend, draws, self._seed, sum(cursors) - len(draws))), cursors


class EvaluationBatches:
    """The same samples at every pass, each once."""

    def __init__(self, blend: Blend, dealer: Dealer, most_samples: int) -> None:
        self._blend, self._dealer, self._draws = blend, dealer, blend.draw_once(most_samples)

    def __len__(self) -> int:
        """In samples, over all ranks."""
        return len(self._draws)

    def __iter__(self) -> Iterator[MicroBatch]:
        batches = self._dealer.deal(self._blend, self._draws, seed=0)
        while True:
            with self._dealer.ranks.together():
                batch = next(batches, None)
            if batch is None:
                return
            yield batch
