"""`megatrain.load_model`."""

import os
import warnings

import torch
from torch import nn

from megatrain.checkpoint.finding import find_weights
from megatrain.checkpoint.reader import Checkpoint
from megatrain.config.resolve import stored_model_settings
from megatrain.contracts import WEIGHTS, tensors_of
from megatrain.distributed import Ranks
from megatrain.errors import InputError
from megatrain.models.classifier import built_in_model


def load_model(path: str | os.PathLike[str], into: nn.Module | None = None) -> nn.Module:
    """The weights of a checkpoint, or of a run's best checkpoint or else its latest.

    A built-in model is built, on the CPU and in evaluation mode. Pass a model of your own as `into`.
    """
    found = find_weights(os.fspath(path), "load_model:", Ranks())
    for damage in found.damaged.values():
        warnings.warn(f"{damage}; using {found.checkpoint.folder}", stacklevel=2)
    return model_of(found.checkpoint, into)


@torch.no_grad()
def model_of(checkpoint: Checkpoint, into: nn.Module | None = None) -> nn.Module:
    if into is None and not checkpoint.manifest.run["built_in_model"]:
        raise InputError(
            f"{checkpoint.folder} holds a model of your own; build it, and call megatrain.load_model(path, into=model)"
        )
    model = (
        built_in_model(stored_model_settings(checkpoint.settings), checkpoint.labels).eval() if into is None else into
    )
    tensors = tensors_of(model)
    checkpoint.check_fits(
        {name: tuple(tensor.shape) for name, tensor in tensors.items()}, "pass the model that was trained"
    )
    for name, tensor in tensors.items():
        tensor.copy_(checkpoint.read(WEIGHTS + name, 0, tensor.numel()).view(tensor.shape))
    checkpoint.close()
    return model
