"""LoRA (Hu and others, 2021): low-rank updates of a model's linear layers.

The layers keep their names, so a checkpoint, its base and an export all call a weight the same.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatrain.config.settings import FreezingSettings
from megatrain.contracts import WEIGHTS
from megatrain.models.layers import Linear, Replacement, undo_replacements
from megatrain.utils import torch_private
from megatrain.utils.seeds import derive_seed

# An update is `left @ right`, in the shape of its layer's weight.
LEFT = ".lora.left"
RIGHT = ".lora.right"


def is_linear(module: nn.Module) -> bool:
    """Return whether LoRA can adapt this layer. torch's attention never calls its output layer, so that can't."""
    is_bypassed = isinstance(module, torch_private.AttentionOutputLinear)
    return (isinstance(module, nn.Linear) and not is_bypassed) or is_transposed(module)


def is_transposed(module: nn.Module) -> bool:
    return type(module).__name__ == "Conv1D"  # the linear layer of GPT-2 in transformers


class Update(nn.Module):
    """The two low-rank factors of one layer."""

    def __init__(self, shape: tuple[int, ...], is_transposed: bool, settings: FreezingSettings) -> None:
        super().__init__()
        self.left = nn.Parameter(torch.empty(shape[0], settings.lora_rank))
        self.right = nn.Parameter(torch.empty(settings.lora_rank, shape[1]))
        self.is_transposed = is_transposed
        self.scale = settings.lora_scale
        self.dropout = settings.lora_dropout

    def forward(self, x: Tensor) -> Tensor:
        down, up = (self.left.T, self.right.T) if self.is_transposed else (self.right, self.left)
        return F.linear(F.linear(F.dropout(x, self.dropout, self.training), down) * self.scale, up)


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


@torch.no_grad()
def merge_updates(model: nn.Module) -> None:
    for layer, update in _updated_layers(model):
        layer.get_parameter("weight").add_(update.left @ update.right, alpha=update.scale)
    remove_updates(model)


def remove_updates(model: nn.Module) -> None:
    for layer, _ in _updated_layers(model):
        del layer.lora
        if not isinstance(layer, LoraLinear):
            del layer.forward
    undo_replacements(model, LoraLinear)


def _updated_layers(model: nn.Module) -> list[tuple[nn.Module, Update]]:
    return [(layer, update) for layer in model.modules() if isinstance(update := getattr(layer, "lora", None), Update)]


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
        bound = 1 / math.sqrt(shape[0 if name.endswith(LEFT) else 1])
        generator = torch.Generator().manual_seed(derive_seed(self._seed, name))
        return torch.empty(math.prod(shape)).uniform_(-bound, bound, generator=generator)[start:stop]
