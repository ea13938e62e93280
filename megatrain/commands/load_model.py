"""`megatrain.load_model`."""

import os
import sys
import warnings
from collections.abc import Callable

from torch import nn

from megatrain.checkpoint.stored_model import StoredModel
from megatrain.config.keywords import read_keywords
from megatrain.config.model import ModelSettings
from megatrain.config.options import Choices, build, options_of
from megatrain.config.settings import TokenizerSettings
from megatrain.config.tools import LayerSettings, WeightsSettings
from megatrain.convert.loading import model_of, open_weights
from megatrain.data.tokenizers.kinds import Tokenizer
from megatrain.data.tokenizers.loading import choose_tokenizer
from megatrain.distributed.ranks import Ranks
from megatrain.errors import InputError
from megatrain.recipes.loading import untrained_model
from megatrain.storage.paths import check_url
from megatrain.tasks.run_data import Learner


def load_model(
    path: str | os.PathLike[str],
    into: nn.Module | None = None,
    ema: bool = True,
    *,
    attention_layer: Callable[..., nn.Module] | str | None = None,
    feed_forward_layer: Callable[..., nn.Module] | str | None = None,
) -> nn.Module:
    """Load a checkpoint, a run's best checkpoint or else its latest, or a Hugging Face model.

    The model is built on the CPU, in evaluation mode. Pass a model of your own as `into`, and a layer of your own as
    in training. Where the run kept a moving average of the weights, that is loaded, unless `ema` is False.
    """
    check_url(os.fspath(path), "the path of load_model", is_allowed=True)
    stored, damaged = open_weights(os.fspath(path), "load_model:", Ranks(), ema)
    for damage in damaged.values():
        warnings.warn(f"{damage}; using {stored.name}, which has the same weights", stacklevel=2)
    layers = {"attention_layer": attention_layer, "feed_forward_layer": feed_forward_layer}
    for warning in _give_layers(stored, read_keywords(layers, options_of(LayerSettings), str)) if into is None else ():
        warnings.warn(warning, stacklevel=2)
    return model_of(stored, untrained_model(stored.recipe) if into is None and stored.recipe else into)


def open_for_command(path: str, choices: Choices, ranks: Ranks) -> tuple[StoredModel, Tokenizer | None]:
    """Return the weights that `--load` means and their tokenizer, and name the checkpoint on standard error."""
    stored, damaged = open_weights(path, "--load", ranks, build(WeightsSettings, choices).ema)
    naming = build(TokenizerSettings, choices)
    if tokenizer := choose_tokenizer(naming, stored.tokenizer(), str):
        tokenizer, _ = Learner().fitted(tokenizer, naming)
    changes = _give_layers(stored, choices)
    if ranks.is_first:
        for warning in [*damaged.values(), *changes]:
            print(f"warning: {warning}", file=sys.stderr)
        print(f"using {stored.describe()}", file=sys.stderr)
    return stored, tokenizer


def _give_layers(stored: StoredModel, choices: Choices) -> list[str]:
    """Give the model the layers that the user names, and return any warnings about them."""
    named = build(ModelSettings, choices).named_layers
    if others := named.keys() - stored.model_settings.named_layers.keys():
        raise InputError(f"{stored.name} was trained without {choices[f'{min(others)}_layer']}; leave that out")
    stored.take_layers(named)
    return stored.changed_layers(named)
