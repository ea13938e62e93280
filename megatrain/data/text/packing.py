"""Splits a corpus into training, validation and test ranges, and packs each into samples of one length."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, chain, islice, pairwise

import numpy as np

from megatrain.config.settings import DataSettings
from megatrain.data.samples import permute
from megatrain.data.text.corpus import Corpus
from megatrain.data.text.cutting import EarlierLength, Epochs
from megatrain.errors import InputError
from megatrain.utils.seeds import derive_seed

SPLIT_NAMES = ("training", "validation", "test")

NO_LABEL = -100  # torch's ignore_index
_DOCUMENTS_AT_ONCE = 2**16  # the shuffle's working arrays then stay in the cache
_Part = tuple[int, tuple[int, int]]  # a run of tokens that a sample takes from, and the span that it takes


@dataclass(frozen=True)
class Split:
    """The training, validation or test part of a corpus, as one run of tokens for each document."""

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
        """Return the number in the corpus, from 0, of the document that a run belongs to."""
        dataset = self.corpus.dataset
        if self.first_sequence is None:
            return int(dataset.document_lengths().argmax())
        return int(np.searchsorted(dataset.document_index, self.first_sequence + run, side="right")) - 1


def parse_split(text: str) -> tuple[float, ...]:
    """Parse `--split` into three shares that add up to 1."""
    try:
        parts = [float(part) for part in re.split("[,/]", text)]
    except ValueError:
        parts = []
    if not 1 <= len(parts) <= 3 or not math.isfinite(sum(parts)) or min(parts) < 0 or parts[0] == 0:
        raise InputError(f"--split {text} must be up to three proportions, the first above 0, such as 90,10,0")
    return tuple(part / sum(parts) for part in [*parts, 0, 0][:3])


def boundaries(shares: tuple[float, ...], count: int) -> list[tuple[int, int]]:
    """Return each split's range. As in Megatron-LM, each boundary is the cumulative share of `count`, rounded."""
    last = max(index for index, share in enumerate(shares) if share)
    ends = [round(total * count) if index < last else count for index, total in enumerate(accumulate(shares))]
    return list(pairwise([0, *ends]))


def split_corpus(corpus: Corpus, split: str) -> list[Split | None]:
    """Split by sequences, as Megatron does, or by tokens if the corpus is one document. A share of 0 gives None."""
    dataset = corpus.dataset
    shares = parse_split(split)
    offsets, lengths, width = dataset.offsets, dataset.lengths, dataset.dtype.itemsize
    if np.count_nonzero(dataset.document_lengths()) == 1 and (np.diff(offsets) // width == lengths[:-1]).all():
        count = int(lengths.sum(dtype=np.int64))
        unit = "tokens"
        ranges = boundaries(shares, count)
        parts = [Split(corpus, offsets[:1] + first * width, np.array([stop - first])) for first, stop in ranges]
    else:
        count = len(dataset)
        unit = "documents"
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


class PackedSamples:
    """Samples of `tokens` and `labels`, with `positions` and `documents` if the settings ask for them.

    For training, each epoch shuffles the documents, cuts whole samples from them and shuffles those. With no seed, for
    validation, the documents keep their order and the last sample is padded, so that every token counts once.
    """

    def __init__(
        self,
        split: Split,
        settings: DataSettings,
        vocab_size: int,
        seed: int | None,
        earlier_lengths: Sequence[EarlierLength] = (),
    ) -> None:
        self._split, self._settings, self._vocab_size, self._seed = split, settings, vocab_size, seed
        self._labels = split.token_count - 1
        self._count, spare = divmod(self._labels, settings.seq_length)
        if seed is None:
            self._count += spare > 0
        elif not self._count:
            raise InputError(
                f"the training split of {split.corpus.name} has {split.token_count:,} tokens, too few for one sample "
                f"of --seq-length {settings.seq_length}; use {self._labels} or less, or more data"
            )
        labels = self._labels if seed is not None else self._count * settings.seq_length
        self._epochs = Epochs(labels, settings.seq_length, seed or 0, earlier_lengths)
        self._layout = lru_cache(maxsize=1)(self._lay_out)

    def __len__(self) -> int:
        return self._count

    @property
    def is_remote(self) -> bool:
        return self._split.corpus.dataset.is_remote

    @property
    def is_one_document(self) -> bool:
        return self._split.first_sequence is None

    def sample(self, position: int) -> dict[str, np.ndarray]:
        return self.samples([position])[0]

    def samples(self, positions: Sequence[int]) -> list[dict[str, np.ndarray]]:
        """Return several samples, whose tokens are all fetched at once."""
        self._split.corpus.dataset.check_unchanged()
        found = [self._passages(position) for position in positions]
        spans = [span for _, passages in found for passage in passages for _, span in passage]
        parts = iter(self._split.corpus.dataset.read(spans))
        return [self._pack([list(islice(parts, len(each))) for each in passages], length) for length, passages in found]

    def excerpts(self, position: int) -> list[tuple[int, int, np.ndarray]]:
        """Return a sample's parts, each as its document's number, its offset in the corpus and its tokens."""
        read = self._split.corpus.dataset.read
        parts = chain(*self._passages(position)[1])
        return [(self._split.document_of(run), span[0], read([span])[0]) for run, span in parts]

    def _passages(self, position: int) -> tuple[int, list[list[_Part]]]:
        """Return a sample's length and its unbroken passages. It has one, unless it is of what another length left."""
        cutting, place = self._epochs.find(position)
        shift = 0
        if self._seed is not None:  # so that the tokens which no whole sample takes are others in each epoch
            shift = derive_seed(self._seed, "shift", cutting.epoch) % (self._labels - cutting.first.labels + 1)
        spans = [(shift + span.start, min(shift + span.stop, self._labels) + 1) for span in cutting.spans_of(place)]
        return cutting.length, [list(self._parts(cutting.epoch, *span)) for span in spans]

    def _parts(self, epoch: int, start: int, stop: int) -> Iterator[_Part]:
        order, ends = self._layout(epoch)
        while start < stop:
            place = int(np.searchsorted(ends, start, side="right"))
            run = int(order[place])
            end = min(int(ends[place]), stop)
            first = self._split.start_of(run) + int(self._split.lengths[run]) - (int(ends[place]) - start)
            yield run, (first, first + end - start)
            start = end

    def _lay_out(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the order of the documents, and where each ends."""
        count = len(self._split.lengths)
        order = np.arange(count, dtype=np.min_scalar_type(count))
        ends = np.empty(count, np.int64)
        for first in range(0, count, _DOCUMENTS_AT_ONCE):
            part = slice(first, first + _DOCUMENTS_AT_ONCE)
            if self._seed is not None:
                order[part] = permute(order[part], count, derive_seed(self._seed, "documents", epoch))
            ends[part] = self._split.lengths[order[part]]
        return order, np.cumsum(ends, out=ends)

    def _pack(self, passages: list[list[np.ndarray]], length: int) -> dict[str, np.ndarray]:
        """Join the passages, each as documents of its own, and pad them to the length."""
        firsts = accumulate(map(len, passages), initial=0)
        each = [self._passage(parts, first) for parts, first in zip(passages, firsts, strict=False)]
        sample = each[0] if len(each) == 1 else {name: np.concatenate([own[name] for own in each]) for name in each[0]}
        if missing := length - len(sample["tokens"]):
            for name, values in sample.items():
                sample[name] = np.pad(values, (0, missing), constant_values=NO_LABEL if name == "labels" else 0)
        return sample

    def _passage(self, parts: list[np.ndarray], first_document: int) -> dict[str, np.ndarray]:
        settings = self._settings
        sizes = [len(part) for part in parts]
        ids = np.concatenate(parts, dtype=np.int64)
        self._split.corpus.check_ids(ids, self._vocab_size)
        documents = np.repeat(first_document + np.arange(len(parts)), sizes)

        sample = {"tokens": ids[:-1], "labels": ids[1:].copy()}
        if settings.eod_mask_loss:
            sample["labels"][documents[:-1] != documents[1:]] = NO_LABEL
        if settings.reset_position_ids:
            sample["positions"] = np.concatenate([np.arange(size) for size in sizes])[:-1]
        if settings.reset_attention_mask:
            sample["documents"] = documents[:-1]
        return sample
