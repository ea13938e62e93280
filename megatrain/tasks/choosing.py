"""What the tasks that choose among alternatives share: the loss, and scoring an alternative by its log-probability."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatrain.contracts import Batch, Loss, Phase
from megatrain.data.collate import Packing, pack, picked
from megatrain.data.text.packing import NO_LABEL
from megatrain.models.calling import logits_of
from megatrain.tasks.table_task import TableTask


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


def collate_fillers(examples: list[dict[str, Any]], most: int, packing: Packing) -> Batch:
    """Sequences with the same input, as those of one-token answers have, are run once."""
    sequences = [sequence for example in examples for sequence in example["sequences"]]
    inputs = {sequence["tokens"].tobytes(): sequence for sequence in sequences}
    batch, starts = pack(list(inputs.values()), packing)
    start_of = dict(zip(inputs, starts, strict=True))
    batch |= picked(sequences, [start_of[sequence["tokens"].tobytes()] for sequence in sequences])

    sizes = np.zeros((len(examples), most), np.int64)
    for row, example in zip(sizes, examples, strict=True):
        row[: len(example["sequences"])] = [(sequence["labels"] != NO_LABEL).sum() for sequence in example["sequences"]]
    answers = torch.tensor([example["label"] for example in examples])
    return batch | {"filled": torch.from_numpy(np.arange(sizes.max()) < sizes[..., None]), "answers": answers}


def filler_scores(model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
    """Return, for each example and sequence, the score and whether each of its tokens was the likeliest."""
    logits = logits_of(model, batch)
    labels = batch["labels"]
    filled = batch["filled"]

    def summed(values: Tensor) -> Tensor:
        return values.new_zeros(filled.shape).masked_scatter(filled, values).sum(-1)

    scores = summed(-F.cross_entropy(logits, labels, reduction="none"))
    return scores.where(filled.any(-1), -torch.inf), summed((logits.argmax(-1) != labels).float()) == 0
