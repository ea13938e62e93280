"""The value of a setting that names a class of the user's."""

import hashlib
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from megatrain.errors import InputError


class NamedClass(str):
    """FILE.py:NAME, as the user has given it to this process: in a flag, a run file or a keyword.

    It is stored as text, and so comes back from a run folder as a plain `str`. Only a `NamedClass` is ever imported,
    which is how the code that a run folder names stays unrun until the user names it again.
    """

    given: Callable[..., Any] | None = None  # the class itself, if a keyword had that

    @classmethod
    def of(cls, value: Any, label: str) -> "NamedClass":
        if isinstance(value, str | os.PathLike) and ":" in str(value):
            return cls(value)
        if not (inspect.isclass(value) or inspect.isfunction(value)):
            raise InputError(f"{label} must be FILE.py:NAME or a class, not {value!r}")
        file = getattr(inspect.getmodule(value), "__file__", None) or "FILE.py"  # a notebook has none
        named = cls(f"{file}:{value.__name__}")
        named.given = value
        return named


def file_of(reference: str) -> Path:
    return Path(reference.rpartition(":")[0]).expanduser().resolve()


def class_of(reference: str) -> str:
    return reference.rpartition(":")[2]


def digests_of(references: dict[str, str]) -> dict[str, str]:
    """Return a digest of the file of each FILE.py:NAME that has one, under the same keys."""
    files = {key: file_of(reference) for key, reference in references.items()}
    return {key: hashlib.sha256(file.read_bytes()).hexdigest() for key, file in files.items() if file.is_file()}
