"""Divides each global batch among the ranks as micro-batches. What a global batch holds never depends on the layout."""

from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from copy import copy
from dataclasses import asdict, dataclass, fields, is_dataclass, replace
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from megatrain.contracts import MicroBatch
from megatrain.data.checksums import Checksums, checksums_of
from megatrain.data.prefetch import map_ahead
from megatrain.data.samples import Collate, shuffled_index
from megatrain.data.schedule import Blend, DataSchedule, Draw, Position, Segment
from megatrain.distributed.ranks import Ranks
from megatrain.utils import torch_private
from megatrain.utils.seeds import derive_seed

_FETCHED_AT_ONCE = 256  # samples, from a bucket


@dataclass(frozen=True)
class BatchSharder:
    ranks: Ranks
    micro_batch_size: int
    collate: Collate
    data_ranks: Ranks | None = None  # those that take different samples, if not all do

    @property
    def data_parallel_ranks(self) -> Ranks:
        return self.data_ranks or self.ranks

    def shard(self, blend: Blend, draws: Sequence[Draw], seed: int, first: int = 0) -> Iterator[MicroBatch]:
        """Yield this rank's micro-batches of `draws`, which start at position `first`. All ranks get equally many."""
        size = self.micro_batch_size
        ranks = self.data_parallel_ranks
        starts = [turn + size * ranks.rank for turn in range(0, len(draws), size * ranks.size)]
        together = max(1, _FETCHED_AT_ONCE // size) if blend.is_remote else 1
        for group in (starts[index : index + together] for index in range(0, len(starts), together)):
            taken = [draws[start : start + size] or draws[:size] for start in group]
            samples = iter(blend.load([draw for own in taken for draw in own]))
            for start, own in zip(group, taken, strict=True):
                data = self.collate(list(islice(samples, len(own))))
                examples = len(own) if start < len(draws) else 0
                yield MicroBatch(data, data, examples, derive_seed(seed, "pass", first + start))


def in_global_order(per_rank: Sequence[Sequence[Any]]) -> list[Any]:
    """Interleave the ranks' results, one for each micro-batch, back into the order of the data."""
    return [own[turn] for turn in range(max(map(len, per_rank))) for own in per_rank if turn < len(own)]


def to_device(batch: MicroBatch, device: torch.device) -> MicroBatch:
    return batch if device.type == "cpu" else replace(batch, data=_moved(batch.data, device))


def _pinned(leaf: Any) -> Any:
    """Pin a CPU tensor, so that copying it does not make the host wait for the GPU."""
    return leaf.pin_memory() if isinstance(leaf, Tensor) and leaf.is_cpu else leaf


def _moved(data: Any, device: torch.device) -> Any:
    def move(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return (_pinned(leaf) if device.type == "cuda" else leaf).to(device, non_blocking=device.type == "cuda")
        if is_dataclass(leaf) and not isinstance(leaf, type):
            parts = {part.name: _moved(getattr(leaf, part.name), device) for part in fields(leaf) if part.init}
            return replace(leaf, **parts)
        return copy(leaf).to(device) if hasattr(leaf, "to") else leaf  # such as the BatchEncoding of transformers

    return torch_private.tree_map(move, data)


class TrainingBatches:
    """An endless iterator over this rank's micro-batches for each iteration.

    Batches are loaded ahead by `processes`, or else by a thread if the samples are `thread_safe`. Those that draw from
    the global generators are not: they would race with dropout.
    """

    def __init__(
        self,
        data_schedule: DataSchedule,
        sharder: BatchSharder,
        seed: int,
        processes: int = 0,
        thread_safe: bool = False,
    ) -> None:
        self.epoch_size = data_schedule.epoch_size
        self.is_over = False
        self._data_schedule, self._sharder, self._seed = data_schedule, sharder, seed
        self._processes = processes
        self._loads_ahead = processes > 0 or thread_safe
        self._position = Position(0, data_schedule.padded([]))
        self._began_at = 0  # the samples before the last iteration
        self._loaded: Generator[tuple[list[MicroBatch], Position], None, None] | None = None

    def __next__(self) -> list[MicroBatch]:
        if self._loaded is None:
            plans = self._data_schedule.walk(self._position)
            on_demand = (self._load(plan) for plan in plans)
            self._loaded = map_ahead(self._load, plans, self._processes) if self._loads_ahead else on_demand
        self._began_at = self.consumed
        micro_batches, self._position = next(self._loaded)
        return micro_batches

    def coming_draws(self) -> list[Draw]:
        """Return the next iteration's draws, on all ranks together."""
        return next(self._data_schedule.walk(self._position))[0]

    def skip_iteration(self) -> None:
        """Use up an iteration's samples without loading them."""
        self.close()
        self._began_at = self.consumed
        _, self._position = next(self._data_schedule.walk(self._position))

    @property
    def global_batch_size(self) -> int:
        return self._data_schedule.segment_of(self._position.iteration).batch_size(self._began_at)

    @property
    def has_just_changed(self) -> bool:
        """Whether the last iteration was the first with its batch size and blend."""
        return self._data_schedule.segment_of(self._position.iteration).after == self._position.iteration - 1

    @property
    def consumed(self) -> int:
        return sum(self._position.cursors)

    @property
    def epochs_done(self) -> int:
        return self.consumed // self.epoch_size if self.epoch_size else 0

    @property
    def epoch(self) -> int | None:
        """The epoch that the last iteration belonged to, or None if epochs are not counted."""
        return max(0, self.consumed - 1) // self.epoch_size if self.epoch_size else None

    @property
    def at_epoch_end(self) -> bool:
        return self.epoch_size is not None and self.consumed % self.epoch_size == 0

    def state_dict(self) -> dict[str, Any]:
        segments = [asdict(segment) for segment in self._data_schedule.segments]
        return {"cursors": self._position.cursors, "legs": segments}

    def load_state_dict(self, state: dict[str, Any], iteration: int) -> None:
        self.close()
        self._position = Position(iteration, state["cursors"])
        earlier = [Segment(**segment) for segment in state["legs"]]
        self._data_schedule = self._data_schedule.following(earlier, self._position)

    def close(self) -> None:
        if self._loaded is not None:
            self._loaded.close()
            self._loaded = None

    def _load(self, plan: tuple[list[Draw], Position]) -> tuple[list[MicroBatch], Position]:
        draws, end = plan
        if self._processes:
            torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
        batches = list(self._sharder.shard(self._data_schedule.blend, draws, self._seed, sum(end.cursors) - len(draws)))
        if (device := self._sharder.ranks.device).type == "cuda" and not self._processes:  # a fork can't use CUDA
            with torch.cuda.device(device):
                batches = [replace(batch, data=torch_private.tree_map(_pinned, batch.data)) for batch in batches]
        return batches, end


class EvaluationBatches:
    """The micro-batches of an evaluation set. Each pass yields the same samples, once each."""

    def __init__(self, blend: Blend, sharder: BatchSharder, most_samples: int) -> None:
        self._blend = blend
        self._sharder = sharder
        self._draws = blend.draw_once(most_samples)

    def __len__(self) -> int:
        """Return the number of samples over all ranks."""
        return len(self._draws)

    @property
    def fingerprint(self) -> int | str:
        """The number of samples from each source. Losses are comparable only if it is the same."""
        counts = Counter(source for source, _ in self._draws)
        return len(self) if list(counts) == [0] else str(sorted(counts.items()))

    def checksums(self, before: Checksums | None) -> Checksums:
        """Return the checksums of the samples. Those in a bucket are fetched together, and so have none."""
        size = 0 if self._blend.is_remote else len(self)
        return checksums_of(lambda index: self._blend.load([self._draws[index]]), size, before)

    def by_corpus(self) -> dict[str, "EvaluationBatches"]:
        """Return the same samples as a set for each named source that has any, or else all under no name."""
        parts = {name: copy(self) for name in self._blend.names}
        for number, part in enumerate(parts.values()):
            part._draws = [draw for draw in self._draws if draw[0] == number]
        return {name: part for name, part in parts.items() if part._draws} or {"": self}

    def total(self, measure: Callable[[Any], Sequence[float]]) -> list[float]:
        """Return the sums of a measure over the samples. All ranks call this, and divide the work."""
        ranks = self._sharder.ranks
        own = self._draws[ranks.rank :: ranks.size]
        with ranks.together():
            groups = (own[first : first + _FETCHED_AT_ONCE] for first in range(0, len(own), _FETCHED_AT_ONCE))
            rows = [measure(sample) for group in groups for sample in self._blend.load(group)]
        by_rank = ranks.gather([sum(column) for column in zip(*rows, strict=True)])
        return [sum(column) for column in zip(*filter(None, by_rank), strict=True)]

    def in_text_order(self) -> Iterator[tuple[Any, bool]]:
        """Yield held-out samples of packed text as they lie in their corpora, each with whether it follows the last."""
        sizes = [len(source) for source in self._blend.sources]
        places = {draw: (draw[0], shuffled_index(draw[1], sizes[draw[0]], 0)[1]) for draw in self._draws}
        draws, taken = sorted(places, key=places.__getitem__), set(places.values())
        for group in (draws[first : first + _FETCHED_AT_ONCE] for first in range(0, len(draws), _FETCHED_AT_ONCE)):
            for draw, sample in zip(group, self._blend.load(group), strict=True):
                yield sample, (draw[0], places[draw][1] - 1) in taken

    def __iter__(self) -> Iterator[MicroBatch]:
        batches = self._sharder.shard(self._blend, self._draws, seed=0)
        while True:
            with self._sharder.ranks.together():
                batch = next(batches, None)
            if batch is None:
                return
            yield batch
