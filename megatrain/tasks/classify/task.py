"""The examples, the loss and the scores of `classify`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatrain.config.settings import TableSettings
from megatrain.contracts import Batch, Evaluation, Evaluator, Loss
from megatrain.data.collate import for_an_encoder, pack
from megatrain.data.tables.cells import cell, find_labels, has_fractions, number_reader
from megatrain.data.tables.columns import Columns
from megatrain.data.tables.framing import Encoder, Frame, Pattern
from megatrain.data.tables.table import Row, Table
from megatrain.data.text.packing import NO_LABEL
from megatrain.errors import InputError
from megatrain.models.calling import text_config_of
from megatrain.models.foreign import REGRESSION, call_encoder
from megatrain.monitor.scores import REGRESSION_SCORES, classification_scores, regression_scores
from megatrain.tasks.choosing import Choosing, collate_fillers, filler_scores, predictions_of
from megatrain.tasks.classify.classes import UNNAMED, Classes, class_labels, class_reader, lacks_class, named_classes
from megatrain.tasks.contract import TaskInputs
from megatrain.tasks.table_task import Example, LeftOut, RowReader, found_in, not_used


class Classification(Choosing):
    """Gives each row a class. A decoder reads it at the last of the end-of-document tokens that end the texts."""

    score_names: Sequence[str] = ("accuracy", "f1", "matthews", "loss")

    def __init__(
        self, first: Table, columns: Columns, labels: list[str], frame: Frame, classes: Classes = UNNAMED
    ) -> None:
        self.frame = frame
        self.head_labels: list[str] | None = labels
        self._first = first
        self._classes = classes
        self._columns = columns
        self._labels = labels
        self.settled = {"text_columns": tuple(columns.texts), "label_column": columns.label}
        self.settled["regression"] = labels == REGRESSION
        self.settled["class_names"] = tuple(classes.names)
        self._is_encoder = frame.architecture == "encoder"
        if frame.length < 2 * len(columns.texts) + len(frame.tokenizer.opening) + self._is_encoder:
            raise InputError(f"--seq-length {frame.length} has no room for the text; raise it")

    def reader(self, table: Table, needs_label: bool) -> tuple[RowReader, list[str]]:
        own = self._columns.within(table, self._first, needs_label)
        read_label = self._label_reader(table, own.label)

        def read_row(row: Row, encode: Encoder) -> Example:
            if lacks_class(table, row, own.label):
                raise LeftOut("having no label")
            sequences = self._sequences([cell(row, name) for name in own.texts], encode, row.place)
            return {"label": read_label(row), "sequences": sequences}

        facts = found_in(text=own.texts, **{"number to predict" if self._labels == REGRESSION else "label": own.label})
        if own.label in table.classes and not self._classes.names and all(map(str.isdecimal, self._labels)):
            facts.append("the model knows its classes only as numbers, which --class-names can name")
        return read_row, [*facts, *not_used(table, [*own.texts, own.label])]

    def collate(self, examples: list[Example]) -> Batch:
        sequences = [example["sequences"][0] for example in examples]
        answers = torch.tensor([example["label"] for example in examples])
        if self._is_encoder:
            return {"inputs": for_an_encoder(sequences), "answers": answers}
        batch, starts = pack(sequences, self.frame.packing, is_causal=self.frame.markers is None)
        ends = torch.from_numpy(starts + [len(sequence["tokens"]) - 1 for sequence in sequences])
        return {"inputs": batch | {"ends": ends}, "answers": answers}

    def predict(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        inputs = batch["inputs"]
        if self._is_encoder:
            return call_encoder(model, inputs), batch["answers"]
        if text_config_of(model) is None:
            return model(**inputs).float(), batch["answers"]
        # Its classifiers read the last token that is not padding, so any id but that of a text's end will do.
        padding = vars(model)["config"].pad_token_id = int(not self.frame.tokenizer.eod)
        tokens = inputs["tokens"]
        is_text = torch.arange(tokens.numel(), device=tokens.device).view_as(tokens) <= inputs["ends"][:, None]
        return model(tokens.where(is_text, padding)).logits.float(), batch["answers"]

    def score(self, context: Evaluator, data: Any) -> Evaluation:
        logits, labels = context.predict(data)
        predictions = predictions_of(logits, labels, self._labels)
        if (labels == NO_LABEL).any():
            return Evaluation({}, predictions)
        scores = classification_scores(logits.argmax(-1).numpy(), labels.numpy(), len(self._labels))
        return Evaluation(scores | {"loss": F.cross_entropy(logits, labels).item()}, predictions)

    def _label_reader(self, table: Table, column: str | None) -> Callable[[Row], float]:
        if column is None:
            return lambda row: NO_LABEL
        return class_reader(table, column, self._labels, self._classes)

    def _sequences(self, texts: list[str], encode: Encoder, place: str) -> list[Any]:
        if self._is_encoder:
            return [encode.framed(texts)]
        tokenizer = self.frame.tokenizer
        opening = list(tokenizer.opening) if self.frame.prepend_bos else []
        encoded = [encode(text) for text in texts]
        if opening:
            encoded[0] = tokenizer.opened(encoded[0])[len(opening) :]
        parts = encode.cut(encoded, self.frame.length - len(texts) - len(opening))
        ids = [id for part in parts for id in [*part, tokenizer.eod or 0]]
        return [{"tokens": np.array(opening + ids, np.int64)}]


class Regression(Classification):
    """The model has one output, and minimises its squared distance from the label."""

    score_names = (*REGRESSION_SCORES, "loss")

    def score(self, context: Evaluator, data: Any) -> Evaluation:
        outputs, _ = context.predict(data)
        predicted, true = outputs[:, 0].double().numpy(), np.array([example["label"] for example in data])
        predictions = [
            {"prediction": round(value, 6)} | ({} if math.isnan(label) else {"label": label})
            for value, label in zip(predicted.tolist(), true.tolist(), strict=True)
        ]
        if np.isnan(true).any():
            return Evaluation({}, predictions)
        scores = regression_scores(predicted, true)
        return Evaluation(scores | {"loss": scores["mse"]}, predictions)

    def _losses(self, model: nn.Module, batch: Batch) -> dict[str, Loss]:
        outputs, labels = self.predict(model, batch)
        return {"lm": Loss(F.mse_loss(outputs[:, 0], labels, reduction="sum"), len(labels))}

    def _label_reader(self, table: Table, column: str | None) -> Callable[[Row], float]:
        if column and (names := self._classes.names or table.classes.get(column)):
            read = class_reader(table, column, class_labels(names), Classes(names))
            return lambda row: float(read(row))
        return number_reader(table, column) if column else lambda row: math.nan


class Cloze(Classification):
    """A label's score is the log-probability of its word in the pattern's blank."""

    def __init__(self, first: Table, columns: Columns, settings: TableSettings, frame: Frame, classes: Classes) -> None:
        pairs = [entry.partition("=") for entry in settings.label_words]
        words = {label.strip(): word.strip() for label, _, word in pairs}
        if not settings.pattern or len(set(words.values()) - {""}) != len(pairs) or len(pairs) < 2:
            raise InputError(
                "cloze needs both a pattern and a different word for each label, such as "
                "--pattern '{text} It was [MASK]' --label-words 0=bad 1=good"
            )
        labels = sorted(words, key=lambda label: (0, label.zfill(20), label) if label.isdecimal() else (1, label))
        super().__init__(first, columns, labels, frame, classes)
        self.head_labels = None
        self._words = [words[label] for label in labels]
        self._pattern = Pattern(settings.pattern, len(columns.texts), frame)

    def collate(self, examples: list[Example]) -> Batch:
        return collate_fillers(examples, len(self._words), self.frame.packing)

    def predict(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        return filler_scores(model, batch)[0], batch["answers"]

    def _sequences(self, texts: list[str], encode: Encoder, place: str) -> list[Any]:
        return self._pattern.fillers(texts, self._words, encode, "--label-words")


def classification_task(inputs: TaskInputs) -> Classification:
    table, asked = inputs.table, inputs.columns
    if inputs.trained_labels is None:
        columns = Columns.choose(table, asked.text_columns, asked.label_column)
    else:
        columns = Columns.of_rows_to_predict(table, asked.text_columns, asked.label_column, inputs.trained_labels)
    is_regression = inputs.settings.regression
    label = columns.label or ""
    class_names = inputs.settings.class_names or (table.classes.get(label, ()) if inputs.is_for_training else ())
    classes = Classes(class_names, may_be_positions=not inputs.is_for_training)
    if asked.pattern or asked.label_words:
        if is_regression or inputs.frame.architecture == "encoder":
            raise InputError("--pattern is for a decoder's classes, and not for an encoder or a regression; remove it")
        return Cloze(table, columns, asked, inputs.frame, classes)
    if inputs.trained_labels:
        is_regression = inputs.trained_labels == REGRESSION
    elif is_regression is None:
        is_regression = not class_names and has_fractions(table, label)
    if is_regression:
        return Regression(table, columns, REGRESSION, inputs.frame, classes)
    if not (labels := inputs.trained_labels):
        labels = named_classes(table, label, class_names) if class_names else find_labels(table, label, inputs.say)
    return Classification(table, columns, labels, inputs.frame, classes)
