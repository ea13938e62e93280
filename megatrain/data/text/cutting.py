"""Where in an epoch's text each sample lies, also in a run whose length has changed.

After a change, what the epoch has left is joined up in its order, and cut again. So no text is repeated or skipped.
The text is counted in labels: label i is the token after token i.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from megatrain.data.samples import permute, shuffled_index
from megatrain.utils.seeds import derive_seed

_PLACES_AT_ONCE = 2**16


class EarlierLength(NamedTuple):
    length: int
    until: int  # the source's samples when the length changed


@dataclass(frozen=True)
class Cutting:
    """One epoch's text, or what is left of it, cut into samples of one length. Only the last may be shorter."""

    epoch: int
    length: int
    labels: int
    seed: int
    rest_of: "tuple[Cutting, int] | None" = None  # an earlier cutting, and how many of its samples were used

    def __len__(self) -> int:
        return -(-self.labels // self.length)

    @property
    def first(self) -> "Cutting":
        return self.rest_of[0].first if self.rest_of else self

    def after(self, used: int, length: int) -> "Cutting":
        labels = self.labels - used * self.length
        return Cutting(self.epoch, length, labels, derive_seed(self.seed, "rest"), (self, used))

    def spans_of(self, place: int) -> list[range]:
        """Return the labels of the sample that comes at this place of the shuffle, as runs in the epoch's text."""
        whole = self.labels // self.length
        index = shuffled_index(self.epoch * whole + place, whole, self.seed)[1] if place < whole else place
        spans: list[range] = []
        for span in self._in_the_epoch(index * self.length, min(self.labels, (index + 1) * self.length)):
            spans.append(range(spans.pop().start, span.stop) if spans and spans[-1].stop == span.start else span)
        return spans

    def _in_the_epoch(self, start: int, stop: int) -> Iterator[range]:
        if self.rest_of is None:
            yield range(start, stop)
            return
        earlier, left = self.rest_of[0], _unused(*self.rest_of)
        while start < stop:
            number, offset = divmod(start, earlier.length)
            size = min(stop - start, earlier.length - offset)
            first = int(left[number]) * earlier.length + offset
            yield from earlier._in_the_epoch(first, first + size)
            start += size


@lru_cache(maxsize=256)
def _unused(cutting: Cutting, used: int) -> np.ndarray:
    """Return the numbers of the samples that come after the first `used` of the shuffle, in the text's order."""
    whole = cutting.labels // cutting.length
    numbers = np.arange(used, len(cutting), dtype=np.min_scalar_type(len(cutting)))
    shuffled = numbers[: max(0, whole - used)]
    for first in range(0, len(shuffled), _PLACES_AT_ONCE):
        part = slice(first, first + _PLACES_AT_ONCE)
        shuffled[part] = permute(shuffled[part], whole, derive_seed(cutting.seed, "order", cutting.epoch))
    numbers.sort()
    return numbers


class _Leg(NamedTuple):
    """The samples of one length."""

    first: int  # the position of its first
    length: int
    rest: Cutting | None  # of the epoch that it begins in
    epoch: int  # its first whole one


class Epochs:
    """Finds each position's sample in a text of so many `labels`. An epoch leaves out less than one sample's."""

    def __init__(self, labels: int, length: int, seed: int, earlier: Sequence[EarlierLength]) -> None:
        self._labels, self._seed = labels, seed
        lengths = [*(each.length for each in earlier), length]
        self._legs = [_Leg(0, lengths[0], None, 0)]
        for (_, first), own in zip(earlier, lengths[1:], strict=True):
            if first == self._legs[-1].first and not self._legs[-1].rest:  # no sample had that length
                self._legs[-1] = self._legs[-1]._replace(length=own)
                continue
            cutting, used = self.find(first)
            rest = cutting.after(used, own) if used or cutting.rest_of else None
            self._legs.append(_Leg(first, own, rest, cutting.epoch + (rest is not None)))

    def find(self, position: int) -> tuple[Cutting, int]:
        """Return the cutting that a position falls in, and its place in that."""
        leg = next(leg for leg in reversed(self._legs) if leg.first <= position)
        place = position - leg.first
        if leg.rest is not None and place < len(leg.rest):
            return leg.rest, place
        epochs, place = divmod(place - len(leg.rest or ()), len(self.whole(0, leg.length)))
        return self.whole(leg.epoch + epochs, leg.length), place

    def whole(self, epoch: int, length: int) -> Cutting:
        return Cutting(epoch, length, self._labels - self._labels % length, self._seed)
