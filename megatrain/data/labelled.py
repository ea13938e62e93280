"""Turns the rows of a table into tokens and class numbers."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from megatrain.data.packing import NO_LABEL
from megatrain.data.tables import Row, Table
from megatrain.data.tokenizer import CharTokenizer, Tokenizer
from megatrain.errors import InputError

_ID = re.compile(r"|id|idx|index|guid|uid|qid\d*|.*[_ ]id")


@dataclass(frozen=True)
class Columns:
    texts: list[str]
    label: str | None

    @classmethod
    def choose(cls, table: Table, texts: Sequence[str], label: str | None) -> Self:
        """By default the label is the column named so, else the last, and the texts are the others that are not ids."""
        label = table.column(label or ("label" if "label" in table.columns else table.columns[-1]), "--label-column")
        chosen = [table.column(name, "--text-columns") for name in texts] or [
            name for name in table.columns if name != label and not _is_id(table, name)
        ]
        if not 1 <= len(chosen) <= 2 or label in chosen:
            raise InputError(
                f"{table.path} needs one or two text columns beside the label column {label}, and has "
                f"{', '.join(chosen) or 'none'}; separate them by tabs or commas, or name them with --text-columns"
            )
        return cls(chosen, label)

    def within(self, table: Table, training: Table, needs_label: bool) -> Self:
        """The training table's columns in another table: by name if both have a header, else by place."""

        def find(name: str | None) -> str:
            assert name is not None
            by_name = table.has_header and training.has_header
            return table.column(name if by_name else str(training.columns.index(name)), "the training file's columns")

        is_named = table.has_header and training.has_header
        has_label = self.label in table.columns if is_named else len(table.columns) >= len(training.columns)
        return type(self)([find(name) for name in self.texts], find(self.label) if needs_label or has_label else None)


def _is_id(table: Table, name: str) -> bool:
    if table.has_header and _ID.fullmatch(name):
        return True
    return all(str(row.cells.get(name)).strip().isdecimal() for row in table.rows)


def cell(row: Row, column: str) -> str:
    value = row.cells.get(column)
    if value is None or isinstance(value, list | dict):
        raise InputError(f"{row.place}: {column} is {'missing' if value is None else 'not text'}; mend that row")
    return (value if isinstance(value, str) else json.dumps(value)).strip()


def label_of(row: Row, column: str) -> str:
    if not (label := cell(row, column)):
        raise InputError(f"{row.place}: the label is empty; mend or remove that row")
    return label.removesuffix(".0") if re.fullmatch(r"-?\d+\.0", label) else label  # as data frames write them


def find_labels(table: Table, column: str) -> list[str]:
    """Numbers in their order, then words in theirs."""
    labels = {label_of(row, column) for row in table.rows}
    if len(labels) < 2 or (len(labels) == len(table.rows) > 20):
        problem = "only one label" if len(labels) < 2 else "a different label in each row"
        raise InputError(f"column {column} of {table.path} has {problem}; choose another with --label-column")
    return sorted(labels, key=lambda label: (0, int(label), label) if re.fullmatch(r"-?\d+", label) else (1, 0, label))


class LabelledTexts(Sequence[dict[str, Any]]):
    """Examples of `tokens` and `label`. Each text ends in the end-of-document token, where the classifier reads."""

    def __init__(self, table: Table, columns: Columns, labels: list[str], tokenizer: Tokenizer, length: int) -> None:
        self.cut_rows = self.unknown_characters = 0
        self._tokenizer, self._length = tokenizer, length
        if length < 2 * len(columns.texts):
            raise InputError(f"--seq-length {length} has no room for the text; raise it")
        numbers = {label: number for number, label in enumerate(labels)}
        self._examples = []
        for row in table.rows:
            label = label_of(row, columns.label) if columns.label else None
            if label is not None and label not in numbers:
                raise InputError(
                    f"{row.place}: the label {label!r} is not among the training labels {', '.join(labels[:20])}; "
                    "mend that row"
                )
            tokens = self._encode([cell(row, name) for name in columns.texts])
            self._examples.append({"tokens": tokens, "label": NO_LABEL if label is None else numbers[label]})

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, index: Any) -> Any:
        return self._examples[index]

    def _encode(self, texts: list[str]) -> np.ndarray:
        tokenizer = self._tokenizer
        if isinstance(tokenizer, CharTokenizer):  # one made from another corpus lacks some of this one's characters
            known = ["".join(filter(tokenizer.knows, text)) for text in texts]
            self.unknown_characters += sum(map(len, texts)) - sum(map(len, known))
            texts = known
        parts, room = [tokenizer.encode(text) for text in texts], self._length - len(texts)
        if sum(map(len, parts)) > room:
            self.cut_rows += 1
            # The longer text gives way first.
            first = min(len(parts[0]), max(room - sum(map(len, parts[1:])), -(-room // len(parts))))
            parts = [part[:size] for part, size in zip(parts, [first, room - first], strict=False)]
        return np.concatenate([piece for part in parts for piece in (part, [tokenizer.eod or 0])], dtype=np.int64)
