"""Predict the last word of each passage, as the evaluation harness scores LAMBADA (Paperno and others, 2016)."""

import math
from typing import Any

from torch import Tensor, nn

from megatrain.config.settings import TableSettings
from megatrain.contracts import Batch, Evaluation, Evaluator
from megatrain.data.framing import Encoder, Frame
from megatrain.data.labelled import cell
from megatrain.data.tables import Table
from megatrain.errors import InputError
from megatrain.tasks.classification import Choosing
from megatrain.tasks.fillers import collate_fillers, filler_scores
from megatrain.tasks.table_task import Example, found_in


class Lambada(Choosing):
    """A word is right if each of its tokens is the likeliest. The perplexity is for a word, not a token."""

    score_names = ("accuracy", "perplexity")

    def __init__(self, settings: TableSettings, frame: Frame) -> None:
        self.frame, self._column = frame, (*settings.text_columns, "text")[0]

    def examples(self, table: Table, encode: Encoder, needs_label: bool) -> tuple[list[Example], list[str]]:
        column, examples = table.column(self._column, "--text-columns"), []
        for row in table.rows:
            text = cell(row, column)
            start = text.rpartition(" ")[0].rstrip()
            if not start or not (word := encode(text[len(start) :], start)[: self.frame.length - 1]):
                raise InputError(f"{row.place}: the passage has no last word to predict; mend or remove that row")
            before, room = [*encode.tokenizer.opening, *encode(start)], self.frame.length - len(word)
            encode.cut_rows += len(before) > room
            examples.append({"sequences": [self.frame.filler(before[-room:], word)], "label": 0})
        return examples, found_in(text=column)

    def collate(self, examples: list[Example]) -> Batch:
        return collate_fillers(examples, 1, self.frame.shares_rows)

    def predict(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        return filler_scores(model, batch)

    def evaluate(self, context: Evaluator, data: Any) -> Evaluation:
        scores, right = (column[:, 0] for column in context.predict(data))
        rows = zip(right.tolist(), scores.tolist(), strict=True)
        return Evaluation(
            {
                "accuracy": right.double().mean().item(),
                "perplexity": math.exp(min(-scores.double().mean().item(), 700)),
            },
            [{"correct": correct, "log_probability": round(score, 6)} for correct, score in rows],
        )
