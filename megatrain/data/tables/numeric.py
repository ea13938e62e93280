"""Reads a table of numbers, as features and a target."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from megatrain.data.tables.columns import is_id_name
from megatrain.data.tables.table import Row, read_table
from megatrain.errors import InputError
from megatrain.utils.reading import could_have_thousands, with_decimal_point

_TARGET_NAMES = ["target", "label", "y"]
_LARGEST = 1e18  # whose square fp32 still holds
_SPACED_THOUSANDS = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3}(?!\d))")


def read_numbers(
    path: str, header: bool | None, features: Sequence[str], target: str | None
) -> tuple[list[str], np.ndarray]:
    """The columns' names and their values in fp64, with the target last."""
    table = read_table(path, header)
    last = [name for name in table.columns if not is_id_name(name)][-1:] or table.columns[-1:]
    usual = next(name for name in [*_TARGET_NAMES, *last] if name in table.columns)
    target = table.column(target or usual, "--label-column")
    columns = [table.column(name, "--feature-columns") for name in features] or [
        name for name in table.columns if name != target and not is_id_name(name)
    ]
    if not columns or target in columns:
        raise InputError(
            f"{table.path} needs features beside its target column {target}; separate them by tabs or commas, or "
            "choose with --label-column and --feature-columns"
        )
    columns.append(target)
    cells = [cell for row in table.rows for name in columns if isinstance(cell := row.cells.get(name), str)]
    mark = _decimal_mark(cells, table.delimiter)
    return columns, np.array([[_cell(row, name, mark) for name in columns] for row in table.rows], np.float64)


def _decimal_mark(cells: list[str], delimiter: str) -> str | None:
    """Return None if no cell shows it, as 1,234 and 1.234 do not."""
    cells = [_plain(cell) for cell in cells]
    if any(with_decimal_point(cell) != cell or cell.count(".") > 1 for cell in cells):
        return ","
    if any(cell.count(",") > 1 or ("." in cell and not could_have_thousands(cell, ".")) for cell in cells):
        return "."
    # Where the decimal mark is a comma, spreadsheets divide the columns by something else.
    return "." if delimiter == "," and not any("," in cell for cell in cells) else None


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
        cell = whole.replace(other, "") + "." * (mark in cell) + fraction
    try:
        number = float(cell)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if abs(number) < _LARGEST else None


def _cell(row: Row, column: str, mark: str | None) -> float:
    if (number := _number(cell := row.cells.get(column), mark)) is not None:
        return number
    problem = f"is no number under {_LARGEST:g}; mend it, or see --feature-columns and --header"
    if isinstance(cell, str) and mark is None and could_have_thousands(_plain(cell), ".,"):
        problem = "could have thousands or three decimals; leave out the thousands' separators, or add a fourth decimal"
    elif isinstance(cell, str) and mark == "," and _number(cell, ".") is not None:
        problem = "has a decimal point, where other cells have a comma; write all alike"
    raise InputError(f"{row.place}: column {column} holds {cell!r:.40}, which {problem}")
