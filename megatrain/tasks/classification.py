"""Give one text, or a pair, a class."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatrain.contracts import Evaluation, Evaluator, Loss, Phase, ScoredTask
from megatrain.data.bins import pack_sequences
from megatrain.data.packing import NO_LABEL
from megatrain.metrics.scores import classification_scores


def collate_labelled(examples: list[dict[str, Any]]) -> dict[str, Tensor]:
    labels = torch.tensor([example["label"] for example in examples])
    return {**pack_sequences([example["tokens"] for example in examples]), "labels": labels}


class Classification(ScoredTask):
    score_names = ("accuracy", "f1", "matthews", "loss")

    def __init__(self, labels: list[str]) -> None:
        self._labels = labels

    def phases(self, model: nn.Module) -> Sequence[Phase]:
        return [Phase("model", model, lambda batch: {"lm": len(batch["labels"])}, self._losses)]

    def predict(self, model: nn.Module, batch: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        return model(batch["tokens"], batch["positions"], batch["documents"], batch["ends"]).float(), batch["labels"]

    def evaluate(self, context: Evaluator, data: Any) -> Evaluation:
        logits, labels = context.predict(data)
        predictions = [
            {"prediction": self._labels[best], "probability": round(probability, 6)}
            | ({} if label == NO_LABEL else {"label": self._labels[label]})
            for probability, best, label in zip(
                *(x.tolist() for x in (*logits.softmax(-1).max(-1), labels)), strict=True
            )
        ]
        if (labels == NO_LABEL).any():
            return Evaluation({}, predictions)
        scores = classification_scores(logits.argmax(-1).numpy(), labels.numpy(), len(self._labels))
        return Evaluation(scores | {"loss": F.cross_entropy(logits, labels).item()}, predictions)

    def _losses(self, model: nn.Module, batch: Mapping[str, Tensor]) -> dict[str, Loss]:
        logits, labels = self.predict(model, batch)
        return {"lm": Loss(F.cross_entropy(logits, labels, reduction="sum"), len(labels))}
