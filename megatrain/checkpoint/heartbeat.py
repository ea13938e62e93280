"""Stands in for a lock on a filesystem that has none: a file that its owner keeps changing."""

import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path

BEAT_SECONDS = 2.0
_MISSED_BEATS = 10  # after which the owner counts as dead


class Heartbeat:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._stopped = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self) -> bool:
        """Returns False if a live job has the file. Telling that from a killed job's file takes some beats."""
        if (seen := self._read()) is not None:
            if self._changes_from(seen):
                return False
            self._path.unlink(missing_ok=True)
        try:
            self._path.touch(exist_ok=False)
        except FileExistsError:
            return False
        self._thread = threading.Thread(target=self._beat, name="megatrain-heartbeat", daemon=True)
        self._thread.start()
        return True

    def stop(self) -> None:
        if self._thread:
            self._stopped.set()
            self._thread.join()
            self._thread = None
            with suppress(OSError):
                self._path.unlink()

    def _beat(self) -> None:
        while not self._stopped.wait(BEAT_SECONDS):
            with suppress(OSError):  # a full disk is reported by the next save
                self._path.write_text(uuid.uuid4().hex)

    def _changes_from(self, seen: bytes) -> bool:
        for _ in range(_MISSED_BEATS):
            time.sleep(BEAT_SECONDS)
            if self._read() != seen:
                return True
        return False

    def _read(self) -> bytes | None:
        try:
            return self._path.read_bytes()
        except FileNotFoundError:
            return None
