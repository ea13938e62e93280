"""What the tasks that read a table have in common."""

import hashlib
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from megatrain.contracts import Batch, Evaluation, Evaluator, ScoredTask
from megatrain.data.tables.columns import id_columns
from megatrain.data.tables.framing import Encoder, Frame
from megatrain.data.tables.table import Row, Table
from megatrain.errors import InputError
from megatrain.utils import torch_private
from megatrain.utils.wording import counted

Example = dict[str, Any]
RowReader = Callable[[Row, Encoder], Example]

_MOST_TOO_LONG = 0.05  # of a file's rows
_LENGTH_STEP = 64


class LeftOut(Exception):
    """A row makes no example. The message says why, for the log."""


class TooLong(LeftOut):
    """A row does not fit, and would lose its meaning if it were cut."""


@dataclass(frozen=True)
class Rows(Sequence[Example]):
    """A table's examples."""

    examples: list[Example]
    sources: list[Row]  # of each example
    facts: list[str]  # how the table was read, for the log
    needed: int  # the length at which nothing is lost

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: Any) -> Any:
        return self.examples[index]

    @property
    def fingerprint(self) -> str:
        """A digest of all that training sees. The examples' other fields may change between starts."""
        digest = hashlib.sha256()
        for example in self.examples:
            for leaf in torch_private.tree_leaves([example["sequences"], example.get("label", 0)]):
                digest.update(np.asarray(leaf, "<f8" if isinstance(leaf, float) else "<i8").tobytes() + b"|")
        return digest.hexdigest()

    @property
    def token_counts(self) -> np.ndarray:
        """The tokens that the model reads of each example."""
        return np.array([sum(len(each["tokens"]) for each in example["sequences"]) for example in self.examples])

    def count_among(self, others: "Rows") -> int:
        """Count the examples whose input is also that of one of the `others`, whatever their labels."""
        seen = set(map(_input_digest, others.examples))
        return sum(_input_digest(example) in seen for example in self.examples)


class TableTask(ScoredTask):
    """It is made from the training table, which settles the columns and labels of the others.

    Each example has `sequences` for the model, and may have a `label` or a `prompt`.
    """

    frame: Frame
    head_labels: list[str] | None = None  # the classes, if the model needs an output layer for them
    settled: dict[str, Any]  # the columns that it chose, as settings

    @abstractmethod
    def reader(self, table: Table, needs_label: bool) -> tuple[RowReader, list[str]]:
        """Return what turns a row of this table into an example, and what was found in which column."""

    @abstractmethod
    def collate(self, examples: list[Example]) -> Batch: ...

    @abstractmethod
    def score(self, context: Evaluator, data: Any) -> Evaluation: ...

    def evaluate(self, context: Evaluator, data: Any) -> Evaluation:
        """Score the data, and begin each prediction with the ids of its row."""
        evaluation = self.score(context, data)
        pairs = zip(data, evaluation.predictions, strict=False)
        return replace(evaluation, predictions=[example.get("ids", {}) | prediction for example, prediction in pairs])

    def read(self, table: Table, needs_label: bool) -> Rows:
        read_row, found = self.reader(table, needs_label)
        kept: dict[int, Example] = {}
        encoders = [Encoder(self.frame, row.place) for row in table.rows]
        left_out: dict[int, LeftOut] = {}
        for number, (row, encode) in enumerate(zip(table.rows, encoders, strict=True)):
            try:
                kept[number] = read_row(row, encode)
            except LeftOut as reason:
                left_out[number] = reason.with_traceback(None)
        needed = max(encode.needed for encode in encoders)
        self._check_enough_are_left(table, left_out, needed)

        ids = id_columns(table)
        for number, example in kept.items():
            example["ids"] = {"row": number} if left_out else {}
            example["ids"] |= {"line": table.lines[number]} if table.lines else {}
            example["ids"] |= {name if name.strip("0") else "id": table.rows[number].cells.get(name) for name in ids}
        facts = [counted(len(kept), "row"), *filter(None, [table.form]), *found]
        facts += [f"{count:,} left out as {why}" for why, count in Counter(map(str, left_out.values())).items()]
        if cut := sum(encoders[number].needed > self.frame.length for number in kept):
            facts.append(f"{counted(cut, 'row')} cut to --seq-length {self.frame.length}")
        if dropped := sum(encode.dropped_characters for encode in encoders):
            facts.append(f"{counted(dropped, 'character')} dropped, which the tokenizer lacks")
        return Rows(list(kept.values()), [table.rows[number] for number in kept], facts, needed)

    def shorten_to_fit(self, everyones: Sequence[Rows], least: int) -> None:
        """Lower the length, at which these tables have been read, to what they need."""
        rounded = -(-max(rows.needed for rows in everyones) // _LENGTH_STEP) * _LENGTH_STEP
        self.frame = replace(self.frame, length=min(self.frame.length, max(least, rounded)))

    def _check_enough_are_left(self, table: Table, left_out: dict[int, LeftOut], needed: int) -> None:
        too_long = [table.rows[number] for number, reason in left_out.items() if isinstance(reason, TooLong)]
        is_empty = len(left_out) == len(table.rows)
        wanted = len(table.rows) - len(left_out) + len(too_long)
        if len(too_long) > max(1, _MOST_TOO_LONG * wanted) or (too_long and is_empty):
            raise InputError(
                f"{too_long[0].place}: {len(too_long):,} of the file's {wanted:,} rows are longer than "
                f"{self.frame.length:,} tokens, and the longest has {needed:,}; remove those rows, or raise "
                "--seq-length if the model's context allows (--max-position-embeddings extends rotary positions)"
            )
        if is_empty:
            raise InputError(f"{table.path}: every row is left out as {left_out[0]}; check the file")


def found_in(**columns: Sequence[str] | str | None) -> list[str]:
    return [
        f"{what} in column {names if isinstance(names, str) else ' and '.join(names)}" if names else f"no {what}"
        for what, names in columns.items()
    ]


def _input_digest(example: Example) -> bytes:
    inputs = [example["prompt"]] if "prompt" in example else [sequence["tokens"] for sequence in example["sequences"]]
    return hashlib.sha256(b"|".join(np.asarray(each, "<i8").tobytes() for each in inputs)).digest()
