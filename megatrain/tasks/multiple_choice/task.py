"""The examples and the scores of `multiple-choice`."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatrain.contracts import Batch, Evaluation, Evaluator
from megatrain.data.collate import Tokens, for_an_encoder
from megatrain.data.tables.cells import cell
from megatrain.data.tables.framing import Encoder, Pattern, text_names
from megatrain.data.tables.table import Row, Table
from megatrain.data.text.packing import NO_LABEL
from megatrain.models.foreign import CHOICE, call_encoder
from megatrain.tasks.choosing import Choosing, collate_fillers, filler_scores, predictions_of
from megatrain.tasks.contract import TaskInputs
from megatrain.tasks.multiple_choice.columns import QuestionColumns
from megatrain.tasks.table_task import Example, LeftOut, RowReader, TableTask, found_in, not_used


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
            if own.classes and row.cells.get(own.label or "") is None:
                raise LeftOut("having no label")
            texts = [cell(row, name) for name in own.texts]
            sequences = self._sequences(texts, own.offered(row), encode, row.place)
            return {"sequences": sequences, "label": own.answer(row), "most": most}

        labels = "given as a choice's text" if own.by_text else f"counted from {own.first}"
        is_listed = isinstance(table.rows[0].cells.get(own.choices[0]), list | dict)
        choices = own.choices[:1] if is_listed else own.choices
        facts = [*found_in(text=own.texts, choices=choices, label=own.label), labels]
        return read_row, [*facts, *not_used(table, [*own.texts, *choices, own.label])]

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

    def _sequences(self, texts: list[str], choices: Sequence[str], encode: Encoder, place: str) -> list[Tokens]:
        return self._pattern.fillers(texts, choices, encode, place)


class ChoiceByEncoder(MultipleChoice):
    """The encoder reads the question and each choice as a pair of texts, and its head gives that pair a score."""

    head_labels = CHOICE

    def collate(self, examples: list[Example]) -> Batch:
        most = examples[0]["most"]
        offered = [example["sequences"] for example in examples]
        inputs = for_an_encoder([own[min(number, len(own) - 1)] for own in offered for number in range(most)])
        return {
            "inputs": {name: values.unflatten(0, (-1, most)) for name, values in inputs.items()},
            "is_offered": torch.arange(most) < torch.tensor([[len(own)] for own in offered]),
            "answers": torch.tensor([example["label"] for example in examples]),
        }

    def predict(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        return call_encoder(model, batch["inputs"]).where(batch["is_offered"], -torch.inf), batch["answers"]

    def _sequences(self, texts: list[str], choices: Sequence[str], encode: Encoder, place: str) -> list[Tokens]:
        sequences = [encode.framed([self._pattern.before_the_blank(texts), choice]) for choice in choices]
        if encode.unknown_tokens and len({each["tokens"].tobytes() for each in sequences}) < len(set(choices)):
            encode.lost_answers += [part for choice in choices for part in self.frame.tokenizer.lost_in(choice)]
        return sequences


def choice_task(inputs: TaskInputs) -> TableTask:
    return (ChoiceByEncoder if inputs.frame.architecture == "encoder" else MultipleChoice)(inputs)
