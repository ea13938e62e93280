"""A list that keeps its items on disk, so that a table's size does not decide a run's memory."""

import io
import os
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

from megatrain.errors import InputError
from megatrain.storage.caches import cache_folder

Item = TypeVar("Item")

_BUFFER_BYTES = 2**20  # a list that is smaller never touches the disk


class DiskList(Sequence[Item], Generic[Item]):
    """A list on disk, which costs 8 bytes of memory for each item. Forked workers can read it too.

    Each reading returns a new copy. The file in `folder` has no name, so it goes with the process however that ends,
    and only what this process has pickled is ever unpickled. The default folder is the cache, since /tmp is often RAM.
    """

    def __init__(self, items: Iterable[Item], folder: str | None = None) -> None:
        self._file = _File(Path(folder or cache_folder()).expanduser())
        self._ends = array("q", [0])
        for item in items:
            _Pickler(content := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(item)
            self._ends.append(self._file.append(content.getvalue()))

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __iter__(self) -> Iterator[Item]:
        return map(self._read, range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        """Return an item, or for a slice a view that reads nothing yet."""
        numbers = range(len(self))[index]
        return Selection(self, numbers) if isinstance(numbers, range) else self._read(numbers)

    def _read(self, number: int) -> Item:
        return pickle.loads(self._file.read(self._ends[number], self._ends[number + 1]))


class Selection(Sequence[Item], Generic[Item]):
    """A view of some items of a sequence."""

    def __init__(self, items: Sequence[Item], indexes: Sequence[int]) -> None:
        self._items, self._indexes = items, indexes

    def __len__(self) -> int:
        return len(self._indexes)

    def __iter__(self) -> Iterator[Item]:
        return map(self._items.__getitem__, self._indexes)

    def __getitem__(self, index: Any) -> Any:
        chosen = self._indexes[index]
        return Selection(self._items, chosen) if isinstance(index, slice) else self._items[chosen]


class _File:
    """An append-only temporary file. It is read by `pread`, which moves no shared position and maps no memory."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file: Any = None
        self._written = 0
        self._tail = bytearray()

    def append(self, content: bytes) -> int:
        """Append bytes, and return the size so far."""
        self._tail += content
        if len(self._tail) > _BUFFER_BYTES:
            self._write_tail()
        return self._written + len(self._tail)

    def read(self, start: int, end: int) -> bytes | bytearray:
        if start >= self._written:
            return self._tail[start - self._written : end - self._written]
        return os.pread(self._file.fileno(), end - start, start)

    def _write_tail(self) -> None:
        try:
            if self._file is None:
                self._folder.mkdir(parents=True, exist_ok=True)
                self._file = tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            while self._tail:
                count = self._file.write(self._tail)
                self._written += count
                del self._tail[:count]
        except OSError as error:
            raise InputError(
                f"can't keep a table's rows in {self._folder}: {error.strerror}; make room there, or choose another "
                "folder with --data-cache-path or XDG_CACHE_HOME"
            ) from None


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Store tokens in the narrowest type that holds them."""
        if type(value) is not np.ndarray or value.dtype != np.int64 or value.ndim != 1:
            return NotImplemented
        largest = max(-int(value.min(initial=0)), int(value.max(initial=0)))
        narrow = np.min_scalar_type(-largest - 1) if largest < 2**31 else value.dtype
        return _widened, (value.astype(narrow).tobytes(), narrow.char)


def _widened(content: bytes, dtype: str) -> np.ndarray:
    return np.frombuffer(content, dtype).astype(np.int64)
