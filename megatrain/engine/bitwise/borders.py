"""Makes autograd add up a tensor's gradients in the same order, with or without ZeRO-3.

ZeRO-3 puts a node of its own on each tensor that enters or leaves a module. The gradients from inside that module are
then added together before the others, which rounds otherwise. So every module gets such nodes, at every stage.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle


def mark_borders(model: nn.Module) -> list[RemovableHandle]:
    hooks = []
    for module in model.modules():
        hooks.append(module.register_forward_pre_hook(lambda _, inputs: _aliased(inputs)))
        hooks.append(module.register_forward_hook(lambda _, inputs, output: _aliased(output)))
    return hooks


def _aliased(value: Any) -> Any:
    """Replace each tensor by a view of all of it. As in DeepSpeed, a dictionary is changed in place."""
    if isinstance(value, Tensor):
        return (
            value[...] if value.is_floating_point() and value.layout == torch.strided and not value.is_nested else value
        )
    if isinstance(value, dict):
        for key in list(value):
            value[key] = _aliased(value[key])
    elif isinstance(value, tuple | list):
        items = list(map(_aliased, value))
        if any(new is not old for new, old in zip(items, value, strict=True)):
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value
