"""Reads a run folder, a log file or standard input incrementally, and hands it to the parser."""

import codecs
import errno
import json
import os
import select
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from megatrain.errors import InputError
from megatrain.logs.dialects import DIALECTS
from megatrain.logs.log import Log
from megatrain.logs.parsing import Parser
from megatrain.storage.paths import cause_of, content_of, is_file, is_remote, path_of

_CHUNK = 2**20
_IN_A_RUN = ["metrics.jsonl", "metrics.jsonl.gz", "train.log", "train.log.gz"]
_GZIP_WINDOW = 31
_OTHER_ARCHIVES = {b"\x28\xb5\x2f\xfd": "zstdcat", b"\xfd7zXZ": "xzcat", b"BZh": "bzcat", b"PK\x03\x04": "unzip -p"}


class Source:
    def __init__(self, name: str) -> None:
        self.path = None if name == "-" else _log_file(name)
        self._is_remote = self.path is not None and is_remote(self.path)
        self.log = Log("standard input" if self.path is None else name)
        try:
            self._file: BinaryIO = self.path.open("rb") if self.path else sys.stdin.buffer
        except OSError as error:
            raise InputError(f"{name}: {cause_of(error)}; give a run folder or a log file") from None
        self.is_stream = not self._file.seekable()
        self.has_ended = False
        self._parser = Parser(self.log)
        self._gzip: Any = None
        self._unpack: Callable[[bytes], Iterator[bytes]] | None = None
        self._decoder: codecs.IncrementalDecoder | None = None
        self._is_at_start = True

    def read_all(self) -> Log:
        while chunk := self._read(self._next_chunk):
            self._take(chunk)
        self.finish()
        return self.log

    def read_on(self) -> bool:
        """Parse what has arrived since the last call, without blocking. Return whether there was anything."""
        has_grown = False
        if self._is_remote:
            self._reopen()
        read = self._next_chunk if self._is_remote else partial(os.read, self._file.fileno(), _CHUNK)
        while not self.is_stream or select.select([self._file], [], [], 0)[0]:
            if not (chunk := self._read(read)):
                self.has_ended = self.is_stream
                break
            self._take(chunk)
            has_grown = True
        if has_grown:
            self._read_settings()
        return has_grown

    def finish(self) -> None:
        self._parser.finish()
        self._read_settings()
        if self.log.not_finite and not self.log.train:  # it diverged, and was stopped before its first interval ended
            first, last = self.log.not_finite
            self.log.dialect = "megatrain"
            self.log.train.add(iteration=last, skipped=last - first + 1)
        if not (self.log.train or self.log.steps):
            raise InputError(
                f"{self.path or self.log.name} has no training lines; looked for the train records of metrics.jsonl, "
                "for lines with `iteration N/M | elapsed time per iteration`, as "
                f"{', '.join(list(DIALECTS.values())[:-1])} print them, and for DeepSpeed's `step=N` and "
                "`time (ms) | fwd:`"
            )

    def close(self) -> None:
        self.log.close()
        if self.path:
            self._file.close()

    def _reopen(self) -> None:
        """Open an object again where it was left. An upload has replaced it with a longer one."""
        assert self.path is not None
        place = self._file.tell()
        self._file.close()
        self._file = self.path.open("rb")
        self._file.seek(place)

    def _next_chunk(self) -> bytes:
        try:
            return self._file.read(_CHUNK)
        except OSError as error:
            if not (self._is_remote and error.errno == errno.EBUSY):  # s3fs's word for a replaced object
                raise
        self._reopen()
        return self._next_chunk()

    def _read(self, read: Callable[[], bytes]) -> bytes:
        try:
            return read()
        except OSError as error:
            raise InputError(f"can't read {self.log.name}: {cause_of(error)}") from None

    def _take(self, chunk: bytes) -> None:
        if self._unpack is None:
            for magic, tool in _OTHER_ARCHIVES.items():
                if chunk.startswith(magic):
                    raise InputError(f"{self.log.name} is not text or gzip; try `{tool} FILE | megatrain logs -`")
            self._unpack = self._gunzip if chunk.startswith(b"\x1f\x8b") else lambda chunk: iter([chunk])
        for content in filter(None, self._unpack(chunk)):
            if self._is_at_start and content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                self._decoder = codecs.getincrementaldecoder("utf-16")("replace")  # as PowerShell redirects
            self._is_at_start = False
            self._parser.feed(self._decoder.decode(content).encode() if self._decoder else content)

    def _gunzip(self, chunk: bytes) -> Iterator[bytes]:
        """Decompress with zlib, since the gzip module loses the last block of a file that is cut or still growing."""
        while True:
            if self._gzip is None or self._gzip.eof:
                self._gzip = zlib.decompressobj(_GZIP_WINDOW)
                chunk = chunk.lstrip(b"\0")
            try:
                yield (content := self._gzip.decompress(chunk, _CHUNK))
            except zlib.error as error:
                raise InputError(f"{self.log.name} is a damaged gzip file ({error}); copy it again") from None
            chunk = self._gzip.unused_data if self._gzip.eof else self._gzip.unconsumed_tail
            if not chunk and len(content) < _CHUNK:
                return

    def _read_settings(self) -> None:
        if self.path and self.path.name in _IN_A_RUN:
            with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
                config = json.loads(content_of(self.path.parent / "config.json"))
                self.log.settings = {**config["settings"], "ranks": config["ranks"]}
                self.log.config = config


def _log_file(name: str) -> Path:
    path = path_of(name)
    if not (path.is_dir() if is_remote(path) else os.path.isdir(path)):
        return path
    if found := next((path / each for each in _IN_A_RUN if is_file(path / each)), None):
        return found
    raise InputError(f"{name} holds no metrics.jsonl or train.log; give a run folder, or name the log file itself")
