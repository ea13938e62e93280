"""The examples and the scores of `multiple-choice`."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from megatrain.contracts import Batch, Evaluation, Evaluator
from megatrain.data.tables.cells import cell
from megatrain.data.tables.framing import Encoder, Pattern, text_names
from megatrain.data.tables.table import Row, Table
from megatrain.data.text.packing import NO_LABEL
from megatrain.tasks.choosing import Choosing, collate_fillers, filler_scores, predictions_of
from megatrain.tasks.contract import TaskInputs
from megatrain.tasks.multiple_choice.columns import QuestionColumns
from megatrain.tasks.table_task import Example, RowReader, found_in


class MultipleChoice(Choosing):
    score_names = ("accuracy", "loss")

    def __init__(self, inputs: TaskInputs) -> None:
        self.frame = inputs.frame
        self._columns = own = QuestionColumns.choose(
            inputs.table, inputs.columns, inputs.settings, inputs.is_for_training
        )
        self.settled = {
            "text_columns": tuple(own.texts),
            "label_column": own.label,
            "choice_columns": tuple(own.choices),
            "first_choice": own.first,
        }
        pattern = inputs.columns.pattern or " ".join([*text_names(len(own.texts)), "[MASK]"])
        self._pattern = Pattern(pattern, len(own.texts), self.frame)

    def reader(self, table: Table, needs_label: bool) -> tuple[RowReader, list[str]]:
        own = self._columns.within(table, needs_label)
        most = max(len(own.offered(row)) for row in table.rows)

        def read_row(row: Row, encode: Encoder) -> Example:
            texts = [cell(row, name) for name in own.texts]
            fillers = self._pattern.fillers(texts, own.offered(row), encode, row.place)
            return {"sequences": fillers, "label": own.answer(row), "most": most}

        labels = "given as a choice's text" if own.by_text else f"counted from {own.first}"
        return read_row, [*found_in(text=own.texts, choices=own.choices, label=own.label), labels]

    def collate(self, examples: list[Example]) -> Batch:
        return collate_fillers(examples, examples[0]["most"], self.frame.packing)

    def predict(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        return filler_scores(model, batch)[0], batch["answers"]

    def score(self, context: Evaluator, data: Any) -> Evaluation:
        logits, labels = context.predict(data)
        predictions = predictions_of(logits, labels, range(self._columns.first, self._columns.first + logits.shape[1]))
        if (labels == NO_LABEL).any():
            return Evaluation({}, predictions)
        accuracy = (logits.argmax(-1) == labels).double().mean().item()
        return Evaluation({"accuracy": accuracy, "loss": F.cross_entropy(logits, labels).item()}, predictions)
