"""Reads TSV and CSV with or without a header, JSON, Parquet and labelled lines, into rows that know their line."""

import json
import re
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from megatrain.data.columnar import ClassNames, decoded, labels_among, read_columnar
from megatrain.data.data_sets import DataSet, Split
from megatrain.data.disk_list import DiskList
from megatrain.data.folders import find_files, find_split
from megatrain.data.tables.delimited import (
    Lines,
    Records,
    column_name,
    is_header,
    is_sentence_list,
    read_sentences,
    split_records,
)
from megatrain.errors import InputError, suggestion
from megatrain.storage.paths import is_file, is_pattern, path_of
from megatrain.utils.reading import check_nesting, holds_json, is_columnar, read_lines, read_records, suffix_of

LABEL_NAMES = ["label", "labels"]
TEXT_NAMES = ["text", "sentence", "review", "tweet", "comment", "content", "body", "document", "utterance"]
CHAT_NAMES = ["messages", "conversations", "conversation"]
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
    """The rows of a file or of its shards, with their columns and how they were read."""

    path: Path
    columns: list[str]  # in lower case; with no header, their numbers from 0
    has_header: bool
    rows: Sequence[Row]  # on disk
    form: str = ""  # how it was read, if that had to be guessed
    label_columns: Sequence[str] = ()  # which are never the text by default
    delimiter: str = ""
    lines: Sequence[int] = ()  # of a list's sentences, if blank lines lie between them
    classes: ClassNames = field(default_factory=dict)  # the cells of such a column hold the names, or None
    cache: str | None = None  # the folder for its rows

    def characters(self) -> str:
        """Return each character in the table's cells, however they are nested."""
        found: set[str] = set()
        for row in self.rows:
            found.update(*_texts_in(row.cells))
        return "".join(sorted(found))

    def with_rows(self, rows: Iterable[Row]) -> "Table":
        """Return the table with other rows, and with their columns."""
        columns: dict[str, Any] = {}

        def noted(row: Row) -> Row:
            columns.update(dict.fromkeys(row.cells))
            return row

        kept = DiskList(map(noted, rows), self.cache)
        return replace(self, rows=kept, columns=list(columns))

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
    cache: str | None = None,
) -> Table:
    """Read a table. `like` is the training table, whose column names help to tell whether this one has a header.

    A file to predict for may be a plain list of sentences. Give such a file the `labels` that its rows could end in.
    Several shards make one table, and a data set gives its split for this `use`.
    """
    split = find_split(name, use, is_table=True)

    def read(path: Path, earlier: Table | None = None) -> Table:
        return _read_shard(Table(path, [], True, [], cache=cache), split, header, like or earlier, labels)

    table = read(split.files[0])
    if others := split.files[1:]:
        table = replace(_joined(table, others, read), path=path_of(name), lines=())
    if not table.rows:
        raise InputError(f"{table.path} holds no rows; check the file")
    return table


def _joined(first: Table, others: Iterable[Path], read: Callable[[Path, Table], Table]) -> Table:
    """Read the other shards, one at a time, after the first. The first that has rows decides the columns."""
    classes = dict(first.classes)

    def rows() -> Iterator[Row]:
        nonlocal first
        yield from first.rows
        for path in others:
            shard = read(path, first)
            if shard.rows and first.rows:
                _check_alike(shard, first)
            first = first if first.rows else shard
            for name, names in shard.classes.items():
                classes[name] = list(dict.fromkeys([*classes.get(name, ()), *names]))
            yield from shard.rows

    whole = DiskList(rows(), first.cache)
    return replace(first, rows=whole, classes=classes)


def _check_alike(shard: Table, first: Table) -> None:
    if set(shard.columns) != set(first.columns):
        raise InputError(
            f"{shard.path} has the columns {', '.join(shard.columns)}, and {first.path} has "
            f"{', '.join(first.columns)}; give only the shards of one table"
        )
    if differing := sorted(shard.classes.keys() ^ first.classes.keys()):
        raise InputError(
            f"{differing[0]} is a ClassLabel in only one of {first.path} and {shard.path}; write all shards alike"
        )


def _read_shard(
    empty: Table, split: Split, header: bool | None, like: Table | None, labels: Collection[str] | None
) -> Table:
    path, classes = empty.path, ClassNames()
    if is_columnar(path):
        rows = read_columnar(path, declared=split.features, classes=classes)
        shown = (
            row if split.columns is None else {name: row[name] for name in row if name in split.columns} for row in rows
        )
        table = _from_records(empty, (("row", number, row) for number, row in enumerate(shown, 1)))
        return replace(table, classes={column_name(name): names for name, names in classes.items()})
    if holds_json(path):
        table = _from_records(empty, read_records(path))
    else:
        table = _from_lines(empty, DiskList(read_lines(path), empty.cache), header, like, labels)
    return _with_classes(table, {column_name(name): each for name, each in labels_among(split.features).items()})


def _with_classes(table: Table, features: dict[str, Any]) -> Table:
    """Name the classes that a card declares for columns of JSON or CSV, which may hold the numbers or the names."""

    def name_of(row: Row, column: str) -> str | None:
        value, feature = row.cells.get(column), features[column]
        try:
            number = feature.str2int(value) if isinstance(value, str) and value not in ("", "-1") else value
            return None if number in (None, "") else decoded(int(number), feature)
        except (ValueError, TypeError):
            raise InputError(
                f"{row.place}: {column} is {value!r:.40}, which is no class in the data set's card; mend that row"
            ) from None

    if not (names := [name for name in features if name in table.columns]):
        return table
    rows = (Row(row.place, row.cells | {name: name_of(row, name) for name in names}) for row in table.rows)
    return replace(table.with_rows(rows), classes={name: features[name].names for name in names})


def is_table(name: str) -> bool:
    """Return whether a file is named as a table, or its first record has a label or a response."""
    path = find_files([name])[0] if is_pattern(name) or DataSet.open(name) else path_of(name)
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


def _from_records(empty: Table, records: Iterable[tuple[str, int, Any]]) -> Table:
    """Build a table from JSON or Parquet records. A bare string becomes a row with one column."""
    return empty.with_rows(_row_of(record, f"{empty.path}, {unit} {number}") for unit, number, record in records)


def _row_of(record: Any, place: str) -> Row:
    check_nesting(record, place)
    if isinstance(record, str):
        record = {"text": record}
    if not isinstance(record, dict):
        raise InputError(f'{place}: not a JSON object; each row must be one, such as {{"text": "...", "label": 1}}')
    keys = [key for key in record if not key.startswith("__index_level_")]
    cells = {column_name(key): _plain(record[key]) for key in keys}
    if len(cells) < len(keys):
        raise InputError(f"{place}: two keys differ only in case or spacing; rename one")
    return Row(place, cells)


def _from_lines(
    empty: Table, lines: Lines, header: bool | None, like: Table | None, labels: Collection[str] | None
) -> Table:
    path = empty.path
    if suffix_of(path) not in (".csv", ".tsv") and (table := _from_labelled_lines(empty, lines)):
        return table
    usual_names = _USUAL_NAMES | (set(filter(None, like.columns)) if like and like.has_header else set())
    first = next((line for _, line in lines if not line.isspace()), "")
    if column_name(first).strip('"') in CHAT_NAMES:
        usual_names |= {*CHAT_NAMES}
    elif labels is not None and is_sentence_list(path, lines, usual_names, labels):
        sentences = read_sentences(path, lines, usual_names, header, empty.cache)
        rows = DiskList((Row(f"{path}, line {number}", {"0": text}) for number, text in sentences), empty.cache)
        numbers = array("q", (number for number, _ in sentences))
        has_gaps = bool(numbers) and numbers[-1] - numbers[0] >= len(numbers)
        return Table(
            path, ["0"], False, rows, "a text on each line", lines=numbers if has_gaps else (), cache=empty.cache
        )
    return _from_delimited(empty, lines, header, usual_names, like)


def _from_delimited(
    empty: Table, lines: Lines, header: bool | None, usual_names: Collection[str], like: Table | None
) -> Table:
    path = empty.path
    found = split_records(path, lines, usual_names, cache=empty.cache)
    if not found.records:
        return replace(empty, has_header=False)
    line, first = found.records[0]
    if _has_only_a_title(found.records):
        raise InputError(f"{path}, line {line} looks like a title; remove it, or fill its other cells")
    if found.has_title:
        header = True
    if header is None:
        header = is_header((cells for _, cells in found.records), usual_names)
    if header is None and like is None:
        shown = ", ".join(cell.strip()[:30] for cell in first[:5])
        raise InputError(
            f"{path}, line {line}: {shown!r} could name the columns or be a row; add --header or --no-header"
        )

    names = [column_name(cell) for cell in first]
    columns = names if header else [str(number) for number in range(len(first))]
    if len(set(columns)) < len(columns):
        raise InputError(f"{path}, line {line}: two columns have the same name; rename one")
    rows = (
        Row(f"{path}, line {number}", dict(zip(columns, cells, strict=True)))
        for number, cells in found.records
        if not (header and [column_name(cell) for cell in cells] == names)  # joined files repeat it
    )
    form = f"line {line} is a header" if header else "no header"
    form += " under a title" if found.has_title else ""
    stored = DiskList(rows, empty.cache)
    return Table(path, columns, bool(header), stored, form, delimiter=found.delimiter, cache=empty.cache)


def _has_only_a_title(records: Records) -> bool:
    """Return whether the first row, alone of several, has nothing after its first cell."""
    are_bare = (not "".join(cells[1:]).strip() for _, cells in records)
    return len(records) > 4 and next(are_bare) and not any(are_bare)


def _from_labelled_lines(empty: Table, lines: Lines) -> Table | None:
    """Parse TREC's `COARSE:fine text` or fastText's `__label__NAME text` lines. Return None for any other file."""

    def row_of(number: int, line: str) -> Row:
        found, place = _LABELLED_LINE.fullmatch(line.strip()), f"{empty.path}, line {number}"
        assert found is not None
        if found["text"].startswith("__label__"):
            raise InputError(f"{place}: it has several labels, and a row can have one; mend it")
        fine = {"fine": f"{found['coarse']}:{found['fine']}"} if found["fine"] else {}
        return Row(place, {"text": found["text"], "label": found["coarse"] or found["name"], **fine})

    if not all(line.isspace() or _LABELLED_LINE.fullmatch(line.strip()) for _, line in lines):
        return None
    table = empty.with_rows(row_of(number, line) for number, line in lines if not line.isspace())
    columns = list(table.rows[0].cells) if table.rows else []
    return replace(table, columns=columns, form="a label begins each line", label_columns=columns[1:])
