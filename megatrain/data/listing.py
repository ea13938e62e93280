"""Lists a folder's files, and puts shards in order."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from megatrain.errors import InputError
from megatrain.storage.paths import is_remote, natural_key, remote_files

_is_alphabetical = ContextVar("is_alphabetical", default=False)


def in_order(files: Iterable[Path]) -> list[Path]:
    """Sort files by name, and numbers in names by their value."""
    return sorted(files, key=lambda file: str(file).split("/") if _is_alphabetical.get() else natural_key(file))


@contextmanager
def alphabetical_order() -> Iterator[None]:
    """List shard-10 before shard-2, which is the order that some stored runs were trained in."""
    token = _is_alphabetical.set(True)
    try:
        yield
    finally:
        _is_alphabetical.reset(token)


def visible_files(folder: Path) -> list[Path]:
    """Return the files at any depth, in order. A linked folder is followed, once."""

    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename}: {error.strerror}; check the folder")

    if is_remote(folder):
        return in_order(remote_files(folder))
    files: list[Path] = []
    entered = set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        real = Path(parent).resolve()
        is_link_inwards = os.path.islink(parent) and Path(parent) != folder and real.is_relative_to(folder.resolve())
        if real in entered or is_link_inwards:
            folders.clear()
            continue
        entered.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name != "__MACOSX")
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    return in_order(files)


def by_name(files: Iterable[Path], folder: Path) -> dict[str, Path]:
    """Return the files by their names inside the folder."""
    return {str(file.relative_to(folder)): file for file in files}


def few(names: Sequence[str]) -> str:
    shown = ", ".join(names[:4])
    return shown if len(names) <= 4 else f"{shown} and {len(names) - 4:,} more"
