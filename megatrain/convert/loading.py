"""Builds a whole model from stored weights."""

import torch
from torch import nn

from megatrain.checkpoint.stored_model import StoredModel
from megatrain.config.resolve import stored_model_settings
from megatrain.contracts import WEIGHTS, tensors_of
from megatrain.errors import InputError
from megatrain.models.classifier import built_in_model
from megatrain.models.foreign import build_foreign


@torch.no_grad()
def model_of(stored: StoredModel, into: nn.Module | None = None) -> nn.Module:
    model = _build(stored).eval() if into is None else into
    tensors = tensors_of(model)
    stored.check_fits(
        {name: tuple(tensor.shape) for name, tensor in tensors.items()}, "pass the model that was trained"
    )
    first_names: dict[int, str] = {}
    for name, tensor in tensors.items():
        values = stored.read(WEIGHTS + name, 0, tensor.numel()).view(tensor.shape)
        first = first_names.setdefault(id(tensor), name)
        if first == name:  # as in training, a tied tensor has the values of its first name
            tensor.copy_(values)
        elif into is not None and not torch.allclose(tensor, values.to(tensor), rtol=0, atol=0, equal_nan=True):
            raise InputError(f"{stored.name} has different values for {first} and {name}; untie them in the model")
    stored.close()
    return model


def _build(stored: StoredModel) -> nn.Module:
    if stored.transformers_config:
        return build_foreign(stored.transformers_config, stored.labels)
    if not stored.is_built_in:
        raise InputError(
            f"{stored.name} holds a model of your own; build it, and call megatrain.load_model(path, into=model)"
        )
    return built_in_model(stored_model_settings(stored.settings), stored.labels)
