"""Streams the records of a file of JSON Lines, or of one JSON array."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from megatrain.errors import InputError
from megatrain.utils.reading import LONGEST_LINE, read_lines

Record = tuple[str, int, Any]  # "line" or "item", its number from 1, and its value

_PART = 2**16  # characters of an array that are read at a time
_SPACE = re.compile(r"\s*")
_decode = json.JSONDecoder(strict=False).raw_decode  # on a short line, twice as fast as `decode`


def read_records(path: Path, on_read: Callable[[int], Any] | None = None) -> Iterator[Record]:
    with closing(read_lines(path, _PART)) as parts:
        start = next((part.lstrip() for _, part in parts if not part.isspace()), "")
    if start.startswith("["):
        return _items(path, (part for _, part in read_lines(path, _PART, on_read)))
    return _lines(path, read_lines(path, on_read=on_read))


def _lines(path: Path, lines: Iterator[tuple[int, str]]) -> Iterator[Record]:
    for number, line in lines:
        if not (line := line.strip()):
            continue
        try:
            value, end = _decode(line)
            if end < len(line):
                raise ValueError("Extra data")
        except (ValueError, RecursionError) as error:
            raise _invalid(path, number, getattr(error, "msg", error)) from None
        yield "line", number, value


def _items(path: Path, parts: Iterator[str]) -> Iterator[Record]:
    array = _Window(path, parts)
    array.take("[")
    number = 0
    while array.next_character() != "]":
        if number:
            array.take(",")
        number += 1
        yield "item", number, array.take_value()
    array.take("]")
    if array.next_character():
        raise array.invalid("Extra data after the array")


class _Window:
    """The text of a file from a position on, which reads more as it is needed and forgets what has been taken."""

    def __init__(self, path: Path, parts: Iterator[str]) -> None:
        self._path = path
        self._parts = parts
        self._text = ""
        self._position = 0
        self._lines_forgotten = 0

    def next_character(self) -> str:
        """Skip any space, and return what follows it. That is nothing at the end of the file."""
        while True:
            space = _SPACE.match(self._text, self._position)
            assert space is not None
            self._position = space.end()
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def take(self, character: str) -> None:
        if self.next_character() != character:
            raise self.invalid(f"Expecting {character!r}")
        self._position += 1

    def take_value(self) -> Any:
        self.next_character()
        while True:
            try:
                value, end = _decode(self._text, self._position)
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if may_be_cut and self._read_more():
                    continue
                self._position = error.pos
                raise self.invalid(error.msg) from None
            except (ValueError, RecursionError) as error:
                raise self.invalid(error) from None
            if end < len(self._text) or not self._read_more():  # a number may go on in the next part
                self._position = end
                return value

    def invalid(self, why: object) -> InputError:
        return _invalid(self._path, self._lines_forgotten + self._text.count("\n", 0, self._position) + 1, why)

    def _read_more(self) -> bool:
        """At least double the text that is left, so that a long value is parsed only a few times."""
        left = len(self._text) - self._position
        if left > LONGEST_LINE:
            raise self.invalid(f"an item is longer than {LONGEST_LINE:,} characters")
        more, size = [], 0
        while size <= max(left, _PART) and (part := next(self._parts, "")):
            more.append(part)
            size += len(part)
        if more:
            self._lines_forgotten += self._text.count("\n", 0, self._position)
            self._text = "".join([self._text[self._position :], *more])
            self._position = 0
        return bool(more)


def _invalid(path: Path, line: int, why: object) -> InputError:
    return InputError(
        f"{path}, line {line}: not valid JSON ({why}); give one object on each line, or one array of them"
    )
