"""Give one text, or a pair, a class: by an output layer of its own, or by the word that fills a pattern's blank."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatrain.config.settings import TableSettings
from megatrain.contracts import Batch, Evaluation, Evaluator, Loss, Phase
from megatrain.data.collate import pack
from megatrain.data.tables.columns import Columns, id_columns
from megatrain.data.tables.framing import Encoder, Frame
from megatrain.data.tables.labels import cell, number_of
from megatrain.data.tables.patterns import Pattern
from megatrain.data.tables.table import Row, Table
from megatrain.data.text.packing import NO_LABEL
from megatrain.errors import InputError
from megatrain.models.calling import is_transformers
from megatrain.monitor.scores import classification_scores
from megatrain.tasks.fillers import collate_fillers, filler_scores
from megatrain.tasks.table_task import Example, RowReader, TableTask, found_in


class Choosing(TableTask):
    """Cross-entropy over one score for each alternative."""

    def phases(self, model: nn.Module) -> Sequence[Phase]:
        return [Phase("model", model, lambda batch: {"lm": len(batch["answers"])}, self._losses)]

    def _losses(self, model: nn.Module, batch: Mapping[str, Tensor]) -> dict[str, Loss]:
        logits, labels = self.predict(model, batch)
        return {"lm": Loss(F.cross_entropy(logits, labels, reduction="sum"), len(labels))}


def predictions_of(logits: Tensor, labels: Tensor, names: Sequence[Any]) -> list[dict[str, Any]]:
    rows = zip(*(column.tolist() for column in (*logits.softmax(-1).max(-1), labels)), strict=True)
    return [
        {"prediction": names[best], "probability": round(probability, 6)}
        | ({} if label == NO_LABEL else {"label": names[label]})
        for probability, best, label in rows
    ]


class Classification(Choosing):
    """Each text ends in the end-of-document token, and the model's last one is classified."""

    score_names = ("accuracy", "f1", "matthews", "loss")

    def __init__(self, first: Table, columns: Columns, labels: list[str], frame: Frame) -> None:
        self._first, self._columns, self._labels, self.frame, self.head_labels = first, columns, labels, frame, labels
        self.settled = {"text_columns": tuple(columns.texts), "label_column": columns.label}
        if frame.length < 2 * len(columns.texts) + len(frame.tokenizer.opening):
            raise InputError(f"--seq-length {frame.length} has no room for the text; raise it")

    def reader(self, table: Table, needs_label: bool) -> tuple[RowReader, list[str]]:
        own = self._columns.within(table, self._first, needs_label)

        def read_row(row: Row, encode: Encoder) -> Example:
            sequences = self._sequences([cell(row, name) for name in own.texts], encode, row.place)
            return {"label": number_of(row, own.label, self._labels), "sequences": sequences}

        used = [*own.texts, own.label, *id_columns(table)]
        unused = [name for name in table.columns if name not in used]
        facts = found_in(text=own.texts, label=own.label)
        return read_row, [*facts, f"not used: {' and '.join(unused)}"] if unused else facts

    def collate(self, examples: list[Example]) -> Batch:
        sequences = [example["sequences"][0] for example in examples]
        batch, starts = pack(sequences, self.frame.shares_rows)
        ends = torch.from_numpy(starts + [len(sequence["tokens"]) - 1 for sequence in sequences])
        return {"inputs": batch | {"ends": ends}, "answers": torch.tensor([example["label"] for example in examples])}

    def predict(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        inputs = batch["inputs"]
        if not is_transformers(model):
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

    def _sequences(self, texts: list[str], encode: Encoder, place: str) -> list[Any]:
        tokenizer = self.frame.tokenizer
        opening = list(tokenizer.opening) if self.frame.prepend_bos else []
        encoded = [encode(text) for text in texts]
        if opening:
            encoded[0] = tokenizer.opened(encoded[0])[len(opening) :]
        parts = encode.cut(encoded, self.frame.length - len(texts) - len(opening))
        return [
            {"tokens": np.array([*opening, *(id for part in parts for id in [*part, tokenizer.eod or 0])], np.int64)}
        ]


class Cloze(Classification):
    """A label's score is the log-probability of its word in the pattern's blank."""

    def __init__(self, first: Table, columns: Columns, settings: TableSettings, frame: Frame) -> None:
        pairs = [entry.partition("=") for entry in settings.label_words]
        words = {label.strip(): word.strip() for label, _, word in pairs}
        if not settings.pattern or len(set(words.values()) - {""}) != len(pairs) or len(pairs) < 2:
            raise InputError(
                "cloze needs both a pattern and a different word for each label, such as "
                "--pattern '{text} It was [MASK]' --label-words 0=bad 1=good"
            )
        labels = sorted(words, key=lambda label: (not label.isdecimal(), label.zfill(20) * label.isdecimal(), label))
        super().__init__(first, columns, labels, frame)
        self._words, self.head_labels = [words[label] for label in labels], None
        self._pattern = Pattern(settings.pattern, len(columns.texts), frame)

    def collate(self, examples: list[Example]) -> Batch:
        return collate_fillers(examples, len(self._words), self.frame.shares_rows)

    def predict(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        return filler_scores(model, batch)[0], batch["answers"]

    def _sequences(self, texts: list[str], encode: Encoder, place: str) -> list[Any]:
        return self._pattern.fillers(texts, self._words, encode, "--label-words")
