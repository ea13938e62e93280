"""A local folder whose files are uploaded again whenever they change, since an object can't be appended to."""

import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from megatrain.storage.copies import copy_file
from megatrain.storage.paths import Stamp, cause_of, is_file, reporting, stamp_of

LEAST_SECONDS = 10.0  # between two uploads
_BUSY_SHARE = 0.05  # of the time, at most, once the logs are long


class Uploads:
    def __init__(self, remote: Path, is_allowed: Callable[[], bool]) -> None:
        self._remote = remote
        self._is_allowed = is_allowed
        self._temporary = tempfile.TemporaryDirectory(prefix="megatrain-")
        self.folder = Path(self._temporary.name, remote.name)
        self.folder.mkdir()
        self._uploaded: dict[Path, Stamp] = {}
        self._turn = threading.Lock()
        self._closed = threading.Event()
        self._has_warned = False
        threading.Thread(target=self._repeat, name="megatrain-uploads", daemon=True).start()

    def download(self, names: Iterable[str]) -> None:
        """Fetch the files that an earlier job began, to go on with them."""
        with self._turn, reporting(self._remote):
            for name in (name for name in names if is_file(self._remote / name)):
                copy_file(self._remote / name, self.folder / ".draft")
                self._uploaded[self.folder / name] = stamp_of((self.folder / ".draft").replace(self.folder / name))

    def flush(self) -> None:
        """Upload what has changed. A failure is only a warning: it must not keep the run from training or saving."""
        with self._turn:
            try:
                for file in sorted(self.folder.rglob("[!.]*")):
                    name = file.relative_to(self.folder)
                    is_wanted = file.is_file() and name.parts[0] != "wandb"  # which has its own server
                    if is_wanted and self._is_allowed() and (stamp := stamp_of(file)) != self._uploaded.get(file):
                        copy_file(file, self._remote / name.as_posix())
                        self._uploaded[file] = stamp
            except Exception as error:
                if not self._has_warned:
                    self._has_warned = True
                    print(f"warning: could not upload the logs to {self._remote}: {cause_of(error)}", file=sys.stderr)

    def close(self) -> None:
        self._closed.set()
        self.flush()
        with self._turn:
            self._temporary.cleanup()

    def _repeat(self) -> None:
        pause = LEAST_SECONDS
        while not self._closed.wait(pause):
            started = time.monotonic()
            self.flush()
            pause = min(max(LEAST_SECONDS, (time.monotonic() - started) / _BUSY_SHARE), 600)
