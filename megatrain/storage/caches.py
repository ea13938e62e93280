"""Where megatrain keeps what it can make again, such as tokenised text and compiled code."""

import fcntl
import hashlib
import os
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_IN_USE = ".in-use"
_TRIMS_IN_A_FILLING = 16  # each walks the whole cache, so it is not done for every small entry

_added: Counter[Path] = Counter()  # the bytes since this process last trimmed each cache
_kept: dict[Path, ExitStack] = {}


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "megatrain"


class BoundedCache:
    """A folder of entries that evicts the least recently used, except those that any process is using."""

    def __init__(self, folder: Path, most_bytes: int) -> None:
        self._folder = folder
        self.most_bytes = most_bytes

    @contextmanager
    def using(self, key: object, is_last_use: bool = False) -> Iterator[Path]:
        """Yield an entry's folder, which may be empty."""
        entry = self._entry(key)
        try:
            with _shared(entry):
                yield entry
        finally:
            if is_last_use:
                _evict(entry)

    def kept(self, key: object) -> Path:
        """Return an entry's folder, which stays for as long as this process lives."""
        entry = self._entry(key)
        if entry not in _kept or not entry.exists():
            _kept[entry] = ExitStack()
            _kept[entry].enter_context(_shared(entry))
        return entry

    def make_room(self, size: int) -> None:
        """Evict entries until `size` more bytes fit. Call it before adding them to an entry that is in use."""
        slack = self.most_bytes // _TRIMS_IN_A_FILLING
        if self._folder in _added and _added[self._folder] + size <= slack:
            _added[self._folder] += size
            return
        _added[self._folder] = 0
        entries = sorted(_entries_in(self._folder))
        excess = sum(own for _, own, _ in entries) + size + slack - self.most_bytes
        for _, own, entry in entries:
            if excess > 0 and _evict(entry):
                excess -= own

    def _entry(self, key: object) -> Path:
        return self._folder / hashlib.sha256(repr(key).encode()).hexdigest()[:24]


@contextmanager
def _shared(entry: Path) -> Iterator[None]:
    while True:
        entry.mkdir(parents=True, exist_ok=True)
        with ExitStack() as cleanup:
            try:
                mark = cleanup.enter_context((entry / _IN_USE).open("a+b"))
            except FileNotFoundError:
                continue
            with suppress(OSError):  # the filesystem has no locks
                fcntl.flock(mark, fcntl.LOCK_SH)
            if os.fstat(mark.fileno()).st_nlink:  # else it was evicted meanwhile
                os.utime(entry)
                yield
                return


def _evict(entry: Path) -> bool:
    try:
        with (entry / _IN_USE).open("a+b") as mark:
            try:
                fcntl.flock(mark, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            except OSError:  # the filesystem has no locks
                pass
            for path in [path for path in entry.iterdir() if path.name != _IN_USE]:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            (entry / _IN_USE).unlink()
        entry.rmdir()
    except OSError:  # another process is evicting it, or has begun it again
        return False
    return True


def _entries_in(folder: Path) -> Iterator[tuple[int, int, Path]]:
    """Yield each entry's time of last use, its bytes and its path."""
    for entry in folder.iterdir():
        with suppress(OSError):
            yield entry.stat().st_mtime_ns, sum(path.lstat().st_size for path in entry.rglob("*")), entry
