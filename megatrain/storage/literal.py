"""Makes a remote path mean its name, as a local one does.

`UPath` hands its own name to fsspec's `rm` and `glob`, which take it for a pattern: unlinking `seed[1]/latest` would
delete `seed1/latest`. On S3, `rm` also sends a bulk delete and does not read which keys were refused.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any

from fsspec.utils import glob_translate
from upath.registry import get_upath_class, register_implementation

from megatrain.errors import DeletionRefused


def listing(system: Any, folder: str, pattern: str = "**", with_folders: bool = False) -> dict[str, dict[str, Any]]:
    """Return the details of what matches a pattern inside a folder, by its name in there."""
    root = folder.rstrip("/")
    depth = None if "**" in pattern else pattern.count("/") + 1
    wanted = re.compile(glob_translate(pattern))
    found = system.find(root, maxdepth=depth, withdirs=with_folders, detail=True)
    inside = {name[len(root) + 1 :]: details for name, details in found.items() if name.startswith(f"{root}/")}
    return {name: details for name, details in inside.items() if name and wanted.match(name)}


def delete(system: Any, name: str) -> None:
    """Delete the one file of this name, if there is one."""
    try:
        with suppress(FileNotFoundError):
            system.rm_file(name)
    except PermissionError:
        raise DeletionRefused(
            f"deleting {system.unstrip_protocol(name)} was denied; let this job's credentials delete there"
        ) from None


class _Literal:
    def unlink(self: Any, missing_ok: bool = False) -> None:
        if self.exists():
            delete(self.fs, self.path)
        elif not missing_ok:
            raise FileNotFoundError(str(self))

    def glob(self: Any, pattern: str, **unused: Any) -> Iterator[Any]:
        return (self / name for name in listing(self.fs, self.path, pattern, with_folders=True))

    def rglob(self: Any, pattern: str, **unused: Any) -> Iterator[Any]:
        return self.glob(f"**/{pattern}")


@cache
def register(scheme: str) -> type:
    """Give every `UPath` of this scheme the methods above, and return its class."""
    if (usual := get_upath_class(scheme)) is None:
        raise ValueError(f"Unsupported filesystem: {scheme!r}")
    literal: Any = type(usual)(f"path_{scheme}", (_Literal, usual), {"__module__": __name__})  # type: ignore[misc]
    register_implementation(scheme, literal, clobber=True)
    return literal


def __getattr__(name: str) -> type:
    """Return a scheme's path class by its name, so that a worker process can unpickle a path."""
    if not name.startswith("path_"):
        raise AttributeError(name)
    return register(name.removeprefix("path_"))
