"""Sums of losses and metrics that no order of addition can change.

A number is written in digits of 30 bits, over all of fp32's range. fp64 adds millions of such digits without rounding.
"""

import math
from collections.abc import Iterable, Iterator
from itertools import islice

import torch
from torch import Tensor

_BASE = 2.0**30
_PLACES = [_BASE**power for power in range(4, -6, -1)]

DIGITS = len(_PLACES)


def summed_digits(values: Iterable[Tensor | float]) -> Tensor:
    """Return the sums of the values' digits, without waiting for the device, unless that lacks fp64."""
    tensors = [each if isinstance(each, Tensor) else torch.tensor(each, dtype=torch.float64) for each in values]
    if not tensors:
        return torch.zeros(DIGITS, dtype=torch.float64)
    stacked = torch.stack([each.reshape(()).to(tensors[0].device) for each in tensors])
    stacked = (stacked.cpu() if stacked.is_mps else stacked).double()
    places = torch.tensor(_PLACES, dtype=torch.float64).to(stacked.device, non_blocking=True)
    digits = stacked[:, None].div(places, rounding_mode="trunc")
    digits[:, 1:].fmod_(_BASE).nan_to_num_(0)  # the first digit alone keeps an infinity or a NaN
    return digits.sum(0)


def next_number(digits: Iterator[float]) -> float:
    """Take one number's summed digits, and return it."""
    return math.fsum(digit * place for digit, place in zip(islice(digits, DIGITS), _PLACES, strict=True))
