"""Predict each next token."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from megatrain.contracts import Batch, Evaluation, Evaluator, Loss, Phase, ScoredTask
from megatrain.data.text.packing import NO_LABEL
from megatrain.errors import InputError
from megatrain.models.calling import logits_of, summed_loss


class LanguageModelling(ScoredTask):
    """Trains the built-in transformer, or any module that maps tokens (B, S) to logits (B, S, V)."""

    score_names: Sequence[str] = ("loss", "perplexity")

    def phases(self, model: nn.Module) -> Sequence[Phase]:
        return [Phase("model", model, _token_counts, _token_losses)]

    def predict(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        return logits_of(model, batch), batch["labels"]

    def evaluate(self, context: Evaluator, data: Any) -> Evaluation:
        loss = context.loss(data)
        return Evaluation({"loss": loss, "perplexity": math.exp(min(loss, 20))})


def _token_counts(batch: Mapping[str, Tensor]) -> dict[str, int]:
    if not isinstance(batch, Mapping) or not {"tokens", "labels"} <= batch.keys():
        raise InputError('the lm task needs examples with "tokens" and "labels"; for other data, pass a forward_step')
    return {"lm": int((batch["labels"] != NO_LABEL).sum())}


def _token_losses(model: nn.Module, batch: Mapping[str, Tensor]) -> dict[str, Loss]:
    # The count stays on the device, so that the host runs ahead of it.
    return {"lm": Loss(summed_loss(model, batch), (batch["labels"] != NO_LABEL).sum())}
