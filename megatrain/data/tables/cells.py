"""Reads a table's cells as text, as class labels or as numbers."""

import json
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from megatrain.data.tables.columns import is_id_name
from megatrain.data.tables.table import Row, Table, read_table
from megatrain.data.text.packing import NO_LABEL
from megatrain.errors import InputError
from megatrain.utils.reading import could_have_thousands, with_decimal_point

_NO_VALUE = ["n/a", "#n/a", "na", "nan", "null", "-", "--", "?"]
_TOTALS = ["total", "totals", "total:", "grand total", "sum", "summe", "gesamt", "average"]

_TARGET_NAMES = ["target", "label", "y"]
_LARGEST = 1e18  # whose square fp32 still holds
_SPACED_THOUSANDS = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3}(?!\d))")


def cell(row: Row, column: str) -> str:
    value = row.cells.get(column)
    if isinstance(value, float) and math.isnan(value):  # as pandas writes an empty cell
        value = None
    if value is None or isinstance(value, list | dict):
        raise InputError(f"{row.place}: {column} is {'missing' if value is None else 'not text'}; mend that row")
    if isinstance(value, str) and re.search("[\ud800-\udfff]", value):
        raise InputError(f"{row.place}: {column} holds half of a surrogate pair; mend that row")
    return (value if isinstance(value, str) else json.dumps(value)).strip()


def label_of(row: Row, column: str) -> str:
    """Return a row's label. Whole numbers are normalised, however a spreadsheet or a data frame wrote them."""
    if not (label := cell(row, column)):
        raise InputError(f"{row.place}: the label is empty; mend or remove that row")
    if re.fullmatch(r"\d|-?\d+\.\d+([eE][+-]?\d+)?|-?\d[eE][+-]\d\d", number := with_decimal_point(label)):
        return str(int(float(number))) if float(number).is_integer() else number
    return label


def folded(label: str) -> str:
    """Return a label without its Unicode form, spacing and case. Case tells only single letters apart."""
    label = "".join(each for each in unicodedata.normalize("NFKC", label) if unicodedata.category(each) != "Cf")
    return " ".join(label.casefold().split()) if len(label) > 1 else label


def find_labels(table: Table, column: str, say: Callable[[str], None]) -> list[str]:
    """Return the distinct labels, numbers first and each kind sorted. Raise for a label that looks like a mistake."""
    spellings = Counter(label_of(row, column) for row in table.rows)
    usual = {folded(label): label for label, _ in reversed(spellings.most_common())}
    counts: Counter[str] = Counter()
    for label, count in spellings.items():
        counts[usual[folded(label)]] += count

    def rows_with(wanted: Collection[str]) -> Iterator[tuple[int, Row, str]]:
        labelled = ((number, row, usual[folded(label_of(row, column))]) for number, row in enumerate(table.rows))
        return (each for each in labelled if each[2] in wanted) if wanted else iter(())

    for label in sorted(spellings.keys() - counts.keys())[:5]:
        say(f"note: {table.path}: the label {label!r} is read as {usual[folded(label)]!r}")
    if len(counts) < 2 or (len(counts) == len(table.rows) > 20):
        problem = "only one label" if len(counts) < 2 else "a different label in each row"
        or_else = "" if len(counts) < 2 else ", or predict it with --regression"
        raise InputError(f"column {column} of {table.path} has {problem}; choose another with --label-column{or_else}")
    numbers = sorted((label for label in counts if re.fullmatch(r"-?\d{1,18}", label)), key=int)
    words = sorted(counts.keys() - numbers)
    if "-1" in counts and "2" in counts and "-2" not in counts and "0" in counts:
        raise InputError(
            f"{next(rows_with(['-1']))[1].place}: the label -1 marks a row with no label in SNLI and GLUE; remove "
            "such rows, or give that class another name"
        )
    lone = {label for label, count in counts.items() if count == 1}
    is_numbered = len(numbers) >= 2 and all(counts[word] == 1 for word in words)
    for number, row, label in rows_with(lone):
        if is_numbered and label in words:  # such as n/a
            raise InputError(f"{row.place}: the label {label!r} stands among numbers; mend or remove that row")
        if label.lower() in _NO_VALUE:
            raise InputError(f"{row.place}: the label {label!r} stands for none; mend or remove that row")
        if number == len(table.rows) - 1:
            _refuse_totals(row)
    if lone:
        _, row, label = next(rows_with(lone))
        say(f"note: {row.place}: no other row has the label {label!r}")
    return numbers + words


def _refuse_totals(row: Row) -> None:
    if any(str(each).strip().lower() in _TOTALS for each in row.cells.values()):
        raise InputError(f"{row.place} looks like a row of totals; remove it")


def number_of(row: Row, column: str | None, labels: list[str]) -> int:
    if column is None:
        return NO_LABEL
    if (label := label_of(row, column)) in labels:
        return labels.index(label)
    for number, other in enumerate(labels):
        if folded(other).casefold() == folded(label).casefold():
            return number
    raise InputError(
        f"{row.place}: the label {label!r} is not among the training labels {', '.join(labels[:20])}; mend that row"
    )


def with_class_numbers(table: Table, column: str) -> Table:
    """Return the table with a ClassLabel's numbers in place of its names."""
    numbers = {name: number for number, name in enumerate(table.classes[column])}
    rows = (Row(row.place, row.cells | {column: numbers.get(row.cells.get(column, ""))}) for row in table.rows)
    return table.with_rows(rows)


def has_fractions(table: Table, column: str) -> bool:
    """Return whether a column holds mostly numbers, of which some are not whole."""
    labels = (_plain(label_of(row, column)) for row in table.rows)
    numbers = (label for label in labels if re.fullmatch(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", label))
    are_whole = Counter(re.fullmatch(r"[+-]?\d+", number) is not None for number in numbers)
    return 2 * are_whole.total() > len(table.rows) and are_whole[False] > 0


def number_reader(table: Table, column: str) -> Callable[[Row], float]:
    """Return what reads a row's number in a column, with the decimal mark that the whole column shows."""
    _refuse_totals(table.rows[-1])
    texts = (text for row in table.rows if isinstance(text := row.cells.get(column), str))
    mark = _decimal_mark(texts, table.delimiter)
    return lambda row: _cell(row, column, mark, "mend or remove that row")


def read_numbers(
    path: str, header: bool | None, features: Sequence[str], target: str | None
) -> tuple[list[str], np.ndarray]:
    """Return the columns' names and their values in fp64, with the target last."""
    table = read_table(path, header)
    for name in table.classes:
        table = with_class_numbers(table, name)
    last = [name for name in table.columns if not is_id_name(name)][-1:] or table.columns[-1:]
    usual = next(name for name in [*_TARGET_NAMES, *last] if name in table.columns)
    target = table.column(target or usual, "--label-column")
    named = [table.column(name, "--feature-columns") for name in features]
    columns = named or [name for name in table.columns if name != target and not is_id_name(name)]
    if not columns or target in columns:
        raise InputError(
            f"{table.path} needs features beside its target column {target}; separate them by tabs or commas, or "
            "choose with --label-column and --feature-columns"
        )
    columns.append(target)
    cells = [cell for row in table.rows for name in columns if isinstance(cell := row.cells.get(name), str)]
    mark = _decimal_mark(cells, table.delimiter)
    way_out = "mend it, or see --feature-columns and --header"
    return columns, np.array([[_cell(row, name, mark, way_out) for name in columns] for row in table.rows], np.float64)


def _decimal_mark(cells: Iterable[str], delimiter: str) -> str | None:
    """Return the decimal mark of these numbers, or None if no cell shows it, as 1,234 and 1.234 do not."""
    shows_a_point = has_commas = False
    for cell in map(_plain, cells):
        if with_decimal_point(cell) != cell or cell.count(".") > 1:
            return ","
        shows_a_point |= cell.count(",") > 1 or ("." in cell and not could_have_thousands(cell, "."))
        has_commas |= "," in cell
    # Where the decimal mark is a comma, spreadsheets divide the columns by something else.
    return "." if shows_a_point or (delimiter == "," and not has_commas) else None


def _plain(cell: str) -> str:
    return _SPACED_THOUSANDS.sub("", cell.strip().replace("\N{MINUS SIGN}", "-"))


def _number(cell: Any, mark: str | None) -> float | None:
    if isinstance(cell, str):
        cell = _plain(cell)
        if "_" in cell or (mark is None and "." in cell):
            return None
    if isinstance(cell, str) and mark:
        whole, _, fraction = cell.partition(mark)
        other = "." if mark == "," else ","
        if other in whole and not could_have_thousands(whole, other):
            return None
        cell = whole.replace(other, "") + ("." if mark in cell else "") + fraction
    try:
        number = float(cell)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if abs(number) < _LARGEST else None


def _cell(row: Row, column: str, mark: str | None, way_out: str) -> float:
    if (number := _number(cell := row.cells.get(column), mark)) is not None:
        return number
    problem = f"is no number under {_LARGEST:g}; {way_out}"
    if isinstance(cell, str) and mark is None and could_have_thousands(_plain(cell), ".,"):
        problem = "could have thousands or three decimals; leave out the thousands' separators, or add a fourth decimal"
    elif isinstance(cell, str) and mark == "," and _number(cell, ".") is not None:
        problem = "has a decimal point, where other cells have a comma; write all alike"
    raise InputError(f"{row.place}: column {column} holds {cell!r:.40}, which {problem}")
