"""Copies files to and from remote paths, and keeps local copies for the libraries that read only a disk."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from megatrain.errors import InputError
from megatrain.storage.caches import BoundedCache, cache_folder
from megatrain.storage.paths import (
    Stamp,
    check_unchanged,
    file_system,
    is_file,
    is_remote,
    remote_files,
    reporting,
    stamp_of,
)

_PART_BYTES = 2**26  # of an upload, which can have only 10,000
_DOWNLOADS_GB = "20"


def copy_file(source: Path, target: Path) -> None:
    if not is_remote(target):
        target.parent.mkdir(parents=True, exist_ok=True)
    if is_remote(source) and is_remote(target) and file_system(source)[0] is file_system(target)[0]:
        system, name = file_system(source)
        with suppress(PermissionError, NotImplementedError):  # a key that may read and write may still not copy
            system.cp_file(name, file_system(target)[1])  # on the server
            return
    options = {"block_size": _PART_BYTES} if is_remote(target) and stamp_of(source).size > 2**34 else {}
    with source.open("rb") as content, target.open("wb", **options) as copy:  # type: ignore[call-overload]
        shutil.copyfileobj(content, copy, 2**23)


def download(file: Path, stamp: Stamp, target: Path) -> None:
    """Copy this version of a remote file, or raise."""
    with reporting(file):
        copy_file(file, target)
        check_unchanged(file, stamp)


def local_copy(
    path: Path, is_wanted: Callable[[Path], bool] = lambda file: True, cache: BoundedCache | None = None
) -> Path:
    """Return a path of the same name on this host, for a file or a folder. It is downloaded once for each version."""
    if not is_remote(path):
        return path
    cache = cache or _downloads()
    with reporting(path):
        files = [path] if is_file(path) else remote_files(path)
        if not files:
            raise InputError(f"{path} does not exist; check the path")
        stamps = {file: stamp_of(file) for file in files}
        entry = cache.kept([(str(file), stamp) for file, stamp in stamps.items()])
        return _fill(entry, cache, path, {file: stamps[file] for file in filter(is_wanted, files)})


@contextmanager
def reading_locally(file: Path, is_last_use: bool) -> Iterator[Path]:
    """Yield a copy of a remote file, for a reader that opens it several times. Errors name the file itself.

    A file that is larger than the cache is read where it is.
    """
    if not is_remote(file):
        yield file
        return
    cache = _downloads()
    with reporting(file):
        stamp = stamp_of(file)
    if stamp.size > cache.most_bytes:
        yield file
        return
    with cache.using([(str(file), stamp)], is_last_use) as entry:
        copy = _fill(entry, cache, file, {file: stamp})
        try:
            yield copy
        except InputError as error:
            raise InputError(str(error).replace(str(copy), str(file))) from None


def _downloads() -> BoundedCache:
    text = os.environ.get("MEGATRAIN_DOWNLOADS_GB") or _DOWNLOADS_GB
    try:
        return BoundedCache(cache_folder() / "downloads", int(float(text) * 2**30))
    except (ValueError, OverflowError):
        raise InputError(f"MEGATRAIN_DOWNLOADS_GB is {text}; set it to a number, such as {_DOWNLOADS_GB}") from None


def _fill(entry: Path, cache: BoundedCache, path: Path, stamps: dict[Path, Stamp]) -> Path:
    """Download those of the files at `path` that the entry lacks, and return that path's place in it."""
    with FileLock(entry / ".lock"):
        for file, stamp in stamps.items():
            copy = entry / path.name / str(file).removeprefix(str(path)).lstrip("/")
            if not copy.resolve().is_relative_to(entry.resolve()):
                raise InputError(f"{file} has a name that leads out of its folder; rename it")
            if not copy.exists() or stamp.size not in (0, copy.stat().st_size):  # some servers give no size
                cache.make_room(stamp.size)
                download(file, stamp, entry / ".draft")
                copy.parent.mkdir(parents=True, exist_ok=True)
                (entry / ".draft").replace(copy)
    return entry / path.name
