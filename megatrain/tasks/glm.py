"""GLM's objective: alone, with a memory between segments, or mixed into a finetuning task."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from megatrain.config.glm_markers import Markers
from megatrain.contracts import Batch, Evaluation, Evaluator, Loss, Phase, ScoredTask
from megatrain.data.collate import Tokens, align_right, pack_labelled, picked
from megatrain.data.text.infilling import SpanMasker
from megatrain.data.text.packing import NO_LABEL
from megatrain.models.attention import Memory
from megatrain.models.calling import logits_of, summed_loss
from megatrain.tasks.lm import LanguageModelling
from megatrain.tasks.table_task import Example, Rows, TableTask


class Infilling(LanguageModelling):
    """A batch is a list with each segment's inputs."""

    def __init__(self, mem_length: int) -> None:
        self._mem_length = mem_length

    def collate(self, samples: list[list[Tokens]]) -> Batch:
        if not self._mem_length:
            return [pack_labelled([segments[0] for segments in samples])]
        batches = []
        remembered = torch.zeros(len(samples), 0, dtype=torch.int64)
        for sequences in zip(*samples, strict=True):
            batch, starts = align_right(sequences)
            seen = torch.cat([remembered, batch["documents"]], dim=1)
            kept = seen.argsort(dim=1, stable=True)[:, -self._mem_length :]  # the latest that are not padding
            batches.append(batch | picked(sequences, starts) | {"documents": seen, "kept": kept})
            remembered = seen.gather(1, kept)
        return batches

    def phases(self, model: nn.Module) -> Sequence[Phase]:
        return [Phase("model", model, lambda batch: {"lm": _labels_in(batch)}, self._losses)]

    def predict(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the logits and labels of the tokens that fill the first segment's blanks."""
        return logits_of(model, batch[0]), batch[0]["labels"]

    def _losses(self, model: Any, batch: Batch) -> dict[str, Loss]:
        if not self._mem_length:
            return {"lm": Loss(summed_loss(model, batch[0]), _labels_in(batch))}
        memories = [Memory() for _ in model.blocks]
        totals = []
        for segment in batch:
            totals.append(model(**{name: segment[name] for name in segment if name != "kept"}, caches=memories))
            memories = [memory.keeping(segment["kept"]) for memory in memories]
        return {"lm": Loss(torch.stack(totals).sum(), _labels_in(batch))}


def _labels_in(batch: Batch) -> int:
    return sum(len(segment["labels"]) for segment in batch)


class WithInfilling(ScoredTask):
    """A task whose training adds the infilling loss of each row's text, times `weight`. Its scores are its own."""

    def __init__(self, task: TableTask, weight: float) -> None:
        self._task = task
        self._weight = weight
        self.score_names = task.score_names

    def collate(self, examples: list[Example]) -> Batch:
        blanked = [example["blanked"] for example in examples if "blanked" in example]
        return self._task.collate(examples) | ({"blanked": pack_labelled(blanked)} if blanked else {})

    def phases(self, model: nn.Module) -> Sequence[Phase]:
        (own,) = self._task.phases(model)

        def counts(batch: Batch) -> dict[str, int]:
            assert own.counts is not None
            return {**own.counts(batch), "infilling": len(batch["blanked"]["labels"])}

        def losses(model: nn.Module, batch: Batch) -> dict[str, Any]:
            terms = dict(own.losses(model, batch))
            if blanked := batch.get("blanked"):
                terms["infilling"] = Loss(self._weight * summed_loss(model, blanked), len(blanked["labels"]))
            return terms

        return [Phase("model", model, counts, losses)]

    def predict(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        return self._task.predict(model, batch)

    def evaluate(self, context: Evaluator, data: Any) -> Evaluation:
        return self._task.evaluate(context, data)


class BlankedRows:
    """Each row with new blanks in its text, drawn from the generator that its position has seeded."""

    def __init__(self, rows: Rows, blanker: SpanMasker, markers: Markers) -> None:
        self._rows = rows
        self._blanker = blanker
        self._markers = markers

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Example:
        example = self._rows[index]
        right = example["sequences"][example.get("label", 0)]
        text = right["tokens"][right["spans"] == 0]
        answer = right["labels"][right["labels"] != NO_LABEL]
        (mask,) = np.flatnonzero(text >= self._markers.short)
        whole = np.concatenate([text[:mask], answer[answer != self._markers.end], text[mask + 1 :]])
        return example | {"blanked": self._blanker(whole, random.Random(random.getrandbits(64)))}
