"""Streams the documents of text, JSON and Parquet files, in passages of bounded size."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from megatrain.config.settings import TextSettings
from megatrain.data.columnar import read_columnar
from megatrain.errors import InputError
from megatrain.utils.reading import holds_json, is_columnar, read_lines, read_records

PASSAGE_CHARACTERS = 2**17

# No tokenizer joins a word to the space after it, or a line feed to the word after it, so a cut there changes no token.
_CLEAN_CUT = re.compile(r"(?<=[^\W_])(?= [^\W_])|(?<=\S\n)(?=[^\W_])")
_SURROGATE = re.compile("[\ud800-\udfff]")

Lines = Iterable[tuple[int, str]]


class Passage(NamedTuple):
    """A document, or one part of a long one."""

    text: str
    before: str = ""  # the last character of the part before, if it was cut cleanly
    starts_document: bool = True
    ends_document: bool = True


def read_passages(
    files: Iterable[Path], settings: TextSettings, on_read: Callable[[int], Any] | None = None
) -> Iterator[Passage]:
    for path in files:
        if settings.document_unit == "file" and not (is_columnar(path) or holds_json(path)):
            yield from _whole_file(read_lines(path, 8 * PASSAGE_CHARACTERS, on_read))
            continue
        for text in _documents(path, settings, on_read):
            if len(text) > PASSAGE_CHARACTERS:
                yield from _in_parts(text)
            else:
                yield Passage(text)


def _documents(path: Path, settings: TextSettings, on_read: Callable[[int], Any] | None) -> Iterator[str]:
    key = settings.json_key
    if is_columnar(path):
        for number, row in enumerate(read_columnar(path, on_read, key), 1):
            yield _text_of(row, key, f"{path}, row {number}")
    elif holds_json(path):
        for unit, number, record in read_records(path, on_read):
            text = record.get(key) if type(record) is dict else None
            yield text if type(text) is str and text.isascii() else _text_of(record, key, f"{path}, {unit} {number}")
    elif settings.document_unit == "paragraph":
        yield from _paragraphs(read_lines(path, on_read=on_read))
    else:
        yield from (line.removesuffix("\n") for _, line in read_lines(path, on_read=on_read) if not line.isspace())


def _in_parts(text: str) -> Iterator[Passage]:
    """Split a long text into passages. With no clean place to cut it is cut anyway, to bound the tokenizer's memory."""
    start, before = 0, ""
    while start < len(text):
        limit = start + 8 * PASSAGE_CHARACTERS
        cut = _CLEAN_CUT.search(text, start + PASSAGE_CHARACTERS, limit)
        stop = cut.start() if cut else limit
        yield Passage(text[start:stop], before, starts_document=start == 0, ends_document=stop >= len(text))
        before = text[stop - 1] if cut else ""
        start = stop


def _whole_file(lines: Lines) -> Iterator[Passage]:
    parts: list[str] = []
    size, before, is_first = 0, "", True
    for _, line in lines:
        if size >= PASSAGE_CHARACTERS and (_is_clean_cut(parts[-1], line) or size >= 8 * PASSAGE_CHARACTERS):
            yield Passage("".join(parts), before, starts_document=is_first, ends_document=False)
            before = "\n" if parts[-1].endswith("\n") else ""
            parts, size, is_first = [], 0, False
        parts.append(line)
        size += len(line)
    yield Passage("".join(parts), before, starts_document=is_first)


def _is_clean_cut(before: str, after: str) -> bool:
    return before.endswith("\n") and before[-2:-1].strip() != "" and after.removeprefix(" ")[:1].isalnum()


def _paragraphs(lines: Lines) -> Iterator[str]:
    runs = groupby((line for _, line in lines), str.isspace)
    return ("".join(run).removesuffix("\n") for is_blank, run in runs if not is_blank)


def _text_of(record: Any, key: str, place: str) -> str:
    """Return a record's text. A record is an object with its text under `key`, or a bare string."""
    text = record
    if isinstance(record, dict):
        names = [key] if key in record else [name for name in record if name.strip().lower() == key.lower()]
        if len(names) != 1:
            keys = json.dumps(list(record))
            raise InputError(f'{place}: no "{key}" among the keys {keys}; choose one with --json-key')
        if not isinstance(text := record[names[0]], str):
            shown = type(text).__name__ if isinstance(text, list | dict) else json.dumps(text, default=str)[:40]
            raise InputError(f'{place}: "{key}" is {shown}, not text; mend or remove that record')
    elif not isinstance(record, str):
        raise InputError(f'{place}: not a JSON object; each record must be one, such as {{"{key}": "..."}}')
    if _SURROGATE.search(text):
        raise InputError(f"{place}: the text holds half of a surrogate pair; mend or remove that record")
    return text
