"""A linear layer's three products in FP8, with the scales, casts and kernels of `torchao`.

Its own `Float8Linear` gives the same numbers. But that keeps a view of the weight, whose memory ZeRO-3 then can't free,
computes a frozen weight's gradient, and on a card takes only sizes that are multiples of 16.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torchao.float8 import Float8LinearConfig, GemmInputRole, LinearMMConfig, convert_to_float8_training
from torchao.float8.config import e4m3_dtype, e5m2_dtype
from torchao.float8.float8_scaling_utils import get_maybe_axiswise_dim, hp_tensor_to_float8_dynamic
from torchao.utils import is_MI300, is_MI350, is_sm_at_least_89

_ALIGNMENT = 16
_GRADIENT_TYPES = {"e4m3": e4m3_dtype, "hybrid": e5m2_dtype}
_INPUT, _WEIGHT, _GRADIENT = GemmInputRole.INPUT, GemmInputRole.WEIGHT, GemmInputRole.GRAD_OUTPUT


def is_native(device: torch.device) -> bool:
    """Return whether the device has FP8 products. Elsewhere the rounded factors are multiplied in fp32."""
    return device.type == "cuda" and bool(is_sm_at_least_89() or is_MI300() or is_MI350())


class Fp8Linear:
    """Does what `F.linear` does, in FP8. Each scale comes from the tensor at hand, so there is no state to save."""

    def __init__(self, format: str, recipe: str, emulates: bool) -> None:
        config = Float8LinearConfig.from_recipe_name(recipe)
        gradients = replace(config.cast_config_grad_output, target_dtype=_GRADIENT_TYPES[format])
        config = replace(
            config, cast_config_grad_output=gradients, cast_config_grad_output_for_grad_weight=None, emulate=emulates
        )
        # Converting a layer settles each product's options, and has torchao work around a fault in Triton's FP8 stores.
        layer = convert_to_float8_training(nn.Linear(_ALIGNMENT, _ALIGNMENT, device="meta"), config=config)
        self._configs = (layer.config, layer.linear_mm_config)

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if not x.numel():  # which has no largest value to scale by
            return F.linear(x, weight, bias)
        if torch.is_autocast_enabled(x.device.type):
            x, weight = (each.to(torch.get_autocast_dtype(x.device.type)) for each in (x, weight))
        output = _Products.apply(x.reshape(-1, x.shape[-1]), weight, *self._configs).view(*x.shape[:-1], len(weight))
        return output if bias is None else output + bias.to(output.dtype)


@torch.compiler.allow_in_graph
class _Products(torch.autograd.Function):
    """The output of rows times a weight, and its two gradients. Zeros pad the factors, and change no scale or sum."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, config: Float8LinearConfig, products: LinearMMConfig) -> Tensor:
        ctx.cast = cast = partial(_cast, config, products)
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight)
        product = cast(rows, _INPUT, along=-1).mm(cast(weight, _WEIGHT, along=-1).t())
        return _cropped(product, rows.shape[0], weight.shape[0])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = ctx.saved_tensors
        of_rows = of_weight = None
        if ctx.needs_input_grad[0]:
            product = ctx.cast(gradient, _GRADIENT, along=-1).mm(ctx.cast(weight, _WEIGHT, along=0))
            of_rows = _cropped(product, gradient.shape[0], weight.shape[1])
        if ctx.needs_input_grad[1]:
            product = ctx.cast(gradient, _GRADIENT, along=0).t().mm(ctx.cast(rows, _INPUT, along=0))
            of_weight = _cropped(product, *weight.shape)
        return of_rows, of_weight, None, None


def _cast(
    config: Float8LinearConfig, products: LinearMMConfig, matrix: Tensor, role: GemmInputRole, along: int
) -> Tensor:
    """Return a padded matrix in FP8, for a product that sums `along` this dimension."""
    below, beside = (-size % _ALIGNMENT for size in matrix.shape)
    if not statically_known_true(below + beside == 0):  # so that one graph serves all sizes
        matrix = F.pad(matrix, (0, beside, 0, below))
    own = config.cast_config_grad_output if role is _GRADIENT else config.cast_config_input
    return hp_tensor_to_float8_dynamic(
        matrix,
        own.target_dtype,
        products,
        gemm_input_role=role,
        scaling_granularity=own.scaling_granularity,
        axiswise_dim=get_maybe_axiswise_dim(along, own.scaling_granularity),
        round_scales_to_power_of_2=config.round_scales_to_power_of_2,
    )


def _cropped(product: Tensor, height: int, width: int) -> Tensor:
    """Remove the padding. The result is no view, since autograd would forbid changing that in place."""
    is_whole = statically_known_true(product.numel() == height * width)
    return product if is_whole else product[:height, :width].clone(memory_format=torch.contiguous_format)
