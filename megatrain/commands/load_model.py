"""`megatrain.load_model`."""

import os
import sys
import warnings

from torch import nn

from megatrain.checkpoint.stored_model import StoredModel
from megatrain.config.options import Choices, build
from megatrain.config.settings import TokenizerSettings
from megatrain.config.tools import WeightsSettings
from megatrain.convert.loading import model_of, open_weights
from megatrain.data.tokenizers.kinds import Tokenizer
from megatrain.data.tokenizers.loading import choose_tokenizer
from megatrain.distributed.ranks import Ranks
from megatrain.recipes.loading import untrained_model
from megatrain.storage.paths import check_url


def load_model(path: str | os.PathLike[str], into: nn.Module | None = None, ema: bool = True) -> nn.Module:
    """Load a checkpoint, a run's best checkpoint or else its latest, or a Hugging Face model.

    The model is built on the CPU, in evaluation mode. Pass a model of your own as `into`. Where the run kept a
    moving average of the weights, that is loaded, unless `ema` is False.
    """
    check_url(os.fspath(path), "the path of load_model", is_allowed=True)
    stored, damaged = open_weights(os.fspath(path), "load_model:", Ranks(), ema)
    for damage in damaged.values():
        warnings.warn(f"{damage}; using {stored.name}, which has the same weights", stacklevel=2)
    return model_of(stored, untrained_model(stored.recipe) if into is None and stored.recipe else into)


def open_for_command(path: str, choices: Choices, ranks: Ranks) -> tuple[StoredModel, Tokenizer | None]:
    """Return the weights that `--load` means and their tokenizer, and name the checkpoint on standard error."""
    stored, damaged = open_weights(path, "--load", ranks, build(WeightsSettings, choices).ema)
    tokenizer = choose_tokenizer(build(TokenizerSettings, choices), stored.tokenizer(), str)
    if ranks.is_first:
        for damage in damaged.values():
            print(f"warning: {damage}", file=sys.stderr)
        print(f"using {stored.describe()}", file=sys.stderr)
    return stored, tokenizer
