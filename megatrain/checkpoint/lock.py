"""Keeps a second job out of a run folder. The kernel holds the lock, so it ends with its process."""

import fcntl
import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from megatrain.distributed.launch import this_process
from megatrain.errors import InputError
from megatrain.utils.files import writing_to

_PATIENCE_SECONDS = 3  # for a job that is on its way out

BEAT_SECONDS = 2.0
_MISSED_BEATS = 10  # after which the owner counts as dead


class RunLock:
    """The first rank's lock on a run folder. Its file stays, or two jobs could lock two files of one name."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "run.lock"
        self._heartbeat = Heartbeat(folder / "run.alive")
        self._file: BinaryIO | None = None

    @property
    def is_held(self) -> bool:
        return self._file is not None

    def take(self) -> None:
        with writing_to(self._path, "--save"):
            self._file = self._path.open("ab", buffering=0)
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not self._try(self._file):
            if time.monotonic() > deadline:
                owner = self._path.read_text(errors="replace").strip() or "one that is starting"
                raise InputError(
                    f"{self._path.parent} is locked by another job ({owner}); let it end, or choose another --save"
                )
            time.sleep(0.1)

    def sign(self) -> None:
        """Write this process's name into the lock file, for the error message of a job that finds it locked."""
        assert self._file is not None
        self._file.truncate(0)
        self._file.write(f"{this_process()}\n".encode())

    def close(self) -> None:
        self._heartbeat.stop()
        if self._file is not None:
            with suppress(OSError):
                fcntl.flock(self._file, fcntl.LOCK_UN)  # closing is not enough while a forked child has it open
            self._file.close()
            self._file = None

    def _try(self, file: BinaryIO) -> bool:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError:  # the filesystem has no locks
            with writing_to(self._path, "--save"):
                return self._heartbeat.start()
        return True


class Heartbeat:
    """A substitute for a lock on a filesystem that has none: a file that its owner keeps rewriting."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._stopped = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self) -> bool:
        """Start beating, or return False if a live job has the file. Recognising a dead job's file takes some beats."""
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
