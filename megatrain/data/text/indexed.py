"""Megatron's indexed dataset: token ids end to end in `.bin`, and where each sequence lies in `.idx`."""

import os
import struct
import tempfile
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from types import TracebackType
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from megatrain.errors import InputError
from megatrain.storage.paths import path_of
from megatrain.storage.watching import WatchedFile
from megatrain.utils.files import sync

_MAGIC = b"MMIDIDX\x00\x00"
_OLD_MAGIC = b"TNTIDX\x00\x00"
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, sequences, documents + 1
# Codes 6 and 7 are floats, whose width differs between projects.
_DTYPES = {code: np.dtype(name) for code, name in {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}.items()}
LONGEST_SEQUENCE = 2**31 - 1
_AT_ONCE = 2**16  # entries of an index, so that no working copy is as large as it


def dtype_for(vocab_size: int) -> np.dtype:
    """Return the token dtype that Megatron's writers choose for this vocabulary."""
    return _DTYPES[8 if vocab_size < 65500 else 4]


def pair_of(prefix: str | Path) -> tuple[Path, Path]:
    return path_of(f"{prefix}.bin"), path_of(f"{prefix}.idx")


class Index:
    """A memory-mapped `.idx`, which is checked against the size of its `.bin`. `local` is its file on this host."""

    def __init__(self, prefix: str | Path, local: Path, bin_size: int) -> None:
        self.bin_path, self.idx_path = pair_of(prefix)
        self.local_index = local
        index = _map(local)
        self.dtype, sequences, entries = self._read_header(index)

        ends = np.cumsum([_HEADER.size, 4 * sequences, 8 * sequences, 8 * entries]).tolist()
        self.lengths = index[ends[0] : ends[1]].view("<i4")
        self.offsets = index[ends[1] : ends[2]].view("<i8")  # in bytes
        self.document_index = index[ends[2] : ends[3]].view("<i8")
        self.modes = index[ends[3] :].view("i1")  # empty, or one for each sequence of a multimodal dataset
        self.token_count = bin_size // self.dtype.itemsize
        self._check_index(bin_size)

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def document_count(self) -> int:
        return len(self.document_index) - 1

    def document_lengths(self) -> np.ndarray:
        lengths = np.empty(self.document_count, np.int64)
        for first in range(0, len(lengths), _AT_ONCE):
            bounds = self.document_index[first : first + _AT_ONCE + 1]
            ends = np.concatenate([[0], np.cumsum(self.lengths[bounds[0] : bounds[-1]], dtype=np.int64)])
            lengths[first : first + _AT_ONCE] = np.diff(ends[bounds - bounds[0]])
        return lengths

    def _read_header(self, index: np.ndarray) -> tuple[np.dtype, int, int]:
        header = index[: _HEADER.size].tobytes()
        if header.startswith(_OLD_MAGIC):
            raise InputError(f"{self.idx_path} has Megatron's old lazy or cached layout (TNTIDX); rebuild it as mmap")
        if not header.startswith(_MAGIC) or len(header) < _HEADER.size:
            raise self._damaged("it does not start with the header of a Megatron index")
        _, version, code, sequences, entries = _HEADER.unpack(header)
        if version != 1:
            raise self._damaged(f"it has format version {version}, and this megatrain reads only 1")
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
        for first in range(0, len(self), _AT_ONCE):
            lengths, offsets = self.lengths[first : first + _AT_ONCE], self.offsets[first : first + _AT_ONCE]
            room = bin_size - lengths.astype(np.int64) * width
            if (wrong := (lengths < 0) | (offsets < 0) | (offsets > room) | (offsets % width != 0)).any():
                place = f"sequence {first + wrong.argmax():,}"
                raise self._damaged(f"{place} lies outside the {bin_size:,} bytes of {self.bin_path}")

    def _damaged(self, how: str) -> InputError:
        return InputError(f"{self.idx_path} is damaged: {how}; copy the pair again, or rebuild it with `preprocess`")


class IndexedDataset(Index):
    """A `.bin` and `.idx` pair on this host."""

    is_remote = False

    def __init__(self, prefix: str | Path) -> None:
        tokens, index = pair_of(prefix)
        self._watched = [_watch(tokens), _watch(index)]
        content = _map(tokens)
        super().__init__(prefix, index, len(content))
        self.tokens = content[: self.token_count * self.dtype.itemsize].view(self.dtype)

    def __getitem__(self, sequence: int) -> np.ndarray:
        start = int(self.offsets[sequence]) // self.dtype.itemsize
        return self.read([(start, start + int(self.lengths[sequence]))])[0]

    def read(self, spans: Sequence[tuple[int, int]]) -> list[np.ndarray]:
        """Return the tokens of each span, which is a start and a stop."""
        self.check_unchanged()  # reading a map of a file that has shrunk kills the process
        found = [self.tokens[first:stop].copy() for first, stop in spans]
        self.check_unchanged()
        return found

    def check_unchanged(self) -> None:
        """Raise if a memory-mapped file has been rewritten in place."""
        for file in self._watched:
            file.check()

    def seal(self) -> list[int]:
        """Return the checksums of the local files, by which any later change to them is judged."""
        return [file.seal() for file in self._watched]

    def documents(self) -> Iterator[list[np.ndarray]]:
        """Yield each document as a list of its sequences."""
        for first, stop in zip(self.document_index[:-1], self.document_index[1:], strict=True):
            yield [self[sequence] for sequence in range(first, stop)]


@contextmanager
def _needed(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; an indexed dataset needs both its .bin and its .idx") from None


def _watch(path: Path) -> WatchedFile:
    with _needed(path):
        return WatchedFile(path, is_mapped=True)


def _map(path: Path) -> np.ndarray:
    with _needed(path):
        # A plain array over the map: slicing np.memmap itself is several times slower.
        return np.asarray(np.memmap(path, mode="r")) if path.stat().st_size else np.empty(0, np.uint8)


class _Spool:
    """An append-only list of integers, kept in a temporary file so that its length costs no memory."""

    def __init__(self, folder: Path) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (see close)
        self.length = 0

    def extend(self, values: list[int]) -> None:
        self._file.write(array("q", values))
        self.length += len(values)

    def chunks(self) -> Iterator[np.ndarray]:
        self._file.seek(0)
        while content := self._file.read(8 * _AT_ONCE):
            yield np.frombuffer(content, np.int64)

    def close(self) -> None:
        with suppress(OSError):  # what it could not write is no longer needed
            self._file.close()


class IndexedWriter:
    """Streams tokens into a `.bin` and `.idx` pair, which appears only when the `with` block succeeds."""

    def __init__(self, prefix: str | Path, dtype: DTypeLike, drafts_in: Path | None = None) -> None:
        self._dtype = np.dtype(dtype)
        self._paths = pair_of(prefix)
        self._drafts = [(drafts_in or path.parent) / f".{path.name}.{os.getpid()}.tmp" for path in self._paths]
        self._open_length = 0

    def __enter__(self) -> Self:
        self._lengths, self._document_index = _Spool(self._paths[1].parent), _Spool(self._paths[1].parent)
        self._document_index.extend([0])
        self._bin = self._drafts[0].open("wb")
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        try:
            self._bin.close()
            if kind is None:
                self._publish()
        finally:
            self._lengths.close()
            self._document_index.close()
            for draft in self._drafts:
                draft.unlink(missing_ok=True)

    def extend(self, tokens: ArrayLike) -> None:
        """Add tokens to the open sequence. One that outgrows the index's 32 bits goes on in the next."""
        tokens = np.asarray(tokens, self._dtype)
        if self._open_length + len(tokens) > LONGEST_SEQUENCE:
            self.end_sequence()
        self._bin.write(tokens.tobytes())
        self._open_length += len(tokens)

    def extend_documents(self, tokens: np.ndarray, ends: list[int]) -> None:
        """Add tokens, and end a document at each of the offsets in `ends`."""
        first, last = (ends[0], ends[-1]) if ends else (0, 0)
        if ends:
            self.extend(tokens[:first])
            self.end_document()
            self._bin.write(tokens[first:last].astype(self._dtype).tobytes())
            lengths = np.diff(ends)
            self._document_index.extend((self._lengths.length + np.cumsum(lengths > 0)).tolist())
            self._lengths.extend(lengths[lengths > 0].tolist())
        self.extend(tokens[last:])

    def end_sequence(self) -> None:
        self._lengths.extend([self._open_length])
        self._open_length = 0

    def end_document(self) -> None:
        """Close the open document. An empty one has no sequence, as in Megatron-LM."""
        if self._open_length:
            self.end_sequence()
        self._document_index.extend([self._lengths.length])

    def add_document(self, *sequences: ArrayLike) -> None:
        for sequence in sequences:
            self.extend(sequence)
            self.end_sequence()
        self.end_document()

    def _publish(self) -> None:
        self._write_index()
        for draft in self._drafts:
            sync(draft)
        # The index goes first and comes back last, so an old one never describes the new tokens.
        self._paths[1].unlink(missing_ok=True)
        for draft, path in zip(self._drafts, self._paths, strict=True):
            draft.replace(path)

    def _write_index(self) -> None:
        with self._drafts[1].open("wb") as file:
            file.write(index_header(self._dtype, self._lengths.length, self._document_index.length))
            file.writelines(lengths.astype("<i4").tobytes() for lengths in self._lengths.chunks())
            before = 0
            for lengths in self._lengths.chunks():
                file.write(((before + np.cumsum(lengths) - lengths) * self._dtype.itemsize).astype("<i8").tobytes())
                before += int(lengths.sum())
            file.writelines(entries.astype("<i8").tobytes() for entries in self._document_index.chunks())


def index_header(dtype: np.dtype, sequences: int, entries: int) -> bytes:
    code = next(code for code, known in _DTYPES.items() if known == dtype)
    return _HEADER.pack(_MAGIC, 1, code, sequences, entries)
