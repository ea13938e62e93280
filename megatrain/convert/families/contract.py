"""The contract of a model family: how one architecture of `transformers` maps to the built-in model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from megatrain.config.model import ModelSettings
from megatrain.convert.weight_files import LazyTensors

Config = dict[str, Any]  # the content of a config.json


@dataclass(frozen=True)
class Part:
    """A tensor of the Hugging Face model. A built-in tensor is the rows of its parts, concatenated."""

    name: str
    rows: int | None = None  # None if it is the only part
    transposed: bool = False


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
