"""The contract of a model family: how one architecture of `transformers` maps to the built-in model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megatrain.config.model import ModelSettings
from megatrain.convert.weight_files import LazyTensors

Config = dict[str, Any]  # the content of a config.json


@dataclass(frozen=True)
class Part:
    """Rows of a tensor of the Hugging Face model. A built-in tensor is its parts, concatenated."""

    name: str
    rows: int | None = None  # None if it is the only part
    transposed: bool = False
    first: int = 0  # where its rows begin, if several parts are of one tensor


def divided(values: Tensor, parts: Sequence[Part]) -> list[tuple[Part, Tensor]]:
    """Return the rows of each Hugging Face tensor in a built-in one's `values`, with its first part."""
    if len(parts) == 1:
        return [(parts[0], values)]
    pieces = zip(parts, values.split([part.rows for part in parts]), strict=True)
    by_name: dict[str, list[tuple[Part, Tensor]]] = {}
    for part, rows in sorted(pieces, key=lambda piece: piece[0].first):
        by_name.setdefault(part.name, []).append((part, rows))
    return [(own[0][0], torch.cat([rows for _, rows in own])) for own in by_name.values()]


class Family(ABC):
    """Converts the config and the tensor names of one architecture, in both directions.

    A family can export a model if it reads that model back from the config that it writes.
    """

    model_type: str  # as in config.json
    architecture: str  # the causal language model's class in transformers
    backbone: str  # the first part of the backbone's tensor names

    @abstractmethod
    def read_config(self, config: Config) -> ModelSettings:
        """Return the built-in model's settings for a config whose defaults are filled in."""

    @abstractmethod
    def obstacle(self, config: Config) -> str | None:
        """Return a field of the config, with its value, that changes the result and that `read_config` leaves out."""

    @abstractmethod
    def write_config(self, settings: ModelSettings) -> Config:
        """Return the architecture's own fields of config.json."""

    @abstractmethod
    def parts_of(self, name: str, settings: ModelSettings) -> list[Part]:
        """Return the Hugging Face tensors that make up the built-in backbone's tensor `name`."""

    def suits(self, settings: ModelSettings) -> bool:
        """Return False for a model that should be exported as a later family, even if this one can express it."""
        return True

    def exported_settings(self, settings: ModelSettings) -> ModelSettings:
        """Return the settings whose tensors an export must hold. Those that the trained model lacks are zeros."""
        return settings

    def usual_tensors(self, tensors: LazyTensors, config: Config) -> LazyTensors:
        """Return a folder's tensors as `parts_of` names them, without those that `transformers` leaves out too."""
        return tensors


def first_outside(fields: Mapping[str, Any], supported: Mapping[str, Sequence[Any]]) -> str | None:
    """Return the first field that has none of its supported values, as an `obstacle`."""
    outside = (name for name, values in supported.items() if name in fields and fields[name] not in values)
    return next((f"{name} {fields[name]}" for name in outside), None)
