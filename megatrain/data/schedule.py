"""Blends the data sources by weight, and decides which samples each iteration draws."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from megatrain.config.settings import TrainingSettings
from megatrain.data.samples import Samples

Draw = tuple[int, int]  # which source, and which of its positions


@dataclass(frozen=True)
class Blend:
    sources: Sequence[Samples]
    weights: Sequence[float]
    names: Sequence[str] = ()  # of corpora that are also scored apart

    @property
    def shares(self) -> np.ndarray:
        return np.array(self.weights, np.float64) / sum(self.weights)

    def draw(self, cursors: Sequence[int], count: int, since: Sequence[int] | int = 0) -> tuple[list[Draw], list[int]]:
        """Return the next `count` draws and the new cursors. `cursors` counts the samples taken from each source.

        Megatron's rule: each sample comes from the source that is furthest behind its share, the first on a tie.
        Shares are counted from the cursors `since`.
        """
        if len(self.sources) == 1:
            return [(0, cursors[0] + step) for step in range(count)], [cursors[0] + count]
        taken = np.array(cursors, np.int64)
        start = np.array(since, np.int64)
        shares = self.shares
        draws = []
        unused = np.where(shares > 0, 0, -np.inf)
        done = int((taken - start).sum())
        for index in range(done, done + count):
            source = int(np.argmax(shares * max(index, 1) - (taken - start) + unused))
            draws.append((source, int(taken[source])))
            taken[source] += 1
        return draws, taken.tolist()

    def draw_once(self, most: int) -> list[Draw]:
        """Return each source's share of `most` draws, for evaluation. A smaller source gives all its samples, once."""
        _, wanted = self.draw([0] * len(self.sources), most)
        counts = [min(wanted[source], len(samples)) for source, samples in enumerate(self.sources)]
        return [(source, position) for source, count in enumerate(counts) for position in range(count)]

    @property
    def is_remote(self) -> bool:
        return any(getattr(source, "is_remote", False) for source in self.sources)

    def load(self, draws: Sequence[Draw]) -> list[Any]:
        """Return the samples. A source that `is_remote` is asked for all its `samples` at once."""
        fetched: dict[Draw, Any] = {}
        source: Any
        for number, source in enumerate(self.sources):
            if getattr(source, "is_remote", False) and (own := [draw for draw in draws if draw[0] == number]):
                fetched |= zip(own, source.samples([position for _, position in own]), strict=True)
        return [fetched[draw] if draw in fetched else self.sources[draw[0]].sample(draw[1]) for draw in draws]


@dataclass(frozen=True)
class Position:
    iteration: int
    cursors: list[int]  # how many samples each source has supplied


@dataclass(frozen=True)
class Segment:
    """A range of iterations with one batch size (or batch-size ramp-up) and one blend."""

    after: int  # the iteration before its first
    global_batch_size: int
    shares: list[float]
    blended_from: list[int]  # the cursors when these shares were set: what came before is not made up for
    ramp: list[int] = field(default_factory=list)  # Megatron's three: a start, an increment, and samples to grow over

    def batch_size(self, consumed: int) -> int:
        """Return the global batch size of the iteration that follows `consumed` samples."""
        if not self.ramp:
            return self.global_batch_size
        start, increment, samples = self.ramp
        rises = (self.global_batch_size - start) // increment
        return start + increment * min(rises, consumed * rises // samples)

    def samples_in(self, iterations: int, consumed: int = 0) -> int:
        """Return the number of samples after so many more `iterations`."""
        while iterations and (size := self.batch_size(consumed)) < self.global_batch_size:
            consumed, iterations = consumed + size, iterations - 1
        return consumed + iterations * self.global_batch_size

    def has_sizes(self, global_batch_size: int, ramp: Sequence[int]) -> bool:
        return (self.global_batch_size, self.ramp) == (global_batch_size, list(ramp))

    def has_shares(self, shares: Sequence[float]) -> bool:
        pairs = zip(self.shares, shares, strict=False)
        return len(self.shares) == len(shares) and all(abs(own - other) <= 1e-9 for own, other in pairs)


@dataclass(frozen=True)
class DataSchedule:
    """Maps iterations to samples. Each source continues from its cursor, so no change repeats or loses a sample.

    With an `epoch_size`, no batch crosses the end of an epoch, so the last of each may be short.
    """

    blend: Blend
    segments: Sequence[Segment]
    epoch_size: int | None

    @classmethod
    def straight(
        cls, blend: Blend, global_batch_size: int, epoch_size: int | None = None, ramp: Sequence[int] = ()
    ) -> "DataSchedule":
        segment = Segment(0, global_batch_size, blend.shares.tolist(), [0] * len(blend.sources), list(ramp))
        return cls(blend, [segment], epoch_size)

    def following(self, earlier: Sequence[Segment], position: Position) -> "DataSchedule":
        """Return a schedule of the run's `earlier` segments, and of this batch size and blend from `position` on."""
        wanted = self.segments[-1]
        if earlier[-1].has_sizes(wanted.global_batch_size, wanted.ramp) and earlier[-1].has_shares(wanted.shares):
            return replace(self, segments=earlier)
        past = [segment for segment in earlier if segment.after < position.iteration]
        start = past[-1].blended_from if past and past[-1].has_shares(wanted.shares) else position.cursors
        coming = replace(wanted, after=position.iteration, blended_from=self.padded(start))
        return replace(self, segments=[*past, coming])

    def segment_of(self, iteration: int) -> Segment:
        return next((segment for segment in reversed(self.segments) if segment.after < iteration), self.segments[0])

    def padded(self, cursors: Sequence[int]) -> list[int]:
        """Return the cursors with a 0 for each source that was added later."""
        return [*cursors, *[0] * (len(self.blend.sources) - len(cursors))]

    def samples_by_the_end(self, position: Position, last: int) -> list[float]:
        """Return the samples of each source after iteration `last`, with the newest segment from `position` on."""
        segment, cursors = self.segments[-1], self.padded(position.cursors)
        total = segment.samples_in(max(0, last - position.iteration), sum(cursors))
        if self.epoch_size:  # the last batch of each epoch may be short
            epochs, rest = divmod(max(last, position.iteration), -(-self.epoch_size // segment.global_batch_size))
            total = epochs * self.epoch_size + rest * segment.global_batch_size
        return [taken + share * (total - sum(cursors)) for taken, share in zip(cursors, segment.shares, strict=True)]

    def walk(self, position: Position) -> Iterator[tuple[list[Draw], Position]]:
        """Yield the draws of each iteration after `position`, with the position that follows them."""
        while True:
            segment = self.segment_of(position.iteration + 1)
            cursors = self.padded(position.cursors)
            count = segment.batch_size(sum(cursors))
            known = len(segment.shares)
            if self.epoch_size:
                count = min(count, self.epoch_size - sum(cursors) % self.epoch_size)
            blend = Blend(self.blend.sources[:known], segment.shares)
            draws, ends = blend.draw(cursors[:known], count, segment.blended_from)
            position = Position(position.iteration + 1, self.padded(ends))
            yield draws, position


def samples_in_run(training: TrainingSettings) -> int:
    whole_run = Segment(0, training.global_batch_size, [], [], list(training.rampup_batch_size))
    return whole_run.samples_in(training.train_iters)
