"""Cuts a corpus into contiguous training, validation and test ranges."""

import math
import re
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from megatrain.data.text.corpus import Corpus
from megatrain.errors import InputError

SPLIT_NAMES = ("training", "validation", "test")


@dataclass(frozen=True)
class Split:
    """Runs of tokens in a corpus: one for each document."""

    corpus: Corpus
    offsets: np.ndarray  # in bytes; these two may be views of the index
    lengths: np.ndarray
    first_sequence: int | None = None  # in the corpus; None if the corpus is one long document

    @property
    def token_count(self) -> int:
        return int(self.lengths.sum(dtype=np.int64))

    def start_of(self, run: int) -> int:
        return int(self.offsets[run]) // self.corpus.dataset.dtype.itemsize

    def document_of(self, run: int) -> int:
        """The number in the corpus, from 0, of the document that a run belongs to."""
        dataset = self.corpus.dataset
        if self.first_sequence is None:
            return int(dataset.document_lengths().argmax())
        return int(np.searchsorted(dataset.document_index, self.first_sequence + run, side="right")) - 1


def parse_split(text: str) -> tuple[float, ...]:
    """Three shares that add up to 1."""
    try:
        parts = [float(part) for part in re.split("[,/]", text)]
    except ValueError:
        parts = []
    if not 1 <= len(parts) <= 3 or not math.isfinite(sum(parts)) or min(parts) < 0 or parts[0] == 0:
        raise InputError(f"--split {text} must be up to three proportions, the first above 0, such as 90,10,0")
    return tuple(part / sum(parts) for part in [*parts, 0, 0][:3])


def boundaries(shares: tuple[float, ...], count: int) -> list[tuple[int, int]]:
    """Megatron-LM's rule: each boundary is the cumulative share of `count`, rounded."""
    last = max(index for index, share in enumerate(shares) if share)
    ends = [round(total * count) if index < last else count for index, total in enumerate(accumulate(shares))]
    return list(pairwise([0, *ends]))


def split_corpus(corpus: Corpus, split: str) -> list[Split | None]:
    """By sequences, as Megatron does, or by tokens if the corpus is one long document. A share of 0 gives None."""
    dataset, shares = corpus.dataset, parse_split(split)
    offsets, lengths, width = dataset.offsets, dataset.lengths, dataset.dtype.itemsize
    if np.count_nonzero(dataset.document_lengths()) == 1 and (np.diff(offsets) // width == lengths[:-1]).all():
        count, unit = int(lengths.sum(dtype=np.int64)), "tokens"
        ranges = boundaries(shares, count)
        parts = [Split(corpus, offsets[:1] + first * width, np.array([stop - first])) for first, stop in ranges]
    else:
        count, unit = len(dataset), "documents"
        ranges = boundaries(shares, count)
        parts = [Split(corpus, offsets[first:stop], lengths[first:stop], first) for first, stop in ranges]

    for name, share, part in zip(SPLIT_NAMES, shares, parts, strict=True):
        if share and part.token_count < 2:  # a sample needs a token and its successor
            raise InputError(
                f"--split {split} leaves the {name} split of {corpus.name} empty, since it has only {count:,} {unit}; "
                f"try --split {_workable(count, shares)}, or make more documents of plain text with --document-unit"
            )
    return [part if share else None for share, part in zip(shares, parts, strict=True)]


def _workable(count: int, shares: tuple[float, ...]) -> str:
    held_out = [max(1, count // 10) if share else 0 for share in shares[1:]]
    if count <= sum(held_out):
        return "1,1,0" if count == 2 else "1,0,0"
    return ",".join(map(str, [count - sum(held_out), *held_out]))
