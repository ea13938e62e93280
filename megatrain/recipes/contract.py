"""The contract of a recipe. It imports no torch, so that `--help` can list every recipe's flags quickly."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, Any, Protocol

from megatrain.config.options import option

if TYPE_CHECKING:
    from torch import nn

    from megatrain.recipes.parts import RecipeParts

_COMMON_DEFAULTS = {"weight_decay": 0.0, "lr_decay_style": "wsd", "keep_last": 2}


@dataclass(frozen=True)
class RecipeSettings:
    """Recipe"""

    data_path: str | None = option(None, "The data. Required.", metavar="P")
    preset: str = option("small", "small learns on a CPU, and paper is sized for a GPU.", choices=["small", "paper"])
    split: str = option("90,10,0", "Proportions of the examples for training, validation and test.", metavar="T,V,T")
    valid_data: tuple[str, ...] = option((), "Further data to validate on, for voice-conversion.", metavar="[NAME=]P")
    eval_iters: int | None = option(None, "Global batches in a validation or test, at most; 0 turns both off.", least=0)


class RecipeCode(Protocol):
    """The functions of a recipe's `task.py`."""

    def prepare(self, settings: Any, path: str, split: str) -> "RecipeParts":
        """Read the data at `path`, and return the model, the task and the examples."""

    def restore(self, settings: Any, facts: Mapping[str, Any]) -> "nn.Module":
        """Build the model of a stored run, from its settings and the `facts` that `prepare` returned."""


@dataclass(frozen=True)
class Recipe:
    """What a recipe's `config.py` declares: its flags and its presets."""

    summary: str  # for `--help`
    settings: type  # a dataclass of its own flags, each of which replaces a training flag of the same name
    small: Mapping[str, Any]  # the defaults of training flags
    paper: Mapping[str, Any]  # those that differ under `--preset paper`
    held_runs: tuple[str, ...] = field(default=(), kw_only=True)  # its flags that name a model which its own holds

    def code(self) -> RecipeCode:
        """Import the `task.py` that lies beside the recipe's settings. That waits until now, since it needs torch."""
        return import_module(f"{self.settings.__module__.removesuffix('.config')}.task")

    def training_defaults(self, preset: str) -> dict[str, Any]:
        return {**_COMMON_DEFAULTS, **self.small, **(self.paper if preset == "paper" else {})}
