"""Matches a table's labels with a model's classes, where one side has their names and the other their numbers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from megatrain.data.listing import few
from megatrain.data.tables.cells import label_of, number_of
from megatrain.data.tables.table import Row, Table
from megatrain.errors import InputError


@dataclass(frozen=True)
class Classes:
    names: Sequence[str] = ()  # that the numbers from 0 stand for, if that is known
    may_be_positions: bool = False  # whether a model's labels that are numbers may have been those of a ClassLabel


UNNAMED = Classes()


def named_classes(table: Table, column: str, class_names: Sequence[str]) -> list[str]:
    """Return the classes that the training table has rows of, in the order of their numbers."""
    known = class_labels([*class_names, *table.classes.get(column, ())])
    read = class_reader(table, column, known, Classes(class_names))
    used = {read(row) for row in table.rows if not lacks_class(table, row, column)}
    if len(used) < 2:
        raise InputError(f"column {column} of {table.path} has only one label; choose another with --label-column")
    return [known[number] for number in sorted(used)]


def class_labels(names: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(map(_as_label, names)))


def lacks_class(table: Table, row: Row, column: str | None) -> bool:
    """Return whether a row has the -1 by which a ClassLabel means no label."""
    return column in table.classes and row.cells.get(column) is None


def class_reader(table: Table, column: str, labels: list[str], classes: Classes) -> Callable[[Row], int]:
    """Return what gives a row's place among the model's `labels`."""
    names = {str(number): _as_label(name) for number, name in enumerate(classes.names)}
    if set(labels) <= names.keys() and not set(labels) <= set(names.values()):  # the model knows only their numbers
        labels = [names[label] for label in labels]
    renamed: dict[str, str] = {}
    if column in table.classes and not classes.names:
        renamed = _as_numbers(table, column, labels, classes.may_be_positions)
    elif column not in table.classes and classes.names:
        renamed = _as_names(table, column, names)

    def read(row: Row) -> int:
        label = label_of(row, column)
        return number_of(Row(row.place, {column: renamed.get(label, label)}), column, labels)

    return read


def _as_numbers(table: Table, column: str, labels: list[str], may_be_positions: bool) -> dict[str, str]:
    """Give a ClassLabel's numbers to a model that knows its classes only so, unless its names are those."""
    numbers = {_as_label(name): str(number) for number, name in enumerate(table.classes[column])}
    if not all(label.removeprefix("-").isdecimal() for label in labels):
        return {}
    if not set(labels) <= numbers.keys():
        return numbers
    if may_be_positions and set(labels) <= set(numbers.values()) and any(numbers[each] != each for each in labels):
        raise InputError(
            f"{table.path}: the model's labels could be the names of the classes in {column}, or their numbers; write "
            "that column as the plain numbers that the model learnt"
        )
    return {}


def _as_names(table: Table, column: str, names: dict[str, str]) -> dict[str, str]:
    """Return the `names` of the numbers, if the column holds numbers and not names."""
    found = {label_of(row, column) for row in table.rows}
    are_names, are_numbers = found <= set(names.values()), found <= names.keys()
    if are_names and are_numbers and any(names[each] != each for each in found):
        raise InputError(
            f"{table.path}: the labels in {column} could be the names of the classes {few([*names.values()])}, or "
            "their numbers from 0; save the table with a ClassLabel"
        )
    return names if are_numbers or not found & set(names.values()) else {}


def _as_label(name: str) -> str:
    return label_of(Row("the names of the classes", {"name": name}), "name")
