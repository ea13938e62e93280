"""Indexed datasets that are several shards, or lie in a bucket. They read as the pair that they would merge into."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import accumulate, islice
from pathlib import Path

import numpy as np

from megatrain.data.text.indexed import Index, IndexedDataset, index_header, pair_of
from megatrain.errors import InputError
from megatrain.storage.blocks import BlockCache, RemoteFile, fetch
from megatrain.storage.copies import download
from megatrain.storage.paths import Stamp, has_changed, is_file, is_remote, remote_files, stamp_of
from megatrain.storage.watching import WatchedFile
from megatrain.utils.files import check_format_version, replacing, write_json

FORMAT_VERSION = 1
_DOWNLOADS_AT_ONCE = 16
_STREAMED_AT_ONCE = 2**24


def shards_folder(prefix: Path) -> Path:
    return prefix.with_name(f"{prefix.name}.shards")


def listing_of(prefix: Path) -> Path:
    return prefix.with_name(f"{prefix.name}.shards.json")


def write_listing(prefix: Path, shards: Sequence[Path]) -> None:
    write_json(listing_of(prefix), {"format_version": FORMAT_VERSION, "shards": [shard.name for shard in shards]})


def listed_shards(prefix: Path) -> list[Path] | None:
    """Return the prefixes of the shards that `preprocess` has kept under this one, if it has."""
    if not is_file(path := listing_of(prefix)):
        return None
    try:
        listing = json.loads(path.read_bytes())
        check_format_version(path, listing["format_version"], FORMAT_VERSION)
        return [shards_folder(prefix) / Path(name).name for name in listing["shards"]]
    except InputError:
        raise
    except (ValueError, LookupError, TypeError):
        raise InputError(f"{path} is damaged; copy it again, or run `preprocess` again") from None


def stamps_of(prefixes: Sequence[Path]) -> list[tuple[Stamp, Stamp]]:
    """Return the stamps of each shard's `.bin` and `.idx`."""
    is_one_listing = is_remote(prefixes[0]) and len(prefixes) > 1 and prefixes[0].parent == prefixes[-1].parent
    listed = set(map(str, remote_files(prefixes[0].parent, "*"))) if is_one_listing else set()
    for path in (path for prefix in prefixes for path in pair_of(prefix)):
        if str(path) not in listed and not is_file(path):
            raise InputError(f"{path} is missing; an indexed dataset needs both its .bin and its .idx")
    return [(stamp_of(tokens), stamp_of(index)) for tokens, index in map(pair_of, prefixes)]


def indexes_of(prefixes: Sequence[Path], sizes: Sequence[int] = ()) -> Iterator[Index]:
    """Yield each shard's index, checked against the size of its `.bin`. Each has an open file, so keep few."""
    sizes = sizes or [tokens.size for tokens, _ in stamps_of(prefixes)]
    for first in range(0, len(prefixes), _DOWNLOADS_AT_ONCE):
        own = prefixes[first : first + _DOWNLOADS_AT_ONCE]
        with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
            copies = pool.map(_local_index, own, [Path(folder, str(number)) for number in range(len(own))])
            yield from map(Index, own, copies, sizes[first : first + len(own)])


def _local_index(prefix: Path, spare: Path) -> Path:
    if not is_remote(index := pair_of(prefix)[1]):
        return index
    download(index, stamp_of(index), spare)
    return spare


def merge_indexes(prefixes: Sequence[Path], sizes: Sequence[int], target: Path) -> None:
    """Write the index of the shards' `.bin` files, as if they lay end to end."""
    sequences, entries, dtypes = 0, 1, set()
    with ExitStack() as spools:
        parts = [spools.enter_context(tempfile.TemporaryFile(dir=target.parent)) for _ in range(3)]
        lengths, offsets, documents = parts
        documents.write(bytes(8))
        for index, start in zip(indexes_of(prefixes, sizes), accumulate(sizes, initial=0), strict=False):
            dtypes.add(index.dtype)
            if len(dtypes) > 1 or start % index.dtype.itemsize:
                raise InputError(
                    f"{index.idx_path} has other token ids than the shards before it; give it as a corpus of its own"
                )
            lengths.write(index.lengths.tobytes())
            offsets.write((index.offsets + start).astype("<i8").tobytes())
            documents.write((index.document_index[1:] + sequences).astype("<i8").tobytes())
            sequences, entries = sequences + len(index), entries + index.document_count
        with replacing(target) as draft, draft.open("wb") as merged:
            merged.write(index_header(dtypes.pop(), sequences, entries))
            for part in parts:
                part.seek(0)
                shutil.copyfileobj(part, merged)


class ShardedDataset(IndexedDataset):
    """Several shards, or a remote one, read as one dataset. `index` is a local file that describes them all."""

    def __init__(self, prefixes: Sequence[Path], stamps: Sequence[Stamp], index: Path, cache: BlockCache) -> None:
        self._starts = np.cumsum([0, *(stamp.size for stamp in stamps)])
        Index.__init__(self, prefixes[0], index, int(self._starts[-1]))
        self.is_remote = is_remote(prefixes[0])
        name = cache.add if self.is_remote else RemoteFile
        self._files = [name(str(pair_of(each)[0]), stamp) for each, stamp in zip(prefixes, stamps, strict=True)]
        self._cache = cache
        self._watched = []  # nothing of the user's is mapped
        self._local = {} if self.is_remote else {file: WatchedFile(Path(file.url)) for file in self._files}

    @property
    def stamps(self) -> list[Stamp]:
        return [file.stamp for file in self._files]

    def seal(self) -> list[int]:
        return [file.seal() for file in self._local.values()]

    def stream(self) -> Iterator[bytes]:
        """Yield all the bytes of a remote corpus's tokens. They pass by the cache, which keeps what batches need."""
        size = self.token_count * self.dtype.itemsize
        for start in range(0, size, _STREAMED_AT_ONCE):
            yield from fetch(list(self._ranges(start, min(size, start + _STREAMED_AT_ONCE))))

    def read(self, spans: Sequence[tuple[int, int]]) -> list[np.ndarray]:
        width = self.dtype.itemsize
        by_span = [list(self._ranges(first * width, stop * width)) for first, stop in spans]
        ranges = [each for own in by_span for each in own]
        contents = iter(self._cache.read(ranges) if self.is_remote else (self._read_local(*each) for each in ranges))
        return [np.frombuffer(b"".join(islice(contents, len(own))), self.dtype) for own in by_span]

    def _ranges(self, start: int, stop: int) -> Iterator[tuple[RemoteFile, int, int]]:
        while start < stop:
            shard = int(np.searchsorted(self._starts, start, side="right")) - 1
            before, end = int(self._starts[shard]), min(stop, int(self._starts[shard + 1]))
            yield self._files[shard], start - before, end - before
            start = end

    def _read_local(self, file: RemoteFile, start: int, stop: int) -> bytes:
        """Read a range of a local shard. It is opened each time, since a process may hold only so many files."""
        try:
            with open(file.url, "rb", buffering=0) as content:
                found = os.pread(content.fileno(), stop - start, start)
        except FileNotFoundError:
            raise has_changed(file.url) from None
        self._local[file].check()
        if len(found) < stop - start:
            raise has_changed(file.url)
        return found
