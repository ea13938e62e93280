"""Chooses the layers that train in FP8, and has them do so. Out of training they compute as they always do."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from megatrain.config.settings import EngineSettings
from megatrain.errors import InputError
from megatrain.models.compile import blocks_of
from megatrain.models.delta.layer import GatedDeltaNet
from megatrain.models.layers import Linear
from megatrain.models.lora import is_linear, is_transposed

_OF_A_MIXTURE = {"experts", "router"}


@dataclass(frozen=True)
class Fp8Layers:
    """What a run's log says of FP8."""

    count: int
    left_out: list[str]  # the blocks' other matrices, by their layers' names within a block
    is_emulated: bool


@contextmanager
def training_in_fp8(model: nn.Module, settings: EngineSettings, device: torch.device) -> Iterator[Fp8Layers]:
    """Have the blocks' linear layers multiply in FP8. It comes before LoRA and the split, which wrap such a layer."""
    from megatrain.models.fp8.product import Fp8Linear, is_native  # torchao is an extra

    layers, left_out = _choose(model)
    if not layers:
        raise InputError(
            "--fp8-format is for the nn.Linear layers in a model's blocks, and this model has none; remove it"
        )
    assert settings.fp8_format
    product = Fp8Linear(settings.fp8_format, settings.fp8_recipe, emulates=not is_native(device))
    for layer in layers:
        if isinstance(layer, Linear):
            layer.training_product = product
        else:  # the layer keeps its class, since its owner's code may depend on that
            layer.forward = partial(_forward, layer, product)
    try:
        yield Fp8Layers(len(layers), left_out, not is_native(device))
    finally:
        for layer in layers:
            vars(layer).pop("training_product" if isinstance(layer, Linear) else "forward", None)


def _choose(model: nn.Module) -> tuple[set[nn.Module], list[str]]:
    """Return the layers for FP8, and the names of the blocks' other layers that have a matrix."""
    layers, left_out = set(), []
    for block in blocks_of(model):
        for name, layer in block.named_modules():
            if _is_plain_linear(layer) and not (_routes_or_is_routed(block, name) or _gives_decays(block, name)):
                layers.add(layer)
            elif any(each.dim() > 1 for each in layer.parameters(recurse=False)):
                left_out.append(re.sub(r"(?<=\.)\d+\b", "*", name) or type(layer).__name__)
    return layers, list(dict.fromkeys(left_out))


def _is_plain_linear(layer: nn.Module) -> bool:
    """Return whether a layer is known to compute nothing but its product and its bias."""
    is_usual = type(layer).forward in (Linear.forward, nn.Linear.forward) or is_transposed(layer)
    return is_linear(layer) and is_usual and "forward" not in vars(layer)


def _routes_or_is_routed(block: nn.Module, name: str) -> bool:
    """Return whether a layer is a mixture's router or gate, whose rounding would choose other experts, or in an expert.

    The experts' products are one grouped product, which has no FP8 form here.
    """
    owner = block.get_submodule(name.rpartition(".")[0])
    return hasattr(owner, "experts") or not _OF_A_MIXTURE.isdisjoint(name.split("."))


def _gives_decays(block: nn.Module, name: str) -> bool:
    """Return whether a layer gives a delta net its decays. It is narrow, and their errors multiply along a text."""
    return name == "attention.ba" and isinstance(block.attention, GatedDeltaNet)


def _forward(layer: Any, product: Callable[..., Tensor], input: Tensor) -> Tensor:
    if not layer.training:
        return type(layer).forward(layer, input)
    return product(input, layer.weight.T if is_transposed(layer) else layer.weight, layer.bias)
