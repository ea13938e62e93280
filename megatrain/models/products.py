"""fp32 matrix products by oneDNN, on the processors where torch's usual library, MKL, runs at half the speed."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatrain.utils import hardware, torch_private

_HAS_SLOW_MKL = hardware.has_slow_mkl()
_LEAST_WEIGHTS = 2**17  # a smaller product is over before oneDNN has set up its kernel
_IN_THE_CACHE = 2**21  # numbers
_LEAST_WIDTH = 1024


def suits_onednn(weight: Tensor) -> bool:
    is_fp32 = weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return _HAS_SLOW_MKL and weight.is_cpu and is_fp32 and weight.numel() >= _LEAST_WEIGHTS


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Do what `F.linear` does, by the faster library."""
    if suits_onednn(weight):
        output = onednn_product(x.reshape(-1, x.shape[-1]), weight.T).view(*x.shape[:-1], len(weight))
    elif x.is_cpu and torch.compiler.is_compiling():  # the next kernel adds the bias; addmm would copy it to each row
        output = F.linear(x, weight)
    else:
        return F.linear(x, weight, bias)
    return output if bias is None else output + bias


def multiply(left: Tensor, right: Tensor, out: Tensor, adds: bool = False) -> Tensor:
    """Write a product to `out`, or add it. oneDNN returns new tensors, so it makes a part of a large one at a time."""
    if not (suits_onednn(left) and suits_onednn(right)):
        return out.addmm_(left, right, beta=int(adds))
    write = Tensor.add_ if adds else Tensor.copy_
    step = max(_LEAST_WIDTH, _IN_THE_CACHE // min(out.shape))
    for start in range(0, max(out.shape), step):
        part = slice(start, start + step)
        if out.shape[0] > out.shape[1]:
            write(out[part], onednn_product(left[part], right))
        else:
            write(out[:, part], onednn_product(left, right[:, part]))
    return out


@torch.library.custom_op("megatrain::onednn_product", mutates_args=())
def onednn_product(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right`. oneDNN copies a transposed left factor, so a large one goes on the right."""
    if not (left.numel() and right.numel()):
        return left @ right
    left, right = _dense(left), _dense(right)
    if left.is_contiguous() or left.numel() <= right.numel():
        return torch_private.onednn_linear(left, right.T)
    return torch_private.onednn_linear(right.T, left).T.contiguous()


def _dense(x: Tensor) -> Tensor:
    """Close the gaps of a slice, for which oneDNN has only its reference kernel, hundreds of times slower."""
    return x.T.contiguous().T if x.stride(0) == 1 else x.contiguous()


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
    left, right = ctx.saved_tensors
    of_left = onednn_product(gradient, right.T) if ctx.needs_input_grad[0] else None
    return of_left, onednn_product(gradient.T, left).T if ctx.needs_input_grad[1] else None


onednn_product.register_fake(lambda left, right: left.new_empty(left.shape[0], right.shape[1]))
onednn_product.register_autograd(_backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
