"""Packs a batch's sequences into rows as long as its longest, so that little is spent on padding."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def pack_sequences(sequences: Sequence[np.ndarray]) -> dict[str, Tensor]:
    """`tokens`, `positions` and `documents` that keep the sequences apart, and the flat index where each `ends`."""
    width = max(map(len, sequences))
    used: list[int] = []
    places = {}
    for number in sorted(range(len(sequences)), key=lambda number: -len(sequences[number])):
        size = len(sequences[number])
        row = next((row for row, taken in enumerate(used) if taken + size <= width), len(used))
        if row == len(used):
            used.append(0)
        places[number], used[row] = row * width + used[row], used[row] + size

    tokens, positions, documents = np.zeros((3, len(used) * width), np.int64)
    for number, start in places.items():
        span = slice(start, start + len(sequences[number]))
        tokens[span], positions[span], documents[span] = sequences[number], np.arange(span.stop - start), number + 1
    rows = {"tokens": tokens, "positions": positions, "documents": documents}
    ends = [places[number] + len(sequence) - 1 for number, sequence in enumerate(sequences)]
    return {name: torch.from_numpy(flat).view(-1, width) for name, flat in rows.items()} | {"ends": torch.tensor(ends)}
