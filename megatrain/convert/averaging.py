"""The weighted mean of several models' weights, which is computed as it is read."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatrain.checkpoint.copies import write_weights
from megatrain.checkpoint.fingerprints import READ_AT_ONCE, fingerprint_of
from megatrain.checkpoint.stored_model import Overlay, StoredModel
from megatrain.config.options import flag_of
from megatrain.contracts import WEIGHTS, Piece
from megatrain.distributed.ranks import Ranks
from megatrain.errors import InputError


class Average(Overlay):
    """Has the last model's settings and tokenizer, and its values for a tensor of whole numbers, such as a count."""

    def __init__(self, models: Sequence[StoredModel], weights: Sequence[float]) -> None:
        for model in models[:-1]:
            if difference := _difference(model, models[-1]):
                raise InputError(f"{model.name} and {models[-1].name} can't be averaged: {difference}; leave one out")
        super().__init__(models[-1])
        self.parts = [(model, weight / math.fsum(weights)) for model, weight in zip(models, weights, strict=True)]

    def read(self, name: str, start: int, stop: int) -> Tensor:
        total = torch.zeros(stop - start, dtype=torch.float64)
        for model, share in self.parts:
            values = model.read(name, start, stop)
            total.add_(values, alpha=share)
            model.close()  # or what each has mapped would add up
        return total.float() if values.is_floating_point() else values

    def take_fingerprint(self, ranks: Ranks) -> str:
        return fingerprint_of([(each["fingerprint"], each["weight"]) for each in self.sources(ranks)])

    def sources(self, ranks: Ranks) -> list[dict[str, Any]]:
        """Return what the average is made from."""
        sources = []
        for model, share in self.parts:
            sources.append({"location": model.location, "fingerprint": model.fingerprint(ranks), "weight": share})
            model.close()
        return sources


def write_average(average: Average, folder: Path) -> None:
    alone = Ranks()
    write_weights(average, {"location": str(folder), "average_of": average.sources(alone)}, _pieces, folder, alone)


def _pieces(model: StoredModel, names: list[str]) -> Iterator[Piece]:
    for name in names:
        shape = model.shapes()[name]
        size = math.prod(shape)
        for start in range(0, max(1, size), READ_AT_ONCE):
            yield Piece(
                WEIGHTS + name, shape, start, model.read(WEIGHTS + name, start, min(size, start + READ_AT_ONCE))
            )


def _difference(one: StoredModel, other: StoredModel) -> str | None:
    """Describe the first thing that gives the two models' weights other meanings."""
    ours, theirs = _function_of(one), _function_of(other)
    if name := next((name for name in ours if ours[name] != theirs.get(name, ours[name])), None):
        return f"{name} is {ours[name]} in the first, and {theirs[name]} in the second"
    shapes = one.shapes(), other.shapes()
    if name := next((name for name in {**shapes[0], **shapes[1]} if shapes[0].get(name) != shapes[1].get(name)), None):
        first, second = (f"has shape {list(each[name])}" if name in each else "is absent" for each in shapes)
        return f"{name} {first} in the first, and {second} in the second"
    if one.labels != other.labels:
        return f"their classes are {one.labels} and {other.labels}"
    if (first_tokenizer := one.tokenizer()) and (second_tokenizer := other.tokenizer()):
        difference = first_tokenizer.difference_from(second_tokenizer)
        return difference and f"their tokenizers differ ({difference})"
    return None


def _function_of(model: StoredModel) -> dict[str, Any]:
    """Return the settings that decide what a model computes, by the names that a user knows."""
    if config := model.model_source.transformers_config:
        return {
            name: value for name, value in config.items() if name == "model_type" or "rope" in name or "head" in name
        }
    settings = model.model_source.function_of(model.model_settings)
    if "kv_channels" in settings:  # which an export spells out
        settings["kv_channels"] = model.model_settings.head_size
    return {flag_of(name): value for name, value in settings.items() if name != "max_position_embeddings"}
