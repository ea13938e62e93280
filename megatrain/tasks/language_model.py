"""Predict each next token."""

from collections.abc import Mapping, Sequence

import torch.nn.functional as F
from torch import Tensor, nn

from megatrain.contracts import Loss, Phase, Task
from megatrain.data.packing import NO_LABEL
from megatrain.errors import InputError
from megatrain.models.transformer import Transformer


class LanguageModelling(Task):
    """For the built-in transformer, or any module that maps tokens (B, S) to logits (B, S, V)."""

    def phases(self, model: nn.Module) -> Sequence[Phase]:
        return [Phase("model", model, _counts, _losses)]


def _counts(batch: Mapping[str, Tensor]) -> dict[str, int]:
    if not isinstance(batch, Mapping) or not {"tokens", "labels"} <= batch.keys():
        raise InputError('the lm task needs examples with "tokens" and "labels"; for other data, pass a forward_step')
    return {"lm": int((batch["labels"] != NO_LABEL).sum())}


def _losses(model: nn.Module, batch: Mapping[str, Tensor]) -> dict[str, Loss]:
    layout = {name: batch[name] for name in ("positions", "documents") if name in batch}
    labels = batch["labels"]
    if isinstance(model, Transformer):
        total = model(batch["tokens"], labels, **layout)
    else:
        output = model(batch["tokens"], **layout)
        logits = getattr(output, "logits", output)
        total = F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="sum")
    # The count stays on the device, so that the host runs ahead of it.
    return {"lm": Loss(total, (labels != NO_LABEL).sum())}
