"""LoRA (Hu and others, 2021): low-rank updates of a model's linear layers.

The layers keep their names, so a checkpoint, its base and an export all call a weight the same.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize

from megatrain.config.settings import FreezingSettings
from megatrain.contracts import WEIGHTS
from megatrain.models.layers import Linear, Replacement, undo_replacements
from megatrain.utils import torch_private
from megatrain.utils.seeds import derive_seed

# An update is `left @ right`, in the shape of its layer's weight.
LEFT = "lora.left"
RIGHT = "lora.right"


def factors_of(weight: str) -> tuple[str, str]:
    """Return the names of the two factors that would update the tensor of this name."""
    stem = weight.removesuffix("weight") if weight.endswith(".weight") else f"{weight}_"
    return stem + LEFT, stem + RIGHT


def is_linear(module: nn.Module) -> bool:
    """Return whether LoRA can adapt this layer: not if its weight is computed, or it is never called."""
    is_bypassed = isinstance(module, torch_private.AttentionOutputLinear) or parametrize.is_parametrized(module)
    return (isinstance(module, nn.Linear) and not is_bypassed) or type(module).__name__ == "Conv1D"


def is_transposed(module: nn.Module) -> bool:
    """Return whether a layer holds (inputs, outputs), as GPT-2's Conv1D and some experts of `transformers` do."""
    return type(module).__name__ == "Conv1D" or getattr(module, "is_transposed", False) is True


class Update(nn.Module):
    """The two low-rank factors of one layer."""

    def __init__(self, shape: tuple[int, ...], is_transposed: bool, settings: FreezingSettings) -> None:
        super().__init__()
        self.left = nn.Parameter(torch.empty(*shape[:-1], settings.lora_rank))
        self.right = nn.Parameter(torch.empty(*shape[:-2], settings.lora_rank, shape[-1]))
        self.is_transposed = is_transposed
        self.scale = settings.lora_scale
        self.dropout = settings.lora_dropout

    def forward(self, x: Tensor) -> Tensor:
        down, up = (self.left.T, self.right.T) if self.is_transposed else (self.right, self.left)
        return F.linear(F.linear(F.dropout(x, self.dropout, self.training), down) * self.scale, up)


class StackUpdate(Update):
    """The factors of each expert, in a model that holds all their matrices as one tensor. It has no dropout."""

    def forward(self, x: Tensor) -> Tensor:
        """Return the stack `x` with the update added, since the experts' own code multiplies by it."""
        return torch.baddbmm(x, self.left, self.right, alpha=self.scale)


class LoraLinear(Replacement, Linear):
    """A linear layer of the built-in model, with a low-rank update added to its output."""

    def __init__(self, layer: Linear, update: Update) -> None:
        super().__init__(layer)
        self.lora = update

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) + self.lora(x)


def add_update(model: nn.Module, name: str, shape: tuple[int, ...], settings: FreezingSettings) -> None:
    """Add an update to the linear layer `name`, whose weight has this `shape`."""
    layer = model.get_submodule(name)
    update = Update(shape, is_transposed(layer), settings)
    if type(layer) is Linear:
        model.set_submodule(name, LoraLinear(layer, update))
    else:  # the layer keeps its class, since its owner's code may depend on that
        layer.lora = update
        layer.forward = partial(_updated, layer, layer.forward)


def _updated(layer: nn.Module, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return forward(x) + layer.get_submodule("lora")(x)


def add_stack_update(model: nn.Module, name: str, shape: tuple[int, ...], settings: FreezingSettings) -> None:
    """Add an update to the parameter `name`, which stacks the matrices of several experts."""
    module, _, stack = name.rpartition(".")
    experts = model.get_submodule(module)
    attribute = factors_of(name)[0].split(".")[-2]
    experts.add_module(attribute, StackUpdate(shape, is_transposed(experts), settings))
    experts.forward = partial(_with_updated_stack, experts, experts.forward, stack, attribute)


def _with_updated_stack(
    experts: nn.Module, forward: Callable[..., Any], stack: str, attribute: str, /, *inputs: Any, **keywords: Any
) -> Any:
    vars(experts)[stack] = experts.get_submodule(attribute)(getattr(experts, stack))  # which hides the parameter
    try:
        return forward(*inputs, **keywords)
    finally:
        del vars(experts)[stack]


@torch.no_grad()
def merge_updates(model: nn.Module) -> None:
    for layer, attribute, update in _updates_in(model):
        weight = "weight" if attribute == "lora" else attribute.removesuffix("_lora")
        layer.get_parameter(weight).add_(update.left @ update.right, alpha=update.scale)
    remove_updates(model)


def remove_updates(model: nn.Module) -> None:
    for layer, attribute, _ in _updates_in(model):
        delattr(layer, attribute)
        vars(layer).pop("forward", None)
    undo_replacements(model, LoraLinear)


def _updates_in(model: nn.Module) -> list[tuple[nn.Module, str, Update]]:
    children = ((layer, *child) for layer in model.modules() for child in layer.named_children())
    return [(layer, attribute, child) for layer, attribute, child in children if isinstance(child, Update)]


class InitialUpdates:
    """The initial LoRA factors.

    The one that meets the input is random, seeded by its name. The other is zero, so training starts from the base.
    """

    def __init__(self, model: nn.Module, shapes: Mapping[str, tuple[int, ...]], seed: int) -> None:
        updates = {name: module for name, module in model.named_modules() if isinstance(module, Update)}
        self.names = {f"{name}.{side}" for name in updates for side in ("left", "right")}
        random = (f"{name}.{'left' if update.is_transposed else 'right'}" for name, update in updates.items())
        self._random = {WEIGHTS + name: shapes[name] for name in random}
        self._seed = seed

    def read(self, name: str, start: int, stop: int) -> Tensor:
        if (shape := self._random.get(name)) is None:
            return torch.zeros(stop - start)
        bound = 1 / math.sqrt(shape[-2 if name.endswith(LEFT) else -1])
        generator = torch.Generator().manual_seed(derive_seed(self._seed, name))
        return torch.empty(math.prod(shape)).uniform_(-bound, bound, generator=generator)[start:stop]
