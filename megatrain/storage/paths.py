"""The one way to open a path that a user gives. A URL becomes a `UPath`, which has the methods of a `Path`."""

import errno
import glob
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, cast

from megatrain.errors import InputError, MegatrainError, redacted
from megatrain.storage import s3

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_UNVERSIONED = "unversioned "
_TAG_KEYS = ["ETag", "etag", "blob_id"]
_VERSION_KEYS = [*_TAG_KEYS, "mtime", "created", "Last-Modified"]  # as file systems name it


class Stamp(NamedTuple):
    """Identifies one version of a file."""

    size: int
    version: str  # changes with the content

    @property
    def is_versioned(self) -> bool:
        return not self.version.startswith(_UNVERSIONED)


_listed: dict[str, Stamp] = {}  # from the last listing, which spares a request for each of thousands of files


def is_url(name: str) -> bool:
    return _URL.match(name) is not None


def is_remote(path: Path) -> bool:
    return not isinstance(path, Path)


def check_url(text: str, flag: str, is_allowed: bool) -> None:
    """Raise for a URL that can't be used, also after `NAME=`. Only its scheme is shown, in case it holds a password."""
    if not (found := re.match(r"\s*(?:[\w.-]+=)?([A-Za-z][A-Za-z0-9+.-]+)(?:::.*?)?:/(/?)", text)):
        check_no_secret(text, flag)
        return
    start = f"{flag} is a URL ({found[1]}://...)"
    if not is_allowed:
        raise InputError(f"{start}; give a local path, or mount or copy it here first")
    check_no_secret(text, flag, "is")
    if "::" in re.sub(r"//\[[0-9A-Fa-f:]+\]", "", text):  # apart from an IPv6 address
        raise InputError(f"{start} with ::, which chains URLs and is not supported; give one plain URL")
    if not found[2]:
        raise InputError(f"{start} with one slash; write two, and in Python pass it as text, since a Path drops one")


def check_no_secret(text: str, name: str, verb: str = "has") -> None:
    joined = "".join(text.split()) if text.count(":/") == 1 else text  # a password may have spaces
    if redacted(joined) != joined:
        raise InputError(
            f"{name} {verb} a URL with a password or a query, which would be logged; set credentials in the environment"
        )


def path_of(name: str | os.PathLike[str]) -> Path:
    """Return the local or remote path that a name or a URL stands for."""
    if not isinstance(name, str | os.PathLike):
        return name
    if not is_url(text := os.fspath(name)) or text.startswith("file://"):
        return Path(text.removeprefix("file://")).expanduser()
    from upath import UPath  # which local paths need not wait for

    from megatrain.storage import literal

    scheme, _, rest = text.partition(":")
    scheme = scheme.lower()
    text = f"{scheme}:{rest}"
    try:
        literal.register(scheme)
        path = UPath(text.rstrip("/"), **(s3.options() if scheme in s3.SCHEMES else _usual_options(scheme)))
        path.fs  # noqa: B018 (which imports its driver)
    except (ImportError, ValueError) as error:
        way_out = "install the s3 extra: pip install '.[s3]'" if scheme in s3.SCHEMES else "check it, or install that"
        raise InputError(f"{text} needs fsspec's driver for {scheme} ({error}); {way_out}") from None
    if scheme in s3.SCHEMES:
        s3.check_access(text)
    return cast(Path, path)


def _usual_options(scheme: str) -> dict[str, Any]:
    return {} if scheme in ("http", "https", "hf") else {"use_listings_cache": False}


def file_system(path: Path) -> tuple[Any, str]:
    """Return a remote path's file system, and its name there."""
    remote: Any = path
    return remote.fs, remote.path


def exists(path: Path) -> bool:
    """Return whether there is anything of that name, even a broken link."""
    return path.exists() if is_remote(path) else os.path.lexists(path)


def content_of(path: Path) -> bytes:
    """Read a small file that a job may rewrite meanwhile. `read_bytes` fails if an object changes between requests."""
    if not is_remote(path):
        return path.read_bytes()
    system, name = file_system(path)
    return system.cat_file(name)


def stamp_of(path: Path) -> Stamp:
    if is_remote(path):
        return _listed.get(str(path)) or _stamp(_details(path))
    status = path.stat()
    return Stamp(status.st_size, f"{status.st_mtime_ns} {status.st_ctime_ns}")


def is_file(path: Path) -> bool:
    """Return whether a path is a file. Unlike fsspec's own test, it does not take an outage for an absence."""
    if not is_remote(path):
        return os.path.isfile(path)
    _listed.pop(str(path), None)
    try:
        return _details(path)["type"] == "file"
    except FileNotFoundError:
        return False
    except PermissionError as error:
        raise InputError(
            f"reading {path} was denied ({cause_of(error)}); let this job's credentials read and list there"
        ) from None


def check_unchanged(path: Path, stamp: Stamp) -> None:
    """Raise unless a file is still this version of it."""
    now = stamp_of(path) if is_file(path) else None
    if now is None or now.size != stamp.size:
        raise has_changed(path)
    if stamp.is_versioned and now.version.strip('"') != stamp.version.strip('"'):
        raise has_changed(path)


def has_changed(name: object) -> InputError:
    return InputError(f"{name} has changed since this command opened it; put it back, and run the same command again")


def natural_key(path: str | os.PathLike[str]) -> list[tuple[str, str]]:
    """Return a key that sorts paths folder by folder, and numbers by their value: shard-2 comes before shard-10."""
    return [(re.sub(r"[0-9]+", _by_value, part), part) for part in str(path).split("/")]


def _by_value(number: re.Match[str]) -> str:
    """Spell a number so that text sorts it by value. It still starts with a digit, to keep its place among letters."""
    digits = number[0].lstrip("0")
    return f"{len(digits):04}{digits}"


def remote_files(folder: Path, pattern: str = "**") -> list[Path]:
    """Return the visible files at any depth, or those that match a pattern, in the order of a local folder's."""
    from megatrain.storage.literal import listing

    with reporting(folder):
        found = listing(*file_system(folder), pattern)
    files = []
    for name in sorted(found, key=natural_key):
        if found[name]["type"] == "file" and not re.search(r"(^|/)(\.|__MACOSX/|$)", name):
            files.append(folder / name)
            if any(map(found[name].get, _TAG_KEYS)):  # a time may be spelled otherwise in a listing, or be missing
                _listed[str(files[-1])] = _stamp(found[name])
    return files


def is_pattern(name: str) -> bool:
    """Return whether a name is a glob. The name of an existing file is not, and nor is a data set's `#` choice."""
    if not glob.has_magic(name):
        return False
    if is_url(name) and glob.has_magic(name.split("/")[2]):
        raise InputError(f"{name} has a wildcard in its bucket or host; name each one")
    return not any(map(is_there, {name, name.rpartition("#")[0] or name})) and glob.has_magic(split_pattern(name)[1])


def split_pattern(pattern: str) -> tuple[str, str]:
    """Return the folder that a glob starts from, with its slash, and the rest. A folder's own name is no pattern."""
    parts = pattern.split("/")
    for index, part in enumerate(parts):
        is_last = index == len(parts) - 1
        if is_last or (glob.has_magic(part) and not is_there("/".join(parts[: index + 1]))):
            break
    return "".join(f"{part}/" for part in parts[:index]), "/".join(parts[index:])


def matching_files(pattern: str) -> list[Path]:
    """Return the files that match, in order. `**` stands for any folders."""
    start, rest = split_pattern(pattern)
    if is_remote(folder := path_of(start)):
        return remote_files(folder, rest)
    names = glob.glob(rest, root_dir=folder, recursive=True)
    return sorted(filter(Path.is_file, (folder / name for name in names)), key=natural_key)


def is_there(name: str) -> bool:
    """Return whether a file or folder has exactly this name, with any wildcard in it taken literally."""
    path = path_of(name)
    with reporting(path), suppress(PermissionError):  # a key that may list only some names is denied the others
        return exists(path)
    return False


@contextmanager
def reporting(path: Path) -> Iterator[None]:
    """Turn the failure of a remote path, after its library's retries, into one line. Drivers raise many kinds."""
    try:
        yield
    except MegatrainError:
        raise
    except Exception as error:
        if not is_remote(path):
            raise
        raise MegatrainError(f"could not use {path}: {cause_of(error)}; check it, and run this again") from None


def cause_of(error: BaseException) -> str:
    if isinstance(error, FileNotFoundError):  # fsspec's holds only the name
        return os.strerror(errno.ENOENT)
    return redacted(getattr(error, "strerror", None) or " ".join(str(error).split()) or type(error).__name__)


def _details(path: Path) -> dict[str, Any]:
    system, name = file_system(path)
    return system.info(name)


def _stamp(details: dict[str, Any]) -> Stamp:
    version = next((details[key] for key in _VERSION_KEYS if details.get(key)), None)
    return Stamp(details["size"] or 0, str(version or f"{_UNVERSIONED}{uuid.uuid4()}"))  # so nothing of it is kept
