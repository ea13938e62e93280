"""Compiling and activation checkpointing, applied to each block of a model."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from megatrain.config.model import ModelSettings
from megatrain.models.attention import Cache, CoreAttention, KeyValueCache
from megatrain.models.backbone import Block, Scope
from megatrain.models.calling import has_fused_loss, settings_of
from megatrain.models.experts.mixture import Mixture
from megatrain.models.layers import FeedForward, Replacement
from megatrain.models.loss import exponentiate
from megatrain.models.masks import Mask, by_blocks
from megatrain.models.strips import attend_in_chunks, suit_chunks
from megatrain.storage.caches import cache_folder
from megatrain.utils import hardware, torch_private
from megatrain.utils.seeds import derive_seed

Forward = Callable[..., Any]

_CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
_PRODUCTS = [
    torch.ops.aten.mm.default,
    torch.ops.aten.addmm.default,
    torch_private.SCALED_PRODUCT,
    torch.ops.megatrain.attend_by_rows.default,
    torch.ops.megatrain.delta_rule.default,
    torch.ops.megatrain.onednn_product.default,
    torch.ops.megatrain.grouped_product.default,
    torch.ops.higher_order.flex_attention,
    *torch_private.ATTENTION_KERNELS,
    *torch_private.TRACED_COLLECTIVES,
]
# A norm's gradients then come from the compiler's own kernels, and not from three small eager ones for each.
_ON_A_GPU: dict[str, Any] = {"triton.mix_order_reduction": False}
_products_kept = partial(create_selective_checkpoint_contexts, _PRODUCTS)


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """Return the layers of the model's outermost, longest `ModuleList` or `Sequential`, or else the model itself.

    An encoder-decoder that megatrain has built has the layers of both its stacks.
    """
    if stacks := vars(model).get("megatrain_stacks"):
        return [block for stack in stacks for block in blocks_of(stack)]
    level = [model]
    while level:
        if lists := [module for module in level if isinstance(module, nn.ModuleList | nn.Sequential)]:
            return [block for block in max(lists, key=len) if next(block.parameters(), None) is not None] or [model]
        level = [child for module in level for child in module.children()]
    return [model]


def hidden_matrices(model: nn.Module) -> set[str]:
    """Return the names of the trainable matrices in the blocks, apart from embeddings."""
    inside = {parameter for block in blocks_of(model) for parameter in block.parameters()}
    inside -= {module.weight for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)}
    return {
        name
        for name, parameter in model.named_parameters()
        if parameter in inside and parameter.requires_grad and len(getattr(parameter, "ds_shape", parameter.shape)) == 2
    }


class TunedBlock(Replacement, Block):
    """A block of the built-in model that is compiled, or recomputed in the backward pass, or both."""

    def __init__(self, block: Block, wrap: Callable[[Forward], Forward]) -> None:
        super().__init__(block)
        self._run = wrap(super().compute)

    def compute(self, x: Tensor, scope: Scope, cache: Cache | None, first_values: Tensor | None) -> tuple[Any, ...]:
        run = super().compute if isinstance(cache, KeyValueCache) else self._run  # a cache grows in many ways
        return run(x, scope, cache, first_values)


class _ChunkedAttention(Replacement, CoreAttention):
    """The core of a compiled block, on a processor where torch's flash kernel is slow in bf16."""

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Mask, dropout: float) -> Tensor:
        if self.training and mask is None and not dropout and suit_chunks(queries):
            return attend_in_chunks(queries, keys, values)
        return super().attend(queries, keys, values, mask, dropout)


def tune(
    model: nn.Module, compile: bool, recomputation: str = "none", fixed_shapes: bool = True, on_gpu: bool = False
) -> None:
    """Compile the model's blocks, or have them recomputed, or both.

    It wraps a block's computation and not its `__call__`, so that the engine's hooks stay outside. Blocks of one class
    share their compiled code, so the time to compile does not grow with depth.
    """
    if not compile and recomputation == "none":
        return
    settings = settings_of(model)
    dynamic = not fixed_shapes if settings else None  # None: once a shape has changed
    has_experts = any(isinstance(module, Mixture) for module in model.modules())

    def wrap(forward: Forward) -> Forward:
        if recomputation == "selective":  # inside the compiled code, where it steers what the graph keeps
            forward = _keeping_products(forward)
        if compile:
            forward = torch.compile(forward, dynamic=dynamic, options=_ON_A_GPU if on_gpu else None)
        if compile and has_experts:
            forward = torch_private.with_data_dependent_shapes(forward)
        if compile and settings and settings.delta_layers:  # both kinds of block count as one function
            forward = torch_private.with_twice_the_variants(forward)
        if recomputation == "full":
            forward = partial(checkpoint, forward, use_reentrant=False)
        return forward

    if compile and on_gpu and recomputation != "selective":
        _recompute_activation_functions(model)
    names = {module: name for name, module in model.named_modules()}
    for block in blocks_of(model):
        if settings and type(block) is Block:
            model.set_submodule(names[block], TunedBlock(block, wrap))
        else:  # the block keeps its class, since its owner's code may depend on that
            block.forward = wrap(block.forward)

    if compile and has_fused_loss(model):
        model.head.kernel = torch.compile(exponentiate, dynamic=dynamic)
        if fixed_shapes and on_gpu and _suits_flex_attention(model.settings) and model.substitutes.is_cacheable:
            model.training_mask = by_blocks
        if fixed_shapes and not on_gpu and recomputation != "selective" and hardware.has_slow_bf16_attention():
            for name, module in list(model.named_modules()):
                if isinstance(module, CoreAttention):
                    model.set_submodule(name, _ChunkedAttention(module))


def prepare_compiler(host: int) -> None:
    """Move torch's cache of compiled code from the temporary folder to one that a restarted job finds, and spare
    the compiler its trial builds.

    A job's hosts each have their own, since on a shared filesystem one may replace a file that another is reading.
    """
    if os.environ.get(_CACHE_VARIABLE) in (None, torch_private.default_compiler_cache()):  # torch sets it on import
        folder = cache_folder() / "compiled" / f"{derive_seed(hardware.fingerprint()):016x}" / f"host{host}"
        with suppress(OSError):  # a home that can't be written only costs time
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "writable").touch()
            os.environ[_CACHE_VARIABLE] = str(folder)
    torch_private.import_compiler()
    torch_private.trust_vector_instructions()


def _recompute_activation_functions(model: nn.Module) -> None:
    """Keep only the input of each feed-forward layer's activation function, which saves about a fifth of a block's.

    The backward pass reads that input anyway, so the output costs little more than to write it again.
    """
    for layer in model.modules():
        if isinstance(layer, FeedForward):
            layer.recomputes_activation = True


def _keeping_products(forward: Forward) -> Forward:
    def recomputing(*inputs: Any, **keywords: Any) -> Any:
        return checkpoint(forward, *inputs, use_reentrant=False, context_fn=_products_kept, **keywords)

    return recomputing


def _suits_flex_attention(settings: ModelSettings) -> bool:
    is_padded = settings.multi_latent_attention and settings.v_head_dim > settings.head_size
    return not (settings.attention_dropout or is_padded) and settings.head_size in (16, 32, 64, 128, 256)
