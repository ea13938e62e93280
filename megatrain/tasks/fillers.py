"""Scores each of an example's sequences by the log-probability of its labelled tokens."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatrain.contracts import Batch
from megatrain.data.collate import pack, picked
from megatrain.data.text.packing import NO_LABEL
from megatrain.models.calling import logits_of


def collate_fillers(examples: list[dict[str, Any]], most: int, share_rows: bool) -> Batch:
    """Sequences with the same input, as those of one-token answers have, are run once."""
    sequences = [sequence for example in examples for sequence in example["sequences"]]
    inputs = {sequence["tokens"].tobytes(): sequence for sequence in sequences}
    batch, starts = pack(list(inputs.values()), share_rows)
    start_of = dict(zip(inputs, starts, strict=True))
    batch |= picked(sequences, [start_of[sequence["tokens"].tobytes()] for sequence in sequences])

    sizes = np.zeros((len(examples), most), np.int64)
    for row, example in zip(sizes, examples, strict=True):
        row[: len(example["sequences"])] = [(sequence["labels"] != NO_LABEL).sum() for sequence in example["sequences"]]
    answers = torch.tensor([example["label"] for example in examples])
    return batch | {"filled": torch.from_numpy(np.arange(sizes.max()) < sizes[..., None]), "answers": answers}


def filler_scores(model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
    """For each example and sequence: the score, and whether each of its tokens was the likeliest."""
    logits, labels, filled = logits_of(model, batch), batch["labels"], batch["filled"]

    def summed(values: Tensor) -> Tensor:
        return values.new_zeros(filled.shape).masked_scatter(filled, values).sum(-1)

    scores = summed(-F.cross_entropy(logits, labels, reduction="none"))
    return scores.where(filled.any(-1), -torch.inf), summed((logits.argmax(-1) != labels).float()) == 0
