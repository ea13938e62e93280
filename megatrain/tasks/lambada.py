"""Predict the last word of each passage, as the evaluation harness scores LAMBADA (Paperno and others, 2016)."""

import math
from typing import Any

from torch import Tensor, nn

from megatrain.contracts import Batch, Evaluation, Evaluator
from megatrain.data.tables.cells import cell
from megatrain.data.tables.framing import Encoder
from megatrain.data.tables.table import Row, Table
from megatrain.errors import InputError
from megatrain.tasks.choosing import Choosing, collate_fillers, filler_scores
from megatrain.tasks.contract import TaskInputs
from megatrain.tasks.table_task import Example, RowReader, found_in, not_used


class Lambada(Choosing):
    """A word is right if each of its tokens is the likeliest. The perplexity is for a word, not a token."""

    score_names = ("accuracy", "perplexity")

    def __init__(self, inputs: TaskInputs) -> None:
        self.frame = inputs.frame
        self._column = next(iter(inputs.columns.text_columns), "text")

    def reader(self, table: Table, needs_label: bool) -> tuple[RowReader, list[str]]:
        column = table.column(self._column, "--text-columns")
        frame = self.frame
        kept = len(frame.tokenizer.opening)

        def read_row(row: Row, encode: Encoder) -> Example:
            text = cell(row, column)
            start = text.rpartition(" ")[0].rstrip()
            if not start or not (word := encode(text[len(start) :], start)[: frame.length - 1]):
                raise InputError(f"{row.place}: the passage has no last word to predict; mend or remove that row")
            before = frame.tokenizer.opened(encode(start))
            encode.needed = len(before) + len(word)
            del before[kept : kept + max(0, encode.needed - frame.length)]
            return {"sequences": [frame.filler(before, word)], "label": 0}

        return read_row, [*found_in(text=column), *not_used(table, [column])]

    def collate(self, examples: list[Example]) -> Batch:
        return collate_fillers(examples, 1, self.frame.packing)

    def predict(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        return filler_scores(model, batch)

    def score(self, context: Evaluator, data: Any) -> Evaluation:
        scores, right = (column[:, 0] for column in context.predict(data))
        rows = zip(right.tolist(), scores.tolist(), strict=True)
        return Evaluation(
            {
                "accuracy": right.double().mean().item(),
                "perplexity": math.exp(min(-scores.double().mean().item(), 700)),
            },
            [{"correct": correct, "log_probability": round(score, 6)} for correct, score in rows],
        )
