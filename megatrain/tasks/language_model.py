"""Predict each next token."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from megatrain.contracts import Evaluation, Evaluator, Loss, Phase, ScoredTask
from megatrain.data.packing import NO_LABEL
from megatrain.errors import InputError
from megatrain.models.transformer import Transformer


class LanguageModelling(ScoredTask):
    """For the built-in transformer, or any module that maps tokens (B, S) to logits (B, S, V)."""

    score_names = ("loss", "perplexity")

    def phases(self, model: nn.Module) -> Sequence[Phase]:
        return [Phase("model", model, _counts, _losses)]

    def predict(self, model: nn.Module, batch: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        return _logits(model, batch), batch["labels"]

    def evaluate(self, context: Evaluator, data: Any) -> Evaluation:
        loss = context.loss(data)
        return Evaluation({"loss": loss, "perplexity": math.exp(min(loss, 20))})


def _counts(batch: Mapping[str, Tensor]) -> dict[str, int]:
    if not isinstance(batch, Mapping) or not {"tokens", "labels"} <= batch.keys():
        raise InputError('the lm task needs examples with "tokens" and "labels"; for other data, pass a forward_step')
    return {"lm": int((batch["labels"] != NO_LABEL).sum())}


def _layout(batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: batch[name] for name in ("positions", "documents") if name in batch}


def _logits(model: nn.Module, batch: Mapping[str, Tensor]) -> Tensor:
    output = model(batch["tokens"], **_layout(batch))
    return getattr(output, "logits", output).float()


def _losses(model: nn.Module, batch: Mapping[str, Tensor]) -> dict[str, Loss]:
    labels = batch["labels"]
    if isinstance(model, Transformer):
        total = model(batch["tokens"], labels, **_layout(batch))
    else:
        total = F.cross_entropy(_logits(model, batch).flatten(0, 1), labels.flatten(), reduction="sum")
    # The count stays on the device, so that the host runs ahead of it.
    return {"lm": Loss(total, (labels != NO_LABEL).sum())}
