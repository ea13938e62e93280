"""Reads TSV and CSV with or without a header, JSON Lines and JSON arrays, into rows that know their line."""

import csv
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatrain.data.lines import find_files, holds_json, read_lines, suffix_of
from megatrain.errors import InputError, suggestion

LABEL_NAMES = ["label", "labels"]
_USUAL_NAMES = (
    {*LABEL_NAMES, "target", "class", "category", "sentiment"}
    | {"text", "sentence", "sentence1", "premise"}
    | {"prompt", "response", "question", "answer", "instruction"}
    | {"id", "idx", "index"}
)
_LONGEST_FIELD = 2**30

Lines = list[tuple[int, str]]


@dataclass(frozen=True)
class Row:
    place: str  # the file and line, for messages
    cells: dict[str, Any]


@dataclass(frozen=True)
class Table:
    path: Path
    columns: list[str]  # in lower case; with no header, their numbers from 0
    has_header: bool
    rows: list[Row]
    is_json: bool = False

    def text(self) -> str:
        """All the text in its cells, however they are nested."""
        return "".join(_texts_in([row.cells for row in self.rows]))

    def column(self, wanted: str, flag: str) -> str:
        """The column that a name or a number from 0 means."""
        if (name := _name(wanted)) in self.columns:
            return name
        if name.isdecimal() and int(name) < len(self.columns):
            return self.columns[int(name)]
        hint = suggestion(name, self.columns) or f"; choose one with {flag}"
        raise InputError(f"{self.path}, line 1: no column {wanted} among {', '.join(self.columns)}{hint}")


def read_table(name: str, header: bool | None = None, like: Table | None = None) -> Table:
    """`like` is the training table, whose column names help to tell whether this one has a header."""
    if Path(name).expanduser().is_dir():
        raise InputError(f"{name} is a folder; name a TSV, CSV or JSON file")
    (path,) = find_files([name])
    lines = list(read_lines(path))
    table = _from_json(path, lines) if holds_json(path) else _from_delimited(path, lines, header, like)
    if not table.rows:
        raise InputError(f"{path} holds no rows; check the file")
    return table


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item)
    else:
        yield (value if isinstance(value, str) else json.dumps(value)).encode(errors="ignore").decode()


def _name(cell: str) -> str:
    return cell.strip().lower()


def _from_json(path: Path, lines: Lines) -> Table:
    rows = []
    for place, record in _json_records(path, lines):
        if not isinstance(record, dict):
            raise InputError(f'{place}: not a JSON object; each row must be one, such as {{"text": "...", "label": 1}}')
        rows.append(Row(place, {_name(key): value for key, value in record.items()}))
    return Table(path, list(dict.fromkeys(name for row in rows for name in row.cells)), True, rows, is_json=True)


def _json_records(path: Path, lines: Lines) -> Iterator[tuple[str, Any]]:
    def parse(text: str, first_line: int) -> Any:
        try:
            return json.loads(text, strict=False)
        except (ValueError, RecursionError) as error:
            line = first_line + getattr(error, "lineno", 1) - 1
            raise InputError(f"{path}, line {line}: not valid JSON ({getattr(error, 'msg', error)}); mend it") from None

    filled = [(number, line) for number, line in lines if not line.isspace()]
    if filled and filled[0][1].lstrip().startswith("["):
        records = parse("".join(line for _, line in lines), 1)
        return ((f"{path}, item {number}", record) for number, record in enumerate(records, 1))
    return ((f"{path}, line {number}", parse(line.rstrip("\n"), number)) for number, line in filled)


def _from_delimited(path: Path, lines: Lines, header: bool | None, like: Table | None) -> Table:
    delimiter = _delimiter(path, "".join(line for _, line in lines[:200]))
    records = (delimiter == "\t" and _unquoted_records(lines)) or _quoted_records(path, lines, delimiter)
    if not records:
        return Table(path, [], False, [])
    for number, cells in records:
        if len(cells) != len(records[0][1]):
            raise InputError(
                f"{path}, line {number}: {len(cells)} fields, where line {records[0][0]} has {len(records[0][1])}; "
                f"put a text that holds {delimiter!r} in double quotes, and remove any line that is not a row"
            )
    while len(records[0][1]) > 1 and not any(
        cells[-1].strip() for _, cells in records
    ):  # each line ends in a separator
        records = [(number, cells[:-1]) for number, cells in records]
    has_header = _starts_with_header([cells for _, cells in records], like) if header is None else header
    columns = [_name(cell) if has_header else str(number) for number, cell in enumerate(records[0][1])]
    if len(set(columns)) < len(columns):
        raise InputError(f"{path}, line {records[0][0]}: two columns have the same name; rename one")
    rows = [Row(f"{path}, line {n}", dict(zip(columns, cells, strict=True))) for n, cells in records[has_header:]]
    return Table(path, columns, has_header, rows)


def _delimiter(path: Path, opening: str) -> str:
    """The one that the first row has outside quotes."""
    first = re.sub(r'"[^"]*"', "", opening).lstrip("\n").partition("\n")[0]
    if "\t" in first:
        return "\t"
    other = max(",;", key=first.count)
    is_one_column = suffix_of(path) == ".tsv" and _USUAL_NAMES.isdisjoint(map(_name, first.split(other)))
    return "\t" if is_one_column else other


def _unquoted_records(lines: Lines) -> list[tuple[int, list[str]]] | None:
    """Most TSV files use no quoting, and their texts hold stray quotes. None if the lines are not rows that way."""

    def unwrap(cell: str) -> str:  # a spreadsheet wraps a text that holds a quote, and doubles that quote
        wrapped = re.fullmatch(r'"((?:[^"]|"")*)"', cell)
        return wrapped[1].replace('""', '"') if wrapped else cell

    records = [(number, line.removesuffix("\n").split("\t")) for number, line in lines if not line.isspace()]
    if len({len(cells) for _, cells in records}) != 1:
        return None
    return [(number, [unwrap(cell) for cell in cells]) for number, cells in records]


def _quoted_records(path: Path, lines: Lines, delimiter: str) -> list[tuple[int, list[str]]]:
    csv.field_size_limit(_LONGEST_FIELD)
    reader = csv.reader(
        (line for _, line in lines), delimiter=delimiter, strict=True, skipinitialspace=delimiter != "\t"
    )
    records, number = [], 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                records.append((number, cells))
            number = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {number}: {error}; close its quotes, and double any inside a text") from None
    return records


def _starts_with_header(records: list[list[str]], like: Table | None) -> bool:
    """None of a header's cells comes again in its column, and one is a known name or else all are single words."""
    first = [_name(cell) for cell in records[0]]
    if any(_name(cell) == name for cells in records[1:] for cell, name in zip(cells, first, strict=True) if name):
        return False
    if like is not None:
        return not _USUAL_NAMES.union(like.columns if like.has_header else []).isdisjoint(filter(None, first))
    return not _USUAL_NAMES.isdisjoint(first) or all(re.fullmatch(r"|[^\W\d][\w-]*", name) for name in first)
