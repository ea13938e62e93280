"""Reads TSV and CSV with or without a header, JSON, Parquet and labelled lines, into rows that know their line."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from megatrain.data.folders import find_files
from megatrain.data.hub_layout import HubDataset
from megatrain.data.tables.delimited import (
    Lines,
    column_name,
    is_header,
    is_sentence_list,
    read_sentences,
    split_records,
)
from megatrain.errors import InputError, suggestion
from megatrain.storage.paths import is_file, is_pattern, path_of
from megatrain.utils.reading import (
    check_nesting,
    holds_json,
    is_columnar,
    read_columnar,
    read_lines,
    read_records,
    suffix_of,
)

LABEL_NAMES = ["label", "labels"]
TEXT_NAMES = ["text", "sentence", "review", "tweet", "comment", "content", "body", "document", "utterance"]
_USUAL_NAMES = (
    {*LABEL_NAMES, "target", "class", "category", "sentiment"}
    | {"text", "sentence", "sentence1", "premise", "review", "tweet"}
    | {"prompt", "response", "question", "answer", "instruction", "completion", "input", "output"}
    | {"id", "idx", "index"}
)
_LABELLED_LINE = re.compile(r"(?:(?P<coarse>[A-Z]{3,}):(?P<fine>[A-Za-z]+)|__label__(?P<name>\S+)) +(?P<text>[^\t]+)")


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
    form: str = ""  # how it was read, if that had to be guessed
    label_columns: Sequence[str] = ()  # which are never the text by default
    delimiter: str = ""
    lines: Sequence[int] = ()  # of a list's sentences, if blank lines lie between them

    def text(self) -> str:
        """Return all the text in the table's cells, however they are nested."""
        return "".join(_texts_in([row.cells for row in self.rows]))

    def has_column(self, wanted: str) -> bool:
        name = column_name(wanted)
        return name in self.columns or (name.isdecimal() and int(name) < len(self.columns))

    def column(self, wanted: str, flag: str) -> str:
        """Return the column that `wanted` refers to, by name or by number from 0."""
        if (name := column_name(wanted)) in self.columns:
            return name
        if name.isdecimal() and int(name) < len(self.columns):
            return self.columns[int(name)]
        hint = suggestion(name, self.columns) or f"; choose one with {flag}"
        raise InputError(f"{self.path}, line 1: no column {wanted} among {', '.join(self.columns)}{hint}")


def read_table(
    name: str,
    header: bool | None = None,
    like: Table | None = None,
    labels: Collection[str] | None = None,
    use: str = "training",
) -> Table:
    """Read a table. `like` is the training table, whose column names help to tell whether this one has a header.

    A file to predict for may be a plain list of sentences. Give such a file the `labels` that its rows could end in.
    Several shards make one table, and a data set gives its split for this `use`.
    """
    first, *others = find_files([name], use, are_tables=True)
    table = _read_shard(first, header, like, labels)
    rows = list(table.rows)
    for path in others:
        shard = _read_shard(path, header, like or table, labels)
        if shard.rows and table.rows and set(shard.columns) != set(table.columns):
            raise InputError(
                f"{path} has the columns {', '.join(shard.columns)}, and {table.path} has {', '.join(table.columns)}; "
                "give only the shards of one table"
            )
        table = table if table.rows else shard
        rows += shard.rows
    if not rows:
        raise InputError(f"{path_of(name) if others else first} holds no rows; check the file")
    return replace(table, path=path_of(name), rows=rows, lines=()) if others else table


def _read_shard(path: Path, header: bool | None, like: Table | None, labels: Collection[str] | None) -> Table:
    if is_columnar(path):
        return _from_records(path, (("row", number, row) for number, row in enumerate(read_columnar(path), 1)))
    if holds_json(path):
        return _from_records(path, read_records(path))
    return _from_lines(path, list(read_lines(path)), header, like, labels)


def is_table(name: str) -> bool:
    """Return whether a file is named as a table, or its first record has a label or a response."""
    path = find_files([name])[0] if is_pattern(name) or HubDataset.open(name) else path_of(name)
    if not (is_file(path) and (is_columnar(path) or holds_json(path))):
        return suffix_of(path) in (".tsv", ".csv")
    first = next(read_columnar(path) if is_columnar(path) else (record for *_, record in read_records(path)), None)
    return isinstance(first, dict) and any(column_name(key) in (*LABEL_NAMES, "response", "messages") for key in first)


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item)
    else:
        yield (value if isinstance(value, str) else json.dumps(value, default=str)).encode(errors="ignore").decode()


def _plain(value: Any) -> Any:
    """Convert Parquet's decimals, dates and bytes to text."""
    if isinstance(value, str | int | float | list | dict | None):
        return value
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _from_records(path: Path, records: Iterable[tuple[str, int, Any]]) -> Table:
    """Build a table from JSON or Parquet records. A bare string becomes a row with one column."""
    rows = []
    for unit, number, record in records:
        place = f"{path}, {unit} {number}"
        check_nesting(record, place)
        if isinstance(record, str):
            record = {"text": record}
        if not isinstance(record, dict):
            raise InputError(f'{place}: not a JSON object; each row must be one, such as {{"text": "...", "label": 1}}')
        keys = [key for key in record if not key.startswith("__index_level_")]
        cells = {column_name(key): _plain(record[key]) for key in keys}
        if len(cells) < len(keys):
            raise InputError(f"{place}: two keys differ only in case or spacing; rename one")
        rows.append(Row(place, cells))
    return Table(path, list(dict.fromkeys(name for row in rows for name in row.cells)), True, rows)


def _from_lines(
    path: Path, lines: Lines, header: bool | None, like: Table | None, labels: Collection[str] | None
) -> Table:
    if suffix_of(path) not in (".csv", ".tsv") and (table := _from_labelled_lines(path, lines)):
        return table
    usual_names = _USUAL_NAMES | (set(filter(None, like.columns)) if like and like.has_header else set())
    if labels is not None and is_sentence_list(path, lines, usual_names, labels):
        sentences = read_sentences(path, lines, usual_names, header)
        rows = [Row(f"{path}, line {number}", {"0": sentence}) for number, sentence in sentences]
        numbers = [number for number, _ in sentences]
        has_gaps = bool(numbers) and numbers[-1] - numbers[0] >= len(numbers)
        return Table(path, ["0"], False, rows, "a text on each line", lines=numbers if has_gaps else ())
    return _from_delimited(path, lines, header, usual_names, like)


def _from_delimited(
    path: Path, lines: Lines, header: bool | None, usual_names: Collection[str], like: Table | None
) -> Table:
    found = split_records(path, lines, usual_names)
    if not found.records:
        return Table(path, [], False, [])
    line, first = found.records[0]
    if _has_only_a_title([cells for _, cells in found.records]):
        raise InputError(f"{path}, line {line} looks like a title; remove it, or fill its other cells")
    if found.has_title:
        header = True
    if header is None:
        header = is_header([cells for _, cells in found.records], usual_names)
    if header is None and like is None:
        shown = ", ".join(cell.strip()[:30] for cell in first[:5])
        raise InputError(
            f"{path}, line {line}: {shown!r} could name the columns or be a row; add --header or --no-header"
        )

    names = [column_name(cell) for cell in first]
    columns = names if header else [str(number) for number in range(len(first))]
    if len(set(columns)) < len(columns):
        raise InputError(f"{path}, line {line}: two columns have the same name; rename one")
    rows = [
        Row(f"{path}, line {number}", dict(zip(columns, cells, strict=True)))
        for number, cells in found.records
        if not (header and [column_name(cell) for cell in cells] == names)  # joined files repeat it
    ]
    form = f"line {line} is a header" if header else "no header"
    form += " under a title" if found.has_title else ""
    return Table(path, columns, bool(header), rows, form, delimiter=found.delimiter)


def _has_only_a_title(rows: list[list[str]]) -> bool:
    """Return whether the first row, alone of several, has nothing after its first cell."""
    are_bare = [not "".join(cells[1:]).strip() for cells in rows]
    return len(rows) > 4 and are_bare[0] and not any(are_bare[1:])


def _from_labelled_lines(path: Path, lines: Lines) -> Table | None:
    """Parse TREC's `COARSE:fine text` or fastText's `__label__NAME text` lines. Return None for any other file."""
    rows = []
    for number, line in (each for each in lines if not each[1].isspace()):
        if not (found := _LABELLED_LINE.fullmatch(line.strip())):
            return None
        if found["text"].startswith("__label__"):
            raise InputError(f"{path}, line {number}: it has several labels, and a row can have one; mend it")
        fine = {"fine": f"{found['coarse']}:{found['fine']}"} if found["fine"] else {}
        rows.append(
            Row(f"{path}, line {number}", {"text": found["text"], "label": found["coarse"] or found["name"], **fine})
        )
    columns = list(rows[0].cells) if rows else []
    return Table(path, columns, True, rows, "a label begins each line", label_columns=columns[1:])
