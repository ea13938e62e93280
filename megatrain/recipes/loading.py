"""Builds the model of a stored run of a recipe."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import nn

from megatrain.config.resolve import stored_values
from megatrain.convert.loading import model_of, open_weights
from megatrain.distributed.ranks import Ranks
from megatrain.errors import InputError
from megatrain.recipes.registry import RECIPES


def load_recipe(path: str, flag: str, wanted: Collection[str], ema: bool = True) -> tuple[str, Any]:
    """Return which of the `wanted` recipes trained a run or checkpoint, and its model in evaluation mode."""
    stored, _ = open_weights(path, flag, Ranks(), ema)
    if not stored.recipe or (name := stored.recipe["name"]) not in wanted:
        raise InputError(f"{flag} {path} is no run of {' or '.join(wanted)}; give one that `megatrain recipe` trained")
    return name, model_of(stored, untrained_model(stored.recipe))


def untrained_model(stored: Mapping[str, Any]) -> nn.Module:
    """Build the model that a checkpoint's `recipe` entry describes, without its weights."""
    recipe = RECIPES[stored["name"]]
    settings = recipe.settings(**stored_values(recipe.settings, stored["settings"]))
    return recipe.code().restore(settings, stored["facts"]).eval()
