"""`megatrain.load_model`."""

import os
import sys
import warnings

import torch
from torch import nn

from megatrain.checkpoint.stored_model import StoredModel
from megatrain.config.options import Choices, build
from megatrain.config.resolve import stored_model_settings
from megatrain.config.settings import TokenizerSettings
from megatrain.contracts import WEIGHTS, tensors_of
from megatrain.convert.importing import open_weights
from megatrain.data.tokenizer import Tokenizer
from megatrain.data.tokenizer_choice import choose_tokenizer
from megatrain.distributed import Ranks
from megatrain.errors import InputError
from megatrain.models.classifier import built_in_model


def load_model(path: str | os.PathLike[str], into: nn.Module | None = None) -> nn.Module:
    """The weights of a checkpoint, of a run's best checkpoint or else its latest, or of a Hugging Face model.

    A built-in model is built, on the CPU and in evaluation mode. Pass a model of your own as `into`.
    """
    stored, damaged = open_weights(os.fspath(path), "load_model:", Ranks())
    for damage in damaged.values():
        warnings.warn(f"{damage}; using {stored.name}", stacklevel=2)
    return model_of(stored, into)


def open_for_command(path: str, choices: Choices) -> tuple[StoredModel, Tokenizer | None]:
    """What `--load` means, and its tokenizer. Standard error is told which checkpoint that is."""
    stored, damaged = open_weights(path, "--load", Ranks())
    tokenizer = choose_tokenizer(build(TokenizerSettings, choices), stored.tokenizer(), str)
    for damage in damaged.values():
        print(f"warning: {damage}", file=sys.stderr)
    print(f"using {stored.describe()}", file=sys.stderr)
    return stored, tokenizer


@torch.no_grad()
def model_of(stored: StoredModel, into: nn.Module | None = None) -> nn.Module:
    if into is None and not stored.is_built_in:
        raise InputError(
            f"{stored.name} holds a model of your own; build it, and call megatrain.load_model(path, into=model)"
        )
    model = built_in_model(stored_model_settings(stored.settings), stored.labels).eval() if into is None else into
    tensors = tensors_of(model)
    stored.check_fits(
        {name: tuple(tensor.shape) for name, tensor in tensors.items()}, "pass the model that was trained"
    )
    for name, tensor in tensors.items():
        tensor.copy_(stored.read(WEIGHTS + name, 0, tensor.numel()).view(tensor.shape))
    stored.close()
    return model
