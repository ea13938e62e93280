"""What the tasks that read a table have in common."""

import hashlib
from abc import abstractmethod
from array import array
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from megatrain.contracts import Batch, Evaluation, Evaluator, ScoredTask
from megatrain.data.disk_list import DiskList, Selection
from megatrain.data.tables.columns import id_columns, values_of
from megatrain.data.tables.framing import Encoder, Frame
from megatrain.data.tables.table import Row, Table
from megatrain.data.tokenizers.findings import ALLOW_UNKNOWN, Findings
from megatrain.errors import InputError
from megatrain.utils import torch_private
from megatrain.utils.wording import counted

Example = dict[str, Any]
RowReader = Callable[[Row, Encoder], Example]

_MOST_LEFT_OUT = 0.05  # of a file's rows, for being too long, or for an answer that has no tokens
_LENGTH_STEP = 64
_MOST_NAMED = 20


class LeftOut(Exception):
    """A row makes no example. The message says why, for the log."""


class TooLong(LeftOut):
    """A row does not fit, and would lose its meaning if it were cut."""


@dataclass(frozen=True)
class Rows(Sequence[Example]):
    """A table's examples, which are on disk."""

    examples: Sequence[Example]
    sources: Sequence[Row]  # of each example
    facts: list[str]  # how the table was read, for the log
    needed: int  # the length at which nothing is lost
    numbers: Sequence[int] = ()  # of each example's row, if any row was left out

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Selection(self, range(len(self))[index])
        example = self.examples[index]
        return example | {"ids": {"row": self.numbers[index]} | example["ids"]} if self.numbers else example

    @cached_property
    def fingerprint(self) -> str:
        """A digest of all that training sees. The examples' other fields may change between starts."""
        digest = hashlib.sha256()
        for example in self.examples:
            for leaf in torch_private.tree_leaves([example["sequences"], example.get("label", 0)]):
                digest.update(np.asarray(leaf, "<f8" if isinstance(leaf, float) else "<i8").tobytes() + b"|")
        return digest.hexdigest()

    @cached_property
    def token_counts(self) -> np.ndarray:
        """The tokens that the model reads of each example."""
        return np.fromiter((sum(len(each["tokens"]) for each in one["sequences"]) for one in self.examples), np.int64)

    def count_among(self, others: "Rows") -> int:
        """Count the examples whose input is also that of one of the `others`, whatever their labels."""
        return int(np.isin(self._input_digests, others._input_digests).sum())

    @cached_property
    def _input_digests(self) -> np.ndarray:
        return np.fromiter(map(_input_digest, self.examples), np.uint64)


@dataclass
class _Tally:
    """What became of a table's rows."""

    kept: "array[int]" = field(default_factory=lambda: array("q"))
    left_out: Counter[str] = field(default_factory=Counter)  # by the reason
    too_long: int = 0
    first_too_long: str = ""  # its place
    needed: int = 0
    cut: int = 0
    dropped_characters: int = 0
    unused: Counter[str] = field(default_factory=Counter)  # the rows in which each part was not used
    findings: Findings = field(default_factory=Findings)  # by the row
    lost_answers: Findings = field(default_factory=Findings)  # of the rows that were left out for them
    tokens: int = 0
    unknown_tokens: int = 0

    def facts(self, length: int) -> list[str]:
        facts = [f"{count:,} left out as {why}" for why, count in self.left_out.items()]
        for part, count in self.unused.most_common(_MOST_NAMED):
            facts.append(f"not used in {counted(count, 'row')}: {part}")
        if len(self.unused) > _MOST_NAMED:
            facts.append(f"{len(self.unused) - _MOST_NAMED:,} more such parts")
        if self.cut:
            facts.append(f"{counted(self.cut, 'row')} cut to --seq-length {length}")
        if self.dropped_characters:
            facts.append(f"{counted(self.dropped_characters, 'character')} dropped, which the tokenizer lacks")
        return facts + self.findings.facts("row")


class TableTask(ScoredTask):
    """Turns rows into examples, a loss and scores. The training table settles the others' columns and labels.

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

    def read(self, table: Table, needs_label: bool, is_learnt: bool = False) -> Rows:
        """Tokenise a table. One that `is_learnt` loses the rows that would teach the model the unknown token."""
        read_row, found = self.reader(table, needs_label)
        tally = _Tally()
        is_strict = not self.frame.allows_unknown_tokens
        examples = DiskList(self._examples(table, read_row, tally, is_learnt and is_strict), table.cache)
        if is_strict:
            _check_answers_have_tokens(tally)
            tally.findings.check_most_is_known(tally.unknown_tokens, tally.tokens)
        self._check_enough_are_left(table, tally)
        facts = [counted(len(examples), "row"), *filter(None, [table.form]), *found, *tally.facts(self.frame.length)]
        numbers = tally.kept if tally.left_out else ()
        return Rows(examples, Selection(table.rows, tally.kept), facts, tally.needed, numbers)

    def _examples(
        self, table: Table, read_row: RowReader, tally: _Tally, needs_whole_answers: bool
    ) -> Iterator[Example]:
        ids = id_columns(table)
        for number, row in enumerate(table.rows):
            encode = Encoder(self.frame, row.place)
            try:
                example = read_row(row, encode)
                if needs_whole_answers and encode.lost_answers:
                    tally.lost_answers.add("unknown", 1, row.place, encode.lost_answers)
                    raise LeftOut("having an answer that the tokenizer can't spell")
            except LeftOut as reason:
                tally.left_out[str(reason)] += 1
                if isinstance(reason, TooLong):
                    tally.too_long += 1
                    tally.first_too_long = tally.first_too_long or row.place
                continue
            finally:
                tally.needed = max(tally.needed, encode.needed)
                tally.dropped_characters += encode.dropped_characters
                tally.findings.update(encode.findings, as_one=True)
                tally.tokens += encode.tokens
                tally.unknown_tokens += encode.unknown_tokens
            tally.kept.append(number)
            tally.cut += encode.needed > self.frame.length
            tally.unused.update(sorted(encode.unused))
            example["ids"] = {"line": table.lines[number]} if table.lines else {}
            example["ids"] |= {name if name.strip("0") else "id": row.cells.get(name) for name in ids}
            yield example

    def shorten_to_fit(self, everyones: Sequence[Rows], least: int) -> None:
        """Lower the length, at which these tables have been read, to what they need."""
        rounded = -(-max(rows.needed for rows in everyones) // _LENGTH_STEP) * _LENGTH_STEP
        self.frame = replace(self.frame, length=min(self.frame.length, max(least, rounded)))

    def _check_enough_are_left(self, table: Table, tally: _Tally) -> None:
        too_long, wanted = tally.too_long, len(tally.kept) + tally.too_long
        if too_long > max(1, _MOST_LEFT_OUT * wanted) or (too_long and not tally.kept):
            raise InputError(
                f"{tally.first_too_long}: {too_long:,} of the file's {wanted:,} rows are longer than "
                f"{self.frame.length:,} tokens, and the longest has {tally.needed:,}; remove those rows, or raise "
                "--seq-length if the model's context allows (--max-position-embeddings extends rotary positions)"
            )
        if not tally.kept:
            raise InputError(f"{table.path}: every row is left out as {next(iter(tally.left_out))}; check the file")


class ComparingTask(TableTask):
    """A task whose loss compares the model with a reference: the one that the run began as.

    `reference` holds that model's scores of each example, by its `key`. They are computed once, before any is needed.
    """

    reference: dict[int, Sequence[float]]

    @abstractmethod
    def without_reference(self, examples: Iterable[Example]) -> Sequence[Example]:
        """Return the examples that have no reference scores yet, once each."""

    @abstractmethod
    def add_reference(self, examples: Sequence[Example], context: Evaluator, batch_size: int) -> None:
        """Score these examples with the context's model, which is the reference."""


def _check_answers_have_tokens(tally: _Tally) -> None:
    if not (lost := tally.lost_answers.found.get("unknown")):
        return
    wanted = len(tally.kept) + lost.count
    if lost.count > max(1, _MOST_LEFT_OUT * wanted) or not tally.kept:
        raise InputError(
            f"{lost.place}: in {lost.count:,} of the file's {wanted:,} rows the model would learn the unknown token "
            f"for a part of the answer, since the tokenizer lacks {' '.join(map(repr, lost.examples))}; {ALLOW_UNKNOWN}"
        )


def found_in(**columns: Sequence[str] | str | None) -> list[str]:
    return [
        f"{what} in column {names if isinstance(names, str) else ' and '.join(names)}" if names else f"no {what}"
        for what, names in columns.items()
    ]


def not_used(table: Table, used: Collection[str | None]) -> list[str]:
    """Name the other columns, for the log. One of ids goes into the predictions, and is named only if it holds text."""
    ids = [name for name in id_columns(table) if not any(" " in value for value in values_of(table, name))]
    unused = [name for name in table.columns if name not in used and name not in ids]
    return [f"not used: {' and '.join(unused)}"] if unused else []


def _input_digest(example: Example) -> int:
    inputs = [example["prompt"]] if "prompt" in example else [sequence["tokens"] for sequence in example["sequences"]]
    return int.from_bytes(hashlib.sha256(b"|".join(np.asarray(each, "<i8").tobytes() for each in inputs)).digest()[:8])
