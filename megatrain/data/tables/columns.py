"""Decides which columns of a table hold the texts and the label, where only one reading is possible."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from megatrain.data.tables.table import LABEL_NAMES, TEXT_NAMES, Table
from megatrain.errors import InputError

_ID = re.compile(r"|id|idx|index|guid|uid|uuid|qid\d*|.*[_ ]id|unnamed: \d+")
_CODE = re.compile(r"[a-z_-]*\d[a-z\d_-]*")  # as ids are written
_OTHER_LABEL_NAMES = ["target", "class", "category", "sentiment", "gold_label", "intent", "polarity", "emotion"]
# Each of these may stand beside another as a part of the input. Any other column might give the answer away.
_INPUT_NAMES = {
    *TEXT_NAMES,
    *("premise", "hypothesis", "question", "query", "context", "ctx", "passage", "paragraph", "article", "story"),
    *("title", "headline", "description", "abstract", "claim", "evidence", "sent", "prompt", "goal"),
    *("subject", "message"),
}
_JUDGED_PAIRS = [{"question", "answer"}, {"prompt", "response"}]  # whose label says how good the second is
_FEWEST_ROWS_TO_JUDGE = 8


@dataclass(frozen=True)
class Columns:
    """The columns of a table that hold the model's input texts, and its label."""

    texts: list[str]
    label: str | None

    @classmethod
    def choose(cls, table: Table, texts: Sequence[str], label: str | None) -> Self:
        """Choose the training table's columns. `texts` and `label` come from the flags, and override any guess."""
        chosen = [table.column(name, "--text-columns") for name in texts]
        label = table.column(label, "--label-column") if label else _label_of(table, chosen)
        return cls(_checked(table, chosen or _texts_of(table, label), label), label)

    @classmethod
    def of_rows_to_predict(cls, table: Table, texts: Sequence[str], label: str | None, labels: Sequence[str]) -> Self:
        """Like `choose`, for a trained model that knows these `labels`. The table need not have a label column."""
        chosen = [table.column(name, "--text-columns") for name in texts]
        others = [name for name in table.columns if name not in chosen and not is_id_name(name)]
        known = {each.casefold() for each in labels}
        has_label = any(
            name in (*LABEL_NAMES, *_OTHER_LABEL_NAMES, *table.classes)
            or (not table.has_header and _holds_classes(table, name))
            or 2 * sum(value in known for value in values_of(table, name)) > len(table.rows)
            for name in others
        )
        if label or (has_label and len(others) + len(chosen) > 1):
            return cls.choose(table, texts, label).unless_withheld(table)
        return cls(_checked(table, chosen or _texts_of(table, None), None), None)

    def within(self, table: Table, training: Table, needs_label: bool) -> Self:
        """Find these columns of the training table in another table."""
        label: str | None
        if table is training:
            return self
        if table.has_header and training.has_header and len(table.columns) > 1:
            label = self.label if self.label in table.columns else named_label(table)
            texts = [name for name in table.columns if name != label and not is_id(table, name)]
            if not (len(texts) == len(self.texts) == 1 and texts[0] in TEXT_NAMES):
                texts = [table.column(name, "--text-columns") for name in self.texts]
        elif len(table.columns) == len(training.columns) and (needs_label or not self._has_ids_instead(table)):
            place = dict(zip(training.columns, table.columns, strict=True))
            texts = [place[name] for name in self.texts]
            label = place[self.label or ""]
            if (named := named_label(table)) and named != label:
                texts = [name for name in table.columns if name != named and not is_id(table, name)]
                label = named
        else:
            is_skipped = is_id if table.has_header else _counts_rows
            texts = [name for name in table.columns if not is_skipped(table, name)]
            label = None
        if len(texts) != len(self.texts) or (needs_label and label is None):
            raise InputError(
                f"{table.path}, line 1: its columns {', '.join(table.columns)} do not match those of {training.path}, "
                f"{', '.join(training.columns)}; give both files the same columns"
            )
        found = type(self)(texts, label)
        return found if needs_label else found.unless_withheld(table)

    def unless_withheld(self, table: Table) -> Self:
        """Drop the label column if it holds only -1, as in GLUE's test sets, or is empty."""
        is_withheld = self.label is not None and all(value in ("-1", "") for value in values_of(table, self.label))
        return type(self)(self.texts, None) if is_withheld else self

    def _has_ids_instead(self, table: Table) -> bool:
        """Return whether a table that is as wide as the training table has ids in place of its labels."""
        if named_label(table):
            return False
        if table.has_header:
            return any(map(is_id_name, table.columns)) and len(table.columns) == len(self.texts) + 1
        return len(table.columns) == len(self.texts) + 1 and _counts_rows(table, table.columns[0])


def named_label(table: Table) -> str | None:
    return next((name for name in LABEL_NAMES if name in table.columns), None)


def is_id_name(name: str) -> bool:
    return _ID.fullmatch(name) is not None


def is_input_name(name: str) -> bool:
    return re.sub(r"[_ ]?\d$|[_ ][ab]$", "", name) in _INPUT_NAMES


def is_id(table: Table, name: str) -> bool:
    """Return whether a column holds ids or other numbers, and so no text."""
    is_declared = (table.has_header and is_id_name(name)) or name in table.classes
    return is_declared or _counts_rows(table, name) or all(map(str.isdecimal, values_of(table, name)))


def id_columns(table: Table) -> list[str]:
    return [name for name in table.columns if is_id_name(name) or _counts_rows(table, name)]


def check_inputs(table: Table, texts: Sequence[str], has_choices: bool = False) -> None:
    """Refuse to guess that several columns are all inputs, unless they are named as a pair."""
    if len(texts) < 2 or (len(texts) == 2 and all(map(is_input_name, texts))):
        return
    is_numbered = len({re.sub(r"\d|[_ ][ab]$", "", name) for name in texts}) == 1
    is_pair = len(texts) == 2 and (is_numbered or (set(texts) in _JUDGED_PAIRS and not has_choices))
    if not is_pair or any(_holds_classes(table, name) for name in texts):
        raise InputError(
            f"{table.path} has the columns {', '.join(texts)}, and one of them might give the label away; name the "
            "model's inputs with --text-columns"
        )


def _label_of(table: Table, texts: Sequence[str]) -> str:
    if named := named_label(table):
        return named
    classes = [name for name in table.columns if name in table.classes and name not in texts]
    if len(classes) == 1 and not any(name in _OTHER_LABEL_NAMES for name in table.columns if name not in classes):
        return classes[0]
    others = [name for name in table.columns if name not in texts and not is_id_name(name)]
    if not others or len(others) + len(texts) < 2:  # the label is named like an id, as `label_id` is
        others = table.columns
    usual = [name for name in others if name in _OTHER_LABEL_NAMES]
    with_classes = [name for name in others if name not in TEXT_NAMES and _holds_classes(table, name)]
    if not usual and with_classes == others and len(others) == 2:  # the texts repeat too
        return min(reversed(others), key=lambda name: count_distinct(table, name))
    rivals = [name for name in with_classes if name not in usual and not is_input_name(name)]
    rivals = [name for name in rivals if not any(_repeats(table, name, label) for label in usual)]
    if len(candidates := usual + (rivals if len(others) + len(texts) > 2 or not usual else [])) > 1:
        raise InputError(
            f"{table.path}: each of the columns {' and '.join(candidates)} could be the label; name it with "
            "--label-column"
        )
    return (candidates or [name for name in others if name not in TEXT_NAMES] or others)[-1]


def _texts_of(table: Table, label: str | None) -> list[str]:
    texts = [name for name in table.columns if name not in (label, *table.label_columns) and not is_id(table, name)]
    if label is not None and len(texts) > 1:
        texts = [name for name in texts if name in TEXT_NAMES or not _repeats(table, name, label)]
    check_inputs(table, texts)
    return texts


def _checked(table: Table, texts: list[str], label: str | None) -> list[str]:
    if not 1 <= len(texts) <= 2 or label in texts:
        raise InputError(
            f"{table.path} needs one or two text columns beside the label column {label}, and has "
            f"{', '.join(texts) or 'none'}; separate them by tabs or commas, or choose with --label-column and "
            "--text-columns"
        )
    if not any(any(values_of(table, name)) for name in texts):
        raise InputError(f"{table.path}: the column {texts[0]} is empty; check the file, or choose with --text-columns")
    return texts


def values_of(table: Table, name: str) -> Iterator[str]:
    cells = (row.cells.get(name) for row in table.rows)
    return ("" if cell is None else str(cell).strip().casefold() for cell in cells)


def count_distinct(table: Table, *names: str) -> int:
    """Count the different values of these columns, without holding their texts."""
    values = zip(*(values_of(table, name) for name in names), strict=True)
    return len(np.unique(np.fromiter(map(hash, values), np.int64)))


def _holds_classes(table: Table, name: str) -> bool:
    """Return whether a column has so few different values that it can't be running text."""
    rows, different = len(table.rows), count_distinct(table, name)
    return rows >= _FEWEST_ROWS_TO_JUDGE and different <= min(rows / 2, 2 * math.sqrt(rows))


def _repeats(table: Table, name: str, label: str) -> bool:
    """Return whether a column spells the label another way, as `label_text` does."""
    pairs = count_distinct(table, name, label)
    return pairs == count_distinct(table, name) == count_distinct(table, label) < len(table.rows)


def _counts_rows(table: Table, name: str) -> bool:
    """Return whether a column such as `PhraseId`, or the first with no header, gives each row a code of its own."""
    if len(table.columns) < 2 or not (name.endswith("id") if table.has_header else name == "0"):
        return False
    return all(map(_CODE.fullmatch, values_of(table, name))) and count_distinct(table, name) == len(table.rows) > 2
