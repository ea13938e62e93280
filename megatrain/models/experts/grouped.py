"""Applies each expert's linear layer to its own rows, as one grouped product.

The experts keep weights of their own, so that each is a matrix for Muon, LoRA and tensor parallelism. Shapes: E
experts, R rows, I features in and O out. Expert e has the rows from `ends[e - 1]` up to `ends[e]`.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatrain.models.layers import Linear
from megatrain.models.lora import Update
from megatrain.models.products import multiply

_ALIGNED_BYTES = 16
_GENERATIONS_WITH_A_KERNEL = (9, 10)  # by compute capability: the H100's and the B200's


def placed_ends(ends: Tensor, experts: Sequence[nn.Module]) -> Tensor:
    """Return the ends where the products read them: on a GPU if all have its grouped kernel, and else on the host.

    A loop over the experts would otherwise wait for them in each product, forward and backward.
    """
    if not ends.is_cuda:
        return ends
    matrices = [weight for expert in experts for weight in expert.parameters() if weight.dim() == 2]
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else matrices[0].dtype
    return ends if all(_has_grouped_kernel(ends.device, dtype, each.shape) for each in matrices) else ends.cpu()


def grouped_linear(rows: Tensor, layers: Sequence[Linear], ends: Tensor) -> Tensor:
    if torch.is_autocast_enabled(rows.device.type):
        rows = rows.to(torch.get_autocast_dtype(rows.device.type))
    output = grouped_product(rows, [layer.weight for layer in layers], ends, transposes=True)
    if biases := [bias for bias in [layer.added_bias() for layer in layers] if bias is not None]:
        # As a product, since the gradient of indexing is added up in no fixed order.
        is_before = torch.arange(len(rows), device=rows.device)[:, None] < F.pad(_beside(rows, ends), (1, 0))
        output = output + is_before.to(output.dtype).diff() @ torch.stack(biases)
    updates: list[Update | None] = [getattr(layer, "lora", None) for layer in layers]
    if present := [update for update in updates if update is not None]:
        first = present[0]
        rights = [torch.zeros_like(first.right) if update is None else update.right for update in updates]
        lefts = [torch.zeros_like(first.left) if update is None else update.left for update in updates]
        narrow = grouped_product(F.dropout(rows, first.dropout, first.training), rights, ends, transposes=True)
        output = output + grouped_product(narrow * first.scale, lefts, ends, transposes=True)
    return output


@torch.library.custom_op("megatrain::grouped_product", mutates_args=())
def grouped_product(rows: Tensor, weights: list[Tensor], ends: Tensor, transposes: bool) -> Tensor:
    """Multiply the rows (R, I) by their experts' weights, which are (O, I) if it `transposes` them.

    It is an operator, so that no stacked copy of the weights is kept for the backward pass.
    """
    rows = rows.contiguous()
    if _has_grouped_kernel(rows.device, rows.dtype, weights[0].shape):
        stacked = stacked_view(weights).to(rows.dtype)
        return F.grouped_mm(rows, stacked.mT if transposes else stacked, offs=_beside(rows, ends))
    output = _empty_output(rows, weights, ends, transposes)
    lengths = _lengths(ends)
    for own, weight, out in zip(rows.split(lengths), weights, output.split(lengths), strict=True):
        multiply(own, (weight.T if transposes else weight).to(rows.dtype), out=out)
    return output


@torch.library.custom_op("megatrain::grouped_weight_gradients", mutates_args=())
def _weight_gradients(gradient: Tensor, rows: Tensor, ends: Tensor) -> Tensor:
    """Return (E, O, I), given the gradient (R, O) of the output."""
    gradient, rows = gradient.contiguous(), rows.contiguous()
    if _has_grouped_kernel(rows.device, rows.dtype, gradient.shape[1:] + rows.shape[1:]):
        ends = _beside(rows, ends)
        is_idle = F.pad(ends, (1, 0)).diff() == 0  # the kernel need not write a product over no rows
        return F.grouped_mm(gradient.T, rows, offs=ends).masked_fill_(is_idle[:, None, None], 0)
    sums = _empty_gradients(gradient, rows, ends)
    lengths = _lengths(ends)
    for left, right, total in zip(gradient.T.split(lengths, dim=1), rows.split(lengths), sums, strict=True):
        multiply(left, right, out=total)
    return sums


def _has_grouped_kernel(device: torch.device, dtype: torch.dtype, features: Sequence[int]) -> bool:
    """Return whether `grouped_mm` is one kernel. Elsewhere it is a loop itself, and needs the weights in one tensor."""
    if device.type != "cuda" or dtype != torch.bfloat16:
        return False
    is_aligned = all(size * dtype.itemsize % _ALIGNED_BYTES == 0 for size in features)
    return is_aligned and torch.cuda.get_device_capability(device)[0] in _GENERATIONS_WITH_A_KERNEL


def _beside(rows: Tensor, ends: Tensor) -> Tensor:
    return ends.to(rows.device, non_blocking=True)


def stacked_view(weights: Sequence[Tensor]) -> Tensor:
    """Stack the weights, with no copy if they lie evenly spaced in one buffer, as ZeRO 1 and 2 keep them."""
    first = weights[0]
    steps = {later.storage_offset() - earlier.storage_offset() for earlier, later in pairwise(weights)}
    step = steps.pop() if len(steps) == 1 else 0
    is_aligned = first.data_ptr() % _ALIGNED_BYTES == step * first.itemsize % _ALIGNED_BYTES == 0
    buffers = {weight.untyped_storage().data_ptr() for weight in weights}
    if step > 0 and is_aligned and len(buffers) == 1 and all(weight.is_contiguous() for weight in weights):
        return first.as_strided((len(weights), *first.shape), (step, *first.stride()))
    return torch.stack(list(weights))


def _lengths(ends: Tensor) -> list[int]:
    return [stop - start for start, stop in pairwise([0, *ends.tolist()])]


@grouped_product.register_fake
def _empty_output(rows: Tensor, weights: list[Tensor], ends: Tensor, transposes: bool) -> Tensor:
    return rows.new_empty(rows.shape[0], weights[0].shape[0 if transposes else 1])


@_weight_gradients.register_fake
def _empty_gradients(gradient: Tensor, rows: Tensor, ends: Tensor) -> Tensor:
    return rows.new_empty(ends.shape[0], gradient.shape[1], rows.shape[1])


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    rows, weights, ends, _ = inputs
    ctx.trains = any(weight.requires_grad for weight in weights)
    ctx.save_for_backward(rows if ctx.trains else None, ends, *weights)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    rows, ends, *weights = ctx.saved_tensors
    of_weights = list(_weight_gradients(gradient, rows, ends).unbind()) if ctx.trains else [None] * len(weights)
    return grouped_product(gradient, weights, ends, transposes=False), of_weights, None, None


grouped_product.register_autograd(_backward, setup_context=_keep_inputs)
