"""Compiling and activation checkpointing, applied to a model's blocks from outside."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from megatrain.models.transformer import Transformer


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """The layers of the model's outermost, longest `ModuleList` or `Sequential`; else the model itself."""
    level = [model]
    while level:
        if lists := [module for module in level if isinstance(module, nn.ModuleList | nn.Sequential)]:
            return [block for block in max(lists, key=len) if next(block.parameters(), None) is not None] or [model]
        level = [child for module in level for child in module.children()]
    return [model]


def tune(model: nn.Module, compile: bool, checkpoint_activations: bool, fixed_shapes: bool = True) -> None:
    """Replace each block's `forward` and not its `__call__`, so that the engine's hooks stay outside both.

    Blocks of one class share their compiled code, so the time to compile does not grow with depth.
    """
    dynamic = False if fixed_shapes and isinstance(model, Transformer) else None  # None: once a shape has changed
    for block in blocks_of(model) if compile or checkpoint_activations else []:
        forward: Callable[..., Any] = block.forward
        if compile:
            forward = torch.compile(forward, dynamic=dynamic)
        if checkpoint_activations:
            forward = partial(checkpoint, forward, use_reentrant=False)
        block.forward = forward
    if compile and isinstance(model, Transformer):
        model.head.kernel = torch.compile(model.head.kernel, dynamic=dynamic)
