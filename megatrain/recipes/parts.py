"""The model, task and data that a recipe gives the training loop, with helpers to split and collate examples."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Subset

from megatrain.contracts import Task
from megatrain.data.samples import Collate, permute
from megatrain.data.text.packing import SPLIT_NAMES, parse_split
from megatrain.errors import InputError


@dataclass(frozen=True)
class RecipeParts:
    """What a recipe's `prepare` returns: its model, its task, and its examples with their splits."""

    model: Callable[[], nn.Module]
    task: Task
    examples: Any
    splits: Sequence[list[int]]
    fingerprint: str
    facts: dict[str, Any] = field(default_factory=dict)  # what the data has settled, for building the model again
    held_out: Any = None  # the same examples as they are scored, if that differs
    collate: Collate | None = None
    read_further: Callable[[str], Any] | None = None
    settled_layers: tuple[str, ...] = ()  # which a warm start must not replace
    notices: tuple[str, ...] = ()  # of how the data was understood

    def keywords(self, further: Mapping[str, str], most_held_out: int | None) -> dict[str, Any]:
        """Return the keywords for `finetune`. `further` names more data to validate on."""
        training, *others = self.splits
        scored = self.examples if self.held_out is None else self.held_out
        valid, test = (Subset(scored, own) if (own := each[:most_held_out]) else None for each in others)
        sets: dict[str, Any] = {"validation": valid} if valid else {}
        for name, path in further.items():
            if self.read_further is None or name in sets:
                raise InputError(f"--valid-data {name} is not for this recipe, or has the split's name; use --split")
            sets[name] = self.read_further(path)
        data = {
            "train_data": Subset(self.examples, training),
            "valid_data": sets if further else valid,
            "test_data": test,
        }
        return {"model": self.model, "task": self.task, "collate_fn": self.collate, **data}


def padded(examples: Sequence[Mapping[str, Tensor]], **fills: float) -> dict[str, Tensor]:
    """Collate examples, padding the end of each tensor's first dimension with 0 or with its value in `fills`."""
    columns = {name: [example[name] for example in examples] for name in examples[0]}
    return {
        name: pad_sequence(column, batch_first=True, padding_value=fills.get(name, 0))
        if column[0].dim()
        else torch.stack(column)
        for name, column in columns.items()
    }


def shuffled_splits(count: int, split: str, name: str) -> list[list[int]]:
    """Return the indices of the training, validation and test examples. They do not depend on the run's seed."""
    shares = parse_split(split)
    order = permute(np.arange(count), count, seed=0).tolist()
    ends = [round(count * end / sum(shares)) for end in accumulate(shares, initial=0.0)]
    if shares[1] and ends[1] == ends[2] and ends[1] > 1:  # a handful of examples still get a best checkpoint
        ends[1] -= 1
    splits = [order[start:stop] for start, stop in pairwise(ends)]
    for kind, share, own in zip(SPLIT_NAMES, shares, splits, strict=True):
        if share and not own:
            raise InputError(f"--split {split} leaves none of the {count} examples of {name} for {kind}; change it")
    return splits
