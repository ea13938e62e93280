"""Megatron's indexed dataset: token ids end to end in `.bin`, and where each sequence lies in `.idx`."""

import os
import struct
from array import array
from collections.abc import Iterator
from pathlib import Path
from types import TracebackType
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from megatrain.errors import InputError
from megatrain.files import sync

_MAGIC = b"MMIDIDX\x00\x00"
_OLD_MAGIC = b"TNTIDX\x00\x00"
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, sequences, documents + 1
# Codes 6 and 7 are floats, whose width differs between projects.
_DTYPES = {code: np.dtype(name) for code, name in {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}.items()}
LONGEST_SEQUENCE = 2**31 - 1


def dtype_for(vocab_size: int) -> np.dtype:
    """The type that Megatron's writers choose."""
    return _DTYPES[8 if vocab_size < 65500 else 4]


def pair_of(prefix: str | Path) -> tuple[Path, Path]:
    return Path(f"{prefix}.bin"), Path(f"{prefix}.idx")


class IndexedDataset:
    """A memory-mapped pair whose index has been checked against its `.bin`."""

    def __init__(self, prefix: str | Path) -> None:
        self.bin_path, self.idx_path = pair_of(prefix)
        index, content = _map(self.idx_path), _map(self.bin_path)
        self.dtype, sequences, entries = self._read_header(index)

        ends = np.cumsum([_HEADER.size, 4 * sequences, 8 * sequences, 8 * entries]).tolist()
        self.lengths = index[ends[0] : ends[1]].view("<i4")
        self.offsets = index[ends[1] : ends[2]].view("<i8")  # in bytes
        self.document_index = index[ends[2] : ends[3]].view("<i8")
        self.modes = index[ends[3] :].view("i1")  # empty, or one for each sequence of a multimodal dataset
        self.tokens = content[: len(content) - len(content) % self.dtype.itemsize].view(self.dtype)
        self._check_index(len(content))

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, sequence: int) -> np.ndarray:
        start = int(self.offsets[sequence]) // self.dtype.itemsize
        return self.tokens[start : start + int(self.lengths[sequence])]

    @property
    def document_count(self) -> int:
        return len(self.document_index) - 1

    def documents(self) -> Iterator[list[np.ndarray]]:
        """Each document as its sequences."""
        for first, stop in zip(self.document_index[:-1], self.document_index[1:], strict=True):
            yield [self[sequence] for sequence in range(first, stop)]

    def document_lengths(self) -> np.ndarray:
        return np.diff(np.concatenate([[0], np.cumsum(self.lengths, dtype=np.int64)])[self.document_index])

    def _read_header(self, index: np.ndarray) -> tuple[np.dtype, int, int]:
        header = index[: _HEADER.size].tobytes()
        if header.startswith(_OLD_MAGIC):
            raise InputError(f"{self.idx_path} has Megatron's old lazy or cached layout (TNTIDX); rebuild it as mmap")
        if not header.startswith(_MAGIC) or len(header) < _HEADER.size:
            raise self._damaged("it does not start with the header of a Megatron index")
        _, version, code, sequences, entries = _HEADER.unpack(header)
        if version != 1:
            raise self._damaged(f"its version is {version}, and only 1 exists")
        if code not in _DTYPES:
            raise self._damaged(f"its dtype code {code} is not a type of whole numbers")
        size = _HEADER.size + 12 * sequences + 8 * entries
        if len(index) not in (size, size + sequences):
            raise self._damaged(f"it has {len(index):,} bytes where its header implies {size:,}")
        return _DTYPES[code], sequences, entries

    def _check_index(self, bin_size: int) -> None:
        bounds, width = self.document_index, self.dtype.itemsize
        if len(bounds) == 0 or bounds[0] != 0 or bounds[-1] != len(self) or (bounds[1:] < bounds[:-1]).any():
            raise self._damaged(f"its document index does not rise from 0 to its {len(self):,} sequences")
        room = bin_size - self.lengths.astype(np.int64) * width
        wrong = (self.lengths < 0) | (self.offsets < 0) | (self.offsets > room) | (self.offsets % width != 0)
        if wrong.any():
            raise self._damaged(f"sequence {wrong.argmax():,} lies outside the {bin_size:,} bytes of {self.bin_path}")

    def _damaged(self, how: str) -> InputError:
        return InputError(f"{self.idx_path} is damaged: {how}; copy the pair again, or rebuild it with `preprocess`")


def _map(path: Path) -> np.ndarray:
    try:
        # A plain array over the map: slicing np.memmap itself is several times slower.
        return np.asarray(np.memmap(path, mode="r")) if path.stat().st_size else np.empty(0, np.uint8)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; an indexed dataset needs both its .bin and its .idx") from None


class IndexedWriter:
    """Streams tokens into a pair, which appears under its name only when the `with` block succeeds."""

    def __init__(self, prefix: str | Path, dtype: DTypeLike) -> None:
        self._dtype = np.dtype(dtype)
        self._paths = pair_of(prefix)
        self._drafts = [path.with_name(f".{path.name}.{os.getpid()}.tmp") for path in self._paths]
        self._lengths, self._document_index = array("q"), array("q", [0])
        self._open_length = 0

    def __enter__(self) -> Self:
        self._bin = self._drafts[0].open("wb")
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        try:
            self._bin.close()
            if kind is None:
                self._publish()
        finally:
            for draft in self._drafts:
                draft.unlink(missing_ok=True)

    def extend(self, tokens: ArrayLike) -> None:
        """Add tokens to the open sequence. One that outgrows the index's 32 bits goes on in the next."""
        tokens = np.asarray(tokens, self._dtype)
        if self._open_length + len(tokens) > LONGEST_SEQUENCE:
            self.end_sequence()
        self._bin.write(tokens.tobytes())
        self._open_length += len(tokens)

    def end_sequence(self) -> None:
        self._lengths.append(self._open_length)
        self._open_length = 0

    def end_document(self) -> None:
        """A document with no tokens owns no sequence, as in Megatron-LM."""
        if self._open_length:
            self.end_sequence()
        self._document_index.append(len(self._lengths))

    def add_document(self, *sequences: ArrayLike) -> None:
        for sequence in sequences:
            self.extend(sequence)
            self.end_sequence()
        self.end_document()

    def _publish(self) -> None:
        write_index(self._drafts[1], self._dtype, self._lengths, self._document_index)
        for draft in self._drafts:
            sync(draft)
        # The index goes first and comes back last, so an old one never describes the new tokens.
        self._paths[1].unlink(missing_ok=True)
        for draft, path in zip(self._drafts, self._paths, strict=True):
            draft.replace(path)


def write_index(path: Path, dtype: np.dtype, lengths: ArrayLike, document_index: ArrayLike) -> None:
    """The index of sequences that lie end to end."""
    lengths, document_index = np.asarray(lengths, "<i8"), np.asarray(document_index, "<i8")
    code = next(code for code, known in _DTYPES.items() if known == dtype)
    with path.open("wb") as file:
        file.write(_HEADER.pack(_MAGIC, 1, code, len(lengths), len(document_index)))
        lengths.astype("<i4").tofile(file)
        ((np.cumsum(lengths) - lengths) * dtype.itemsize).tofile(file)
        document_index.tofile(file)
