"""Compiling and activation checkpointing, applied to a model's blocks from outside."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from megatrain.config.settings import ModelSettings
from megatrain.models.attention import Attention
from megatrain.models.experts import Mixture
from megatrain.models.loss import exponentiate
from megatrain.models.masks import by_blocks
from megatrain.models.transformer import Transformer
from megatrain.utils import hardware, torch_private

_PRODUCTS = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default, *torch_private.ATTENTION_KERNELS]
_products_kept = partial(create_selective_checkpoint_contexts, _PRODUCTS)


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """The layers of the model's outermost, longest `ModuleList` or `Sequential`; else the model itself."""
    level = [model]
    while level:
        if lists := [module for module in level if isinstance(module, nn.ModuleList | nn.Sequential)]:
            return [block for block in max(lists, key=len) if next(block.parameters(), None) is not None] or [model]
        level = [child for module in level for child in module.children()]
    return [model]


def hidden_matrices(model: nn.Module) -> set[str]:
    """The names of the matrices that train in the blocks, apart from embeddings."""
    inside = {parameter for block in blocks_of(model) for parameter in block.parameters()}
    inside -= {module.weight for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)}
    return {
        name
        for name, parameter in model.named_parameters()
        if parameter in inside and parameter.requires_grad and len(getattr(parameter, "ds_shape", parameter.shape)) == 2
    }


def tune(
    model: nn.Module, compile: bool, recomputation: str = "none", fixed_shapes: bool = True, on_gpu: bool = False
) -> None:
    """Replace each block's `forward` and not its `__call__`, so that the engine's hooks stay outside both.

    Blocks of one class share their compiled code, so the time to compile does not grow with depth.
    """
    if not compile and recomputation == "none":
        return
    dynamic = False if fixed_shapes and isinstance(model, Transformer) else None  # None: once a shape has changed
    for block in blocks_of(model):
        forward: Callable[..., Any] = block.forward
        if recomputation == "selective":  # inside the compiled code, where it steers what the graph keeps
            forward = _keeping_products(forward)
        if compile:
            forward = torch.compile(forward, dynamic=dynamic)
        if recomputation == "full":
            forward = partial(checkpoint, forward, use_reentrant=False)
        block.forward = forward
    if not compile:
        return
    # Their shapes depend on the data. As a decorator, this would make every command import the compiler.
    for mixture in (module for module in model.modules() if isinstance(module, Mixture)):
        vars(mixture)["forward"] = torch.compiler.disable(mixture.forward)
    if isinstance(model, Transformer):
        model.head.kernel = torch.compile(exponentiate, dynamic=dynamic)
        if fixed_shapes and on_gpu and _suits_flex_attention(model.settings):
            model.training_mask = by_blocks
        if fixed_shapes and not on_gpu and recomputation != "selective" and hardware.has_slow_bf16_attention():
            for attention in (module for module in model.modules() if isinstance(module, Attention)):
                attention.prefers_chunked_attention = True


def _keeping_products(forward: Callable[..., Any]) -> Callable[..., Any]:
    def recomputing(*inputs: Any, **keywords: Any) -> Any:
        return checkpoint(forward, *inputs, use_reentrant=False, context_fn=_products_kept, **keywords)

    return recomputing


def _suits_flex_attention(settings: ModelSettings) -> bool:
    return not settings.attention_dropout and settings.head_size in (16, 32, 64, 128, 256)
