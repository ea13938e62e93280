"""Data of unknown length that can only be read in order. Each rank has a stream of its own, which may end first."""

from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import dataclass, replace
from itertools import count, islice
from typing import Any

from torch import Generator, Tensor
from torch.utils.data import DataLoader, IterableDataset

from megatrain.contracts import MicroBatch
from megatrain.data.batches import BatchSharder
from megatrain.data.samples import checksums, seed_host_generators
from megatrain.errors import InputError
from megatrain.utils import torch_private
from megatrain.utils.seeds import derive_seed

_END = object()


def is_stream(data: Any) -> bool:
    is_unindexed = isinstance(data, Iterable) and not hasattr(data, "__getitem__") and not isinstance(data, set)
    return is_unindexed or isinstance(data, IterableDataset)


@dataclass(frozen=True)
class Stream:
    """An iterable dataset. Its items are examples or, from a `DataLoader`, whole micro-batches."""

    source: Iterable[Any]
    name: str

    @property
    def is_batched(self) -> bool:
        return isinstance(self.source, DataLoader)

    def describe(self) -> str:
        size = self.source.batch_size if isinstance(self.source, DataLoader) else None
        return f"a stream in batches of {size}" if size else "a stream"

    def check_repeats(self) -> None:
        if isinstance(self.source, Iterator):
            raise InputError(f"{self.name} is an iterator, which can be read only once; give an IterableDataset")

    def micro_batches(
        self, sharder: BatchSharder, seed: int, epoch: int = 0, skipped: int = 0, most: int | None = None
    ) -> Iterator[MicroBatch]:
        """Yield this rank's micro-batches of an epoch, after skipping `skipped` items and up to `most`."""
        seed = derive_seed(seed, "stream", epoch, sharder.ranks.rank)
        items = islice(self._items(seed, epoch), most)
        if sum(1 for _ in islice(items, skipped)) < skipped:
            raise InputError(f"{self.name} ends before the {skipped:,} items that the run had read; give the same data")
        size = 1 if self.is_batched else sharder.micro_batch_size
        for first in count(skipped, size):
            if not (own := list(islice(items, size))):
                return
            data = own[0] if self.is_batched else sharder.collate(own)
            yield MicroBatch(data, data, self._rows(data) if self.is_batched else len(own), derive_seed(seed, first))

    def _items(self, seed: int, epoch: int) -> Iterator[Any]:
        for each in (self.source, getattr(self.source, "dataset", None), getattr(self.source, "sampler", None)):
            if set_epoch := getattr(each, "set_epoch", None):
                set_epoch(epoch)
            if isinstance(generator := getattr(each, "generator", None), Generator):
                generator.manual_seed(seed)
        if isinstance(self.source, DataLoader):
            self.source._iterator = None  # persistent workers would carry their last epoch's random state
        seed_host_generators(seed)
        items = iter(self.source)
        for place in count():
            seed_host_generators(derive_seed(seed, "item", place))
            if (item := next(items, _END)) is _END:
                return
            yield item

    def _rows(self, batch: Any) -> int:
        leaves = torch_private.tree_leaves(dict(batch) if hasattr(batch, "keys") else batch)
        if not (sizes := [len(leaf) for leaf in leaves if isinstance(leaf, Tensor) and leaf.dim()]):
            raise InputError(f"a batch of {self.name} holds no tensor with a row for each example; add one")
        return sizes[0]


class Lockstep:
    """Gives all ranks equally many micro-batches. A rank whose stream has ended repeats a batch, with no weight."""

    def __init__(self, own: Iterator[MicroBatch], sharder: BatchSharder) -> None:
        self._own, self._ranks = own, sharder.ranks
        self._ahead: list[MicroBatch] = []
        self._last: MicroBatch | None = None
        self.examples: list[list[int]] = []  # in each rank's batches of the last turn
        self.has_ended = False

    def take(self, passes: int) -> list[MicroBatch]:
        with self._ranks.together():  # one more is read, to know whether this turn is the last
            self._ahead += islice(self._own, passes + 1 - len(self._ahead))
        taken, self._ahead = self._ahead[:passes], self._ahead[passes:]
        self._last = replace(taken[-1], data=copy(taken[-1].data)) if taken else self._last
        reports = self._ranks.gather(([batch.examples for batch in taken], bool(self._ahead), bool(self._last)))
        examples, goes_on, has_filler = zip(*reports, strict=True)
        self.examples = list(examples)
        self.has_ended = not any(goes_on)
        if any(has_filler) and not all(has_filler):
            lender = has_filler.index(True)
            lent = self._ranks.gather(self._last if self._ranks.rank == lender else None)[lender]
            self._last = self._last or lent
        fillers = [self._last] * (max(map(len, examples)) - len(taken))
        return taken + [replace(each, data=copy(each.data), examples=0) for each in fillers if each]


class StreamEvaluation:
    """The micro-batches of an evaluation stream. Each pass yields the same first batches of each rank, or all."""

    fingerprint = "a stream"

    def __init__(self, stream: Stream, sharder: BatchSharder, most_samples: int | None = None) -> None:
        stream.check_repeats()
        self._stream, self._sharder = stream, sharder
        in_an_item = sharder.micro_batch_size if stream.is_batched else 1
        self._most = most_samples and -(-most_samples // (in_an_item * sharder.ranks.size))

    def __iter__(self) -> Iterator[MicroBatch]:
        lockstep = Lockstep(self._stream.micro_batches(self._sharder, seed=0, most=self._most), self._sharder)
        if not (first := lockstep.take(1)):
            raise InputError(f"{self._stream.name} is empty; give at least one example")
        yield from first
        while not lockstep.has_ended:
            yield from lockstep.take(1)


class StreamBatches:
    """`TrainingBatches` for a stream. An epoch ends when all ranks' streams have ended, and the run after `epochs`."""

    has_just_changed = False

    def __init__(
        self, stream: Stream, sharder: BatchSharder, seed: int, passes: int, epochs: int | None, has_epochs: bool
    ) -> None:
        if epochs != 1:
            stream.check_repeats()
        self._stream, self._sharder, self._seed, self._passes, self._epochs = stream, sharder, seed, passes, epochs
        self._has_epochs, self._epoch, self.at_epoch_end = has_epochs, 0, False
        self.consumed = self.global_batch_size = 0
        self._taken = [0] * sharder.ranks.size  # items of this epoch
        self._lockstep: Lockstep | None = None

    def __next__(self) -> list[MicroBatch]:
        if self.at_epoch_end:
            self._epoch += 1
            self._taken = [0] * self._sharder.ranks.size
            self._lockstep = None
        if self._lockstep is None:
            taken = self._taken[self._sharder.ranks.rank]
            own = self._stream.micro_batches(self._sharder, self._seed, self._epoch, taken)
            self._lockstep = Lockstep(own, self._sharder)
        if not (batches := self._lockstep.take(self._passes)):
            raise InputError(f"{self._stream.name} is empty in epoch {self._epoch}; give one that can be read again")
        if not self.consumed:
            self._check_is_divided(batches)
        for rank, examples in enumerate(self._lockstep.examples):
            self._taken[rank] += len(examples) if self._stream.is_batched else sum(examples)
        self.global_batch_size = sum(map(sum, self._lockstep.examples))
        self.consumed = self.consumed + self.global_batch_size
        self.at_epoch_end = self._lockstep.has_ended
        return batches

    def skip_iteration(self) -> None:
        next(self)

    def _check_is_divided(self, batches: list[MicroBatch]) -> None:
        per_rank = self._sharder.ranks.gather(checksums([batch.data for batch in batches if batch.examples]))
        if len(per_rank) > 1 and per_rank[0] and all(own == per_rank[0] for own in per_rank):
            raise InputError(
                f"{self._stream.name} gives every rank the same first examples; each rank reads its own stream, so "
                "divide the data by rank, or pass a Dataset that has a length"
            )

    @property
    def epoch(self) -> int | None:
        return self._epoch if self._has_epochs else None

    @property
    def epochs_done(self) -> int:
        return self._epoch + self.at_epoch_end

    @property
    def is_over(self) -> bool:
        return self._epochs is not None and self.epochs_done >= self._epochs

    def state_dict(self) -> dict[str, Any]:
        place = {"epoch": self._epoch, "has_ended": self.at_epoch_end, "taken": self._taken}
        return {"cursors": [self.consumed], "stream": place}

    def load_state_dict(self, state: dict[str, Any], iteration: int) -> None:
        place = state["stream"]
        ranks = self._sharder.ranks.size
        if len(place["taken"]) != ranks and any(place["taken"]) and not place["has_ended"]:
            raise InputError(
                f"inside an epoch, a stream resumes only on the {len(place['taken'])} ranks that were reading it, and "
                f"there are {ranks}; start as many, or resume a checkpoint from the end of an epoch"
            )
        (self.consumed,), self._epoch, self.at_epoch_end = state["cursors"], place["epoch"], place["has_ended"]
        self._taken = [*place["taken"], *[0] * ranks][:ranks]
        self._lockstep = None

    def close(self) -> None:
        self._lockstep = None
