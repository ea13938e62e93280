"""Adam's moments in 16 bits: how they are encoded, and the noise that rounds them.

Rounding to the nearest number would lose every change below 0.2% in bf16, and with a beta2 of 0.999 the second moment
decays by 0.1%. So a moment is rounded up or down at random, and is right on average.
"""

import numpy as np
import torch
from torch import Tensor

from megatrain.utils.seeds import derive_seed

SQUARES = "exp_avg_sq"

# Checkpoints hold fp16 moments as they are held, so this can't change. It gives steps of 2e-10 and a limit of 256.
_FP16_SCALE = 256
_FP16_LARGEST = torch.finfo(torch.float16).max
_FP16_SMALLEST_NORMAL = torch.finfo(torch.float16).smallest_normal
_FP16_EPSILON = torch.finfo(torch.float16).eps
_EXPONENT_BITS = 0x7F800000
_LEVELS = 2**15  # of the noise
_GOLDEN_STEP = 20251  # odd, and the golden section of the levels, so that it visits them all, and evenly


class Noise:
    """A source of whole numbers below 2^15, which depend only on the step, a tensor's name and an element's index.

    All tensors read one cycle of those numbers, each from a place that is drawn anew at every step. An element's noise
    is then uniform and independent between steps, and reading it computes nothing.
    """

    def __init__(self, device: torch.device) -> None:
        self.step = 0
        self._cycle = torch.from_numpy((np.arange(_LEVELS) * _GOLDEN_STEP % _LEVELS).astype(np.int16)).to(device)

    def read(self, name: str, start: int, stop: int) -> Tensor:
        first = (derive_seed("rounding", self.step, name) + start) % _LEVELS
        if first + stop - start > len(self._cycle):
            self._cycle = self._cycle[:_LEVELS].repeat((stop - start) // _LEVELS + 2)
        return self._cycle[first : first + stop - start]


def decode_(kind: str, values: Tensor, dtype: torch.dtype) -> Tensor:
    """Turn an fp32 copy of what is held in `dtype` into the moment that it stands for."""
    if dtype == torch.float16:
        values.div_(_FP16_SCALE)
        if kind == SQUARES:
            values.mul_(values)
    return values


def encode_(kind: str, values: Tensor, dtype: torch.dtype) -> Tensor:
    """Undo `decode_`. fp16 has too few exponents for squared gradients, so it holds their roots."""
    if dtype == torch.float16:
        (values.sqrt_() if kind == SQUARES else values).mul_(_FP16_SCALE).clamp_(-_FP16_LARGEST, _FP16_LARGEST)
    return values


def round_(values: Tensor, dtype: torch.dtype, noise: Tensor) -> Tensor:
    """Move each fp32 value to one of its two neighbours in `dtype`, with odds that leave its mean as it is."""
    bits = values.view(torch.int32)
    if dtype == torch.bfloat16:  # which is the upper half of fp32
        bits.add_(noise, alpha=2**16 // _LEVELS).bitwise_and_(-(2**16))
        return values
    spacing = (bits & _EXPONENT_BITS).view(torch.float32).clamp_(min=_FP16_SMALLEST_NORMAL).mul_(_FP16_EPSILON)
    return values.div_(spacing).add_(noise, alpha=1 / _LEVELS).floor_().mul_(spacing).clamp_(max=_FP16_LARGEST)


def converted(kind: str, stored: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a checkpoint's moment in the type that this run holds it in."""
    if stored.dtype == dtype:
        return stored
    return encode_(kind, decode_(kind, stored.to(torch.float32, copy=True), stored.dtype), dtype).to(dtype)
