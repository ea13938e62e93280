"""Keeps a second job out of a run folder. The kernel holds the lock, so it ends with its process."""

import fcntl
import time
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from megatrain.checkpoint.heartbeat import Heartbeat
from megatrain.distributed.launch import this_process
from megatrain.errors import InputError
from megatrain.utils.files import writing_to

_PATIENCE_SECONDS = 3  # for a job that is on its way out


class RunLock:
    """For the first rank. The file stays: removing it would let two jobs lock two files of one name."""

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
        """Leave this process's name for the message that another job will get."""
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
