"""The failures that reach a user as one message, with no traceback."""

import difflib
from collections.abc import Iterable
from importlib import import_module
from typing import Any


class MegatrainError(Exception):
    """The run failed for a known reason, such as a full disk."""

    exit_code = 1


class InputError(MegatrainError, ValueError):
    """The user's input is wrong. The message names the cause and the way out."""

    exit_code = 2


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return the end of a message that offers the nearest known word, or nothing if none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=0.75)
    return f"; did you mean {nearest[0]}?" if nearest else ""


def import_extra(name: str, extra: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        raise InputError(
            f"this needs the {name} package; install the {extra} extra: pip install '.[{extra}]'"
        ) from None


def import_hf(name: str) -> Any:
    return import_extra(name, "hf")
