"""Reads the values of flags that have a syntax of their own: ranges, amounts of memory and named files."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from megatrain.errors import InputError


def parse_ranges(words: Iterable[str], flag: str = "--skip-iterations") -> list[tuple[int, int]]:
    """Return the first and the last iteration of each range."""
    return [_range(part, flag) for word in words for part in word.replace(",", " ").split()]


def _range(text: str, flag: str) -> tuple[int, int]:
    found = re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", text)
    first, last = (int(found[1]), int(found[2] or found[1])) if found else (0, 0)
    if not 0 < first <= last:
        raise InputError(f"{flag} {text} is no iteration or range of them; write it as 120 or 300-349")
    return first, last


def parse_size(text: str, flag: str) -> int:
    """Return bytes. GB and G mean 2^30, since that is how GPUs are sold. A small number with no unit is GB too."""
    match = re.fullmatch(r"(\d{1,15}\.?\d*(?:e\+?\d{1,2})?) *(?:([kmgt])i?)?(b?)", text.strip().lower(), re.ASCII)
    if not match or not float(match[1]):
        raise InputError(f"{flag} must be an amount of memory such as 80GB or 512MiB, not {text!r}")
    unit = match[2] or ("g" if not match[3] and float(match[1]) < 2**20 else "b")
    return round(float(match[1]) * 1024 ** "bkmgt".index(unit))


def split_name(word: str) -> tuple[str | None, str]:
    """Divide NAME=PATH. A file or folder whose own name has an equals sign, such as `lang=en`, is a path."""
    is_path = os.path.lexists(os.path.expanduser(word.partition("/")[0] or word))
    given = None if is_path else re.fullmatch(r"([\w.-]+)=(.+)", word, re.DOTALL)
    return (given[1], given[2]) if given else (None, word)


def named_files(words: Sequence[str], flag: str) -> dict[str, str]:
    """Return the files by name. Each word is NAME=FILE, or a FILE whose stem is its name."""
    files: dict[str, str] = {}
    for word in words:
        given, file = split_name(word)
        name = given or Path(word).name.partition(".")[0].strip("*?") or "data"
        if name in files:
            raise InputError(f"{flag} has two sets named {name}; name them, as in first={files[name]} second={file}")
        files[name] = file
    return files
