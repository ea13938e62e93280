"""Gradient norms that are exact and cheap.

One fp32 sum over a large tensor loses the fourth digit on a CPU. DeepSpeed avoids that with an fp64 copy of each
gradient. Short stretches summed in fp32, and then their norms in fp64, are as good and copy nothing.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

_STRETCH = 2**12


def condensed(tensor: Tensor) -> Tensor:
    """A short vector with the same norm."""
    if tensor.numel() <= _STRETCH:
        return tensor
    flat, whole = tensor.reshape(-1), tensor.numel() // _STRETCH * _STRETCH
    stretches = torch.linalg.vector_norm(flat[:whole].view(-1, _STRETCH), dim=1, dtype=torch.float32)
    return stretches if whole == len(flat) else torch.cat([stretches, flat[whole:]])


def norm_of(tensors: Sequence[Tensor]) -> float:
    return torch.cat([condensed(tensor).reshape(-1).float() for tensor in tensors]).cpu().double().norm().item()
