"""Notices that a local file has been rewritten while a run reads from it."""

import os
import zlib
from pathlib import Path

from megatrain.storage.paths import has_changed

_AT_ONCE = 2**22


class WatchedFile:
    """Detects a rewrite of one file. Create it before the file is opened, and call `check` after each read."""

    def __init__(self, path: Path, is_mapped: bool = False) -> None:
        self._path = path
        self._place = path.absolute()
        self._is_mapped = is_mapped
        self._status = os.stat(self._place)
        self._checksum: int | None = None

    def seal(self) -> int:
        """Read the whole file, and return its checksum. From then on its content decides, and not its times."""
        if self._checksum is None:
            checksum = self._read_checksum()
            self.check()
            self._checksum = checksum
        return self._checksum

    def check(self) -> None:
        try:
            now = os.stat(self._place)
        except FileNotFoundError:
            now = None
        before = self._status
        if self._is_mapped and (now is None or now.st_ino != before.st_ino):
            return  # the map still has the file that it was made of
        if now is None or now.st_size != before.st_size:
            raise has_changed(self._path)
        if (now.st_mtime_ns, now.st_ctime_ns) == (before.st_mtime_ns, before.st_ctime_ns):
            return
        is_sealed = self._checksum is not None
        if self._read_checksum() != self._checksum if is_sealed else now.st_mtime_ns != before.st_mtime_ns:
            raise has_changed(self._path)
        self._status = now

    def _read_checksum(self) -> int:
        checksum = 0
        with self._place.open("rb") as file:
            while content := file.read(_AT_ONCE):
                checksum = zlib.crc32(content, checksum)
        return checksum
