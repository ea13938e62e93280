"""Atomic file writes that survive a crash, and content digests."""

import hashlib
import json
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, TypeVar

from megatrain.errors import InputError
from megatrain.storage.paths import cause_of, is_remote, path_of, reporting

Item = TypeVar("Item")


def sync(path: Path) -> None:
    """Force a file's content, or a folder's list of entries, onto the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path that then replaces `path` atomically: readers find the old content or the new."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        yield draft
        sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    sync(path.parent)


def write_atomically(path: Path, content: str | bytes) -> None:
    with nullcontext(path) if is_remote(path) else replacing(path) as draft:  # an object appears whole by itself
        draft.write_bytes(content.encode() if isinstance(content, str) else content)


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, json.dumps(value, indent=2) + "\n")


def check_format_version(path: Path, version: int, newest: int) -> None:
    """Raise if a later release of megatrain has written this file."""
    if version > newest:
        raise InputError(f"{path} has format version {version}, and this megatrain reads up to {newest}; upgrade it")


def check_output(output: Path, flag: str, inputs: Iterable[str | Path]) -> None:
    """Raise if writing `output` would replace one of the command's inputs, by any name or link."""
    for name in inputs:
        path = path_of(name)
        is_local = not (is_remote(path) or is_remote(output))
        if path == output or (is_local and output.exists() and path.exists() and output.samefile(path)):
            raise InputError(f"{flag} {output} would replace {name}, which this command reads; choose another name")


def write_output(output: Path, content: bytes, flag: str, overwrite: bool) -> None:
    """Write a file that the user named. An earlier one that differs is replaced only with `overwrite`."""
    with writing_to(output, flag):
        if not overwrite and output.is_file() and output.stat().st_size and output.read_bytes() != content:
            raise would_replace(output, flag)
        write_atomically(output, content)


def would_replace(output: Path, flag: str) -> InputError:
    return InputError(f"{output} exists, and holds something else; choose another {flag}, or add --overwrite")


def file_sized(items: Iterable[Item], size_of: Callable[[Item], int], most_bytes: int) -> Iterator[list[Item]]:
    """Yield the items in order, in groups of at most `most_bytes`. A larger item comes alone."""
    bundle: list[Item] = []
    size = 0
    for item in items:
        if bundle and size + size_of(item) > most_bytes:
            yield bundle
            bundle, size = [], 0
        bundle.append(item)
        size += size_of(item)
    if bundle:
        yield bundle


def discard_standard_output() -> None:
    """Send standard output to /dev/null once its pipe is closed, or Python's last flush would change the exit code."""
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), sys.stdout.fileno())


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def json_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


@contextmanager
def writing_to(path: Path, flag: str) -> Iterator[None]:
    """Create the folder of an output that the user named, and turn a failure to write there into an `InputError`."""
    with reporting(path):
        try:
            if not is_remote(path):
                path.parent.mkdir(parents=True, exist_ok=True)
            yield
        except OSError as error:
            raise InputError(
                f"can't write {error.filename or path}: {cause_of(error)}; choose another {flag}"
            ) from None


def finite(value: Any) -> Any:
    """Return the value with None in place of NaN and infinity, which JSON lacks."""
    if isinstance(value, dict):
        return {name: finite(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
