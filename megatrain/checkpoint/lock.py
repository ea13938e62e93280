"""Keeps a second job out of a run folder. The kernel holds the lock, so it ends with its process."""

import threading
import time
import uuid
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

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
        self._lock = FileLock(self._path, thread_local=False, fallback_to_soft=False, preserve_lock_file=True)
        self._heartbeat = Heartbeat(folder / "run.alive")
        self.is_held = False

    def take(self) -> None:
        with writing_to(self._path, "--save"):
            self._path.touch()
            try:
                self._lock.acquire(timeout=_PATIENCE_SECONDS)
                self.is_held = True
            except Timeout:
                pass
            except OSError:  # the filesystem has no locks
                self.is_held = self._heartbeat.start()
        if not self.is_held:
            owner = self._path.read_text(errors="replace").strip() or "one that is starting"
            raise InputError(
                f"{self._path.parent} is locked by another job ({owner}); let it end, or choose another --save"
            )

    def sign(self) -> None:
        """Write this process's name into the lock file, for the error message of a job that finds it locked."""
        self._path.write_text(f"{this_process()}\n")

    def close(self) -> None:
        self._heartbeat.stop()
        self._lock.release()
        self.is_held = False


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
