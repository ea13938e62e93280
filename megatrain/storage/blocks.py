"""Reads many ranges of remote files at once, through a cache of bounded size on the local disk."""

import hashlib
import os
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megatrain.storage import s3
from megatrain.storage.paths import Stamp, check_unchanged, file_system, has_changed, path_of, reporting

BLOCK_BYTES = 2**15  # small, since a shuffle takes one document here and the next far away
_SEAL_BYTES = 16
_FORMAT_VERSION = 2  # a block of the first may be of another version of its file than its seal says


@dataclass(frozen=True)
class RemoteFile:
    """One version of a remote file. It holds no connection, since that would not survive a data worker's fork."""

    url: str
    stamp: Stamp
    first_slot: int = field(default=0, repr=False)


Block = tuple[RemoteFile, int]
Range = tuple[RemoteFile, int, int]


class BlockCache:
    """A direct-mapped cache of remote blocks, in one file. All the processes of a host share it, with no lock.

    A slot begins with a digest of its block's name and content, so another block or a torn write is only a miss.
    """

    def __init__(self, folder: Path, most_bytes: int) -> None:
        self._path = folder / "blocks"
        self._slots = max(1, most_bytes // (_SEAL_BYTES + BLOCK_BYTES))
        self._taken = 0

    def add(self, url: str, stamp: Stamp) -> RemoteFile:
        """Give a file the next slots, so that files which fit the cache together are kept whole."""
        file = RemoteFile(url, stamp, self._taken)
        self._taken += len(_blocks_in(0, stamp.size))
        return file

    def read(self, ranges: Sequence[Range]) -> list[bytes]:
        wanted = dict.fromkeys((file, number) for file, start, stop in ranges for number in _blocks_in(start, stop))
        self._path.parent.mkdir(parents=True, exist_ok=True)
        cache = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            if os.fstat(cache).st_size > (size := self._slots * (_SEAL_BYTES + BLOCK_BYTES)):
                os.ftruncate(cache, size)
            blocks = {block: content for block in wanted if (content := self._load(cache, block)) is not None}
            for block, content in _download([block for block in wanted if block not in blocks]).items():
                blocks[block] = content
                with suppress(OSError):  # a full disk only costs the next download
                    os.pwrite(cache, _seal(block, content) + content, self._place(block))
        finally:
            os.close(cache)
        return [
            b"".join(blocks[file, number] for number in _blocks_in(start, stop))[start % BLOCK_BYTES :][: stop - start]
            for file, start, stop in ranges
        ]

    def _load(self, cache: int, block: Block) -> bytes | None:
        slot = os.pread(cache, _SEAL_BYTES + _size_of(block), self._place(block))
        return slot[_SEAL_BYTES:] if slot[:_SEAL_BYTES] == _seal(block, slot[_SEAL_BYTES:]) else None

    def _place(self, block: Block) -> int:
        file, number = block
        return (file.first_slot + number) % self._slots * (_SEAL_BYTES + BLOCK_BYTES)


def _blocks_in(start: int, stop: int) -> range:
    return range(start // BLOCK_BYTES, -(-stop // BLOCK_BYTES))


def _size_of(block: Block) -> int:
    return min(BLOCK_BYTES, block[0].stamp.size - block[1] * BLOCK_BYTES)


def _seal(block: Block, content: bytes) -> bytes:
    return hashlib.sha256(repr((_FORMAT_VERSION, block, zlib.crc32(content))).encode()).digest()[:_SEAL_BYTES]


def _download(blocks: Sequence[Block]) -> dict[Block, bytes]:
    """Download blocks concurrently, with one request for each run of neighbouring ones."""
    if not blocks:
        return {}
    runs: list[list[Block]] = []
    for file, number in sorted(blocks, key=lambda block: (block[0].url, block[1])):
        if not runs or runs[-1][-1] != (file, number - 1):
            runs.append([])
        runs[-1].append((file, number))
    ranges = [(run[0][0], run[0][1] * BLOCK_BYTES, run[-1][1] * BLOCK_BYTES + _size_of(run[-1])) for run in runs]
    return {
        block: content[index * BLOCK_BYTES : (index + 1) * BLOCK_BYTES]
        for run, content in zip(runs, fetch(ranges), strict=True)
        for index, block in enumerate(run)
    }


def fetch(ranges: Sequence[Range]) -> list[bytes]:
    """Read ranges without the cache, or raise if a file is no longer the version that its stamp names."""
    paths = {file: path_of(file.url) for file in {file for file, _, _ in ranges}}
    first = paths[ranges[0][0]]
    system, _ = file_system(first)
    named = [(file_system(paths[file])[1], file.stamp.version, start, stop) for file, start, stop in ranges]
    with reporting(first):
        if s3.serves(system) and all(file.stamp.is_versioned for file in paths):
            contents = list[Any](s3.read_ranges(system, named))
        else:
            names, _, starts, stops = map(list, zip(*named, strict=True))
            contents = system.cat_ranges(names, starts, stops)
            for file, path in paths.items():
                check_unchanged(path, file.stamp)
        for (file, start, stop), content in zip(ranges, contents, strict=True):
            if isinstance(content, Exception):
                raise content
            if content is None or len(content) != stop - start:
                raise has_changed(file.url)
    return contents
