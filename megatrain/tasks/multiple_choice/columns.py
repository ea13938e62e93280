"""Finds the texts, the choices and the right answer in the rows of a multiple-choice table."""

import re
import string
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from megatrain.config.settings import TableSettings
from megatrain.data.tables.cells import cell, folded, label_of
from megatrain.data.tables.columns import check_inputs, is_id, is_id_name, is_input_name, named_label
from megatrain.data.tables.table import Row, Table
from megatrain.data.text.packing import NO_LABEL
from megatrain.errors import InputError
from megatrain.tasks.multiple_choice.config import ChoiceSettings

_CHOICE = re.compile(r"choices|options|endings|[a-h]|(choice|option|ending|answer|sol)[_ ]?(\d+|[a-h])")
_ANSWER_NAMES = ["answer", "answerkey", "gold", "correct"]


@dataclass(frozen=True)
class QuestionColumns:
    texts: list[str]
    choices: list[str]
    label: str | None
    first: int = 0  # the number of the first choice
    by_text: bool = False  # whether every label is a choice's text, though it may look like a number
    classes: Sequence[str] = ()  # the labels, if they are a ClassLabel

    @classmethod
    def choose(cls, table: Table, settings: TableSettings, own: ChoiceSettings, needs_label: bool = True) -> Self:
        """Choose the columns. A table with no header has one text, then the choices, and then the label."""
        label = _label_of(table, settings, needs_label)
        texts = [table.column(name, "--text-columns") for name in settings.text_columns]
        choices = [table.column(name, "--choice-columns") for name in own.choice_columns]
        if not choices and table.has_header:
            found = (name for name in table.columns if name != label and _CHOICE.fullmatch(name))
            choices = sorted(found, key=lambda name: (len(name), name))  # JSON's keys have no order
        others = [name for name in table.columns if name not in (label, *choices, *texts)]
        if not choices and not table.has_header:
            choices = others if texts else others[1:]
        texts = texts or [name for name in others if name not in choices and not is_id(table, name)]
        if not texts or not choices:
            raise InputError(
                f"{table.path}, line 1: no {'choices' if texts else 'text'} among the columns "
                f"{', '.join(table.columns)}; name them with --text-columns and --choice-columns"
            )
        if not settings.text_columns:
            check_inputs(table, texts, has_choices=True)
        columns = cls(texts, choices, label)
        first = own.first_choice
        return replace(columns, first=columns.within(table, needs_label)._first(table) if first is None else first)

    def _first(self, table: Table) -> int:
        """Return the number that the labels give the first choice."""
        if self.label is None or self.by_text or self.classes:
            return 0
        rows = (row for row in table.rows if not self._own_labels(row))
        numbers = {(label, len(self.offered(row))) for row in rows if (label := label_of(row, self.label)).isdecimal()}
        if not numbers or any(label == "0" for label, _ in numbers):
            return 0
        if any(int(label) >= count for label, count in numbers):
            return 1
        raise InputError(
            f"{table.path}: the labels could count the choices from 0 or from 1; add --first-choice 0 or 1"
        )

    def _own_labels(self, row: Row) -> list[str]:
        """Return the names that a row gives its choices, as ARC's do."""
        listed = row.cells.get(self.choices[0])
        own = listed.get("label") if isinstance(listed, dict) else None
        return [str(name).lower() for name in own] if isinstance(own, list) else []

    def within(self, table: Table, needs_label: bool) -> Self:
        for name in [*self.texts, *self.choices[:1], *([self.label or ""] if needs_label else [])]:
            table.column(name, "--text-columns, --choice-columns or --label-column")
        labels = (row.cells.get(self.label or "") for row in table.rows)
        if not needs_label and all(label is None or str(label) in ("", "-1") for label in labels):
            return replace(self, label=None)
        classes = table.classes.get(self.label or "", ())
        by_text = not all(map(str.isdecimal, classes or ["none"])) and all(map(self._is_labelled_by_text, table.rows))
        return replace(self, by_text=by_text, classes=classes)

    def _is_labelled_by_text(self, row: Row) -> bool:
        """Return whether the labels repeat a choice's text. A JSON number is an index instead."""
        return isinstance(label := row.cells.get(self.label or ""), str) and label.strip() in self.offered(row)

    def offered(self, row: Row) -> list[str]:
        cells = [row.cells.get(name) for name in self.choices]
        listed = cells[0].get("text") if isinstance(cells[0], dict) else cells[0]
        values = list(listed) if isinstance(listed, list) else cells
        while values and values[-1] in (None, ""):  # this row has fewer choices than others
            values.pop()
        if len(values) < 2:
            raise InputError(f"{row.place}: there are fewer than two choices; mend that row")
        return [cell(Row(row.place, {"a choice": value}), "a choice") for value in values]

    def answer(self, row: Row) -> int:
        """Return the right choice's index. A label is its number, its letter, its column's name or its text."""
        if self.label is None:
            return NO_LABEL
        label = label_of(row, self.label)
        offered = self.offered(row)
        first = int("0" not in self.classes) if self.classes else self.first
        numbers = [str(first + number) for number in range(len(offered))]
        if self.by_text:
            return offered.index(cell(row, self.label))
        texts = [folded(text).lower() for text in offered]
        wanted = folded(label).lower()
        for names in (self._own_labels(row), numbers, list(string.ascii_lowercase), self.choices, texts):
            if wanted in names[: len(offered)]:
                return names.index(wanted)
        if (name := row.cells[self.label]) in self.classes[: len(offered)]:  # such as first and second
            return self.classes.index(name)
        raise InputError(
            f"{row.place}: the label {label!r} is none of the {len(offered)} choices; give a number from {self.first}, "
            "a letter, or the choice's text"
        )


def _label_of(table: Table, settings: TableSettings, needs_label: bool) -> str | None:
    usual = named_label(table) or next((name for name in _ANSWER_NAMES if name in table.columns), None)
    if named := settings.label_column or usual:
        return table.column(named, "--label-column")
    last = table.columns[-1]
    if not (_CHOICE.fullmatch(last) or is_id_name(last) or is_input_name(last)):
        return last
    if needs_label:
        raise InputError(f"{table.path}, line 1: no column is a label; add one, or name it with --label-column")
    return None
