"""Copies files to and from remote paths, and keeps local copies for the libraries that read only a disk."""

import hashlib
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from megatrain.errors import InputError
from megatrain.storage.caches import cache_folder
from megatrain.storage.paths import file_system, is_file, is_remote, remote_files, reporting, stamp_of

_PART_BYTES = 2**26  # of an upload, which can have only 10,000


def copy_file(source: Path, target: Path) -> None:
    if not is_remote(target):
        target.parent.mkdir(parents=True, exist_ok=True)
    if is_remote(source) and is_remote(target) and file_system(source)[0] is file_system(target)[0]:
        system, name = file_system(source)
        system.cp_file(name, file_system(target)[1])  # on the server
        return
    options = {"block_size": _PART_BYTES} if is_remote(target) and stamp_of(source).size > 2**34 else {}
    with source.open("rb") as content, target.open("wb", **options) as copy:  # type: ignore[call-overload]
        shutil.copyfileobj(content, copy, 2**23)


def local_copy(path: Path, is_wanted: Callable[[Path], bool] = lambda file: True) -> Path:
    """Return a path of the same name on this host, for a file or a folder. It is downloaded once for each version."""
    if not is_remote(path):
        return path
    with reporting(path):
        files = [path] if is_file(path) else remote_files(path)
        if not files:
            raise InputError(f"{path} does not exist; check the path")
        versions = repr([(str(file), stamp_of(file)) for file in files])
        folder = cache_folder() / "downloads" / hashlib.sha256(versions.encode()).hexdigest()[:24]
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"):
            for file in filter(is_wanted, files):
                copy = folder / path.name / str(file).removeprefix(str(path)).lstrip("/")
                if not copy.resolve().is_relative_to(folder.resolve()):
                    raise InputError(f"{file} has a name that leads out of its folder; rename it")
                if not copy.exists():
                    copy_file(file, folder / ".draft")
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    (folder / ".draft").replace(copy)
    return folder / path.name
