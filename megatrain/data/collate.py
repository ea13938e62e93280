"""Packs a batch's sequences into rows, so that little is spent on padding."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from megatrain.data.text.packing import NO_LABEL

Tokens = Mapping[str, np.ndarray]  # one sequence: `tokens`, and perhaps `labels`, `positions` and `spans`
# A row for each sequence; rows as long as the longest, which shorter ones share; or all sequences end to end. Only the
# built-in model can keep the sequences of a row apart, by `positions` and `documents`.
Packing = Literal["padded", "rows", "one row"]

_ROW_STEP = 16  # kernels are built for each length that they meet, so there should be few


def pack(
    sequences: Sequence[Tokens], packing: Packing = "rows", is_causal: bool = True
) -> tuple[dict[str, Tensor], np.ndarray]:
    """Return the model's inputs, and the flat index at which each sequence starts. One with `spans` is never causal."""
    sizes = [len(sequence["tokens"]) for sequence in sequences]
    numbers = range(1, len(sizes) + 1)
    if packing == "one row":
        starts = np.cumsum([0, *sizes[:-1]])
        return _laid_out(sequences, starts, 1, sum(sizes) + -sum(sizes) % _ROW_STEP, numbers), starts
    shares = packing == "rows"
    width = max(sizes)
    starts = np.zeros(len(sizes), np.int64)
    used: list[int] = []
    for number in sorted(range(len(sizes)), key=lambda number: -sizes[number] if shares else 0):
        roomy = (row for row, taken in enumerate(used) if shares and taken + sizes[number] <= width)
        if (row := next(roomy, len(used))) == len(used):
            used.append(0)
        starts[number], used[row] = row * width + used[row], used[row] + sizes[number]
    batch = _laid_out(sequences, starts, len(used), width, numbers)
    if len(used) == len(sizes) and is_causal and "spans" not in batch:  # the padding comes last, so no token sees it
        return {"tokens": batch["tokens"]}, starts
    return batch, starts


def pack_labelled(sequences: Sequence[Tokens], packing: Packing = "rows") -> dict[str, Tensor]:
    """Return the inputs, with `picks`, the flat indices that have a label, and those `labels`."""
    batch, starts = pack(sequences, packing)
    return batch | picked(sequences, starts)


def picked(sequences: Sequence[Tokens], starts: Sequence[int] | np.ndarray) -> dict[str, Tensor]:
    places = [np.flatnonzero(sequence["labels"] != NO_LABEL) for sequence in sequences]
    picks = [start + own for start, own in zip(starts, places, strict=True)]
    labels = [sequence["labels"][own] for sequence, own in zip(sequences, places, strict=True)]
    return {"picks": torch.from_numpy(np.concatenate(picks)), "labels": torch.from_numpy(np.concatenate(labels))}


def padded(sequences: Sequence[Tokens], name: str = "tokens", value: int = 0) -> Tensor:
    """Return one field of the sequences, in a row each."""
    rows = [torch.from_numpy(sequence[name]) for sequence in sequences]
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=value)


def for_an_encoder(sequences: Sequence[Tokens]) -> dict[str, Tensor]:
    """Return the inputs as `transformers` names them."""
    tokens = padded(sequences)
    sizes = torch.tensor([len(sequence["tokens"]) for sequence in sequences])
    mask = (torch.arange(tokens.shape[1]) < sizes[:, None]).long()
    return {"input_ids": tokens, "attention_mask": mask, "token_type_ids": padded(sequences, "segments")}


def align_right(sequences: Sequence[Tokens]) -> tuple[dict[str, Tensor], np.ndarray]:
    """Like `pack`, but left-pad each sequence in its own row, for generation. `documents` is 0 on the padding."""
    sizes = np.array([len(sequence["tokens"]) for sequence in sequences])
    starts = sizes.max() * np.arange(1, len(sizes) + 1) - sizes
    return _laid_out(sequences, starts, len(sizes), sizes.max(), numbers=[1] * len(sizes)), starts


def _laid_out(
    sequences: Sequence[Tokens], starts: np.ndarray, rows: int, width: int, numbers: Sequence[int]
) -> dict[str, Tensor]:
    names = ["tokens", "positions", "documents", *(["spans"] if "spans" in sequences[0] else [])]
    flat = {name: np.zeros(rows * width, np.int64) for name in names}
    for sequence, start, number in zip(sequences, starts, numbers, strict=True):
        size = len(sequence["tokens"])
        parts: dict[str, Any] = {"positions": np.arange(size), "documents": number, **sequence}
        for name in names:
            flat[name][start : start + size] = parts[name]
    return {name: torch.from_numpy(values).view(rows, width) for name, values in flat.items()}
