"""Gradient norms that are exact and cheap.

One fp32 sum over a large tensor loses the fourth digit on a CPU. DeepSpeed avoids that with an fp64 copy of each
gradient. Summing short chunks in fp32, and then their norms in fp64, is as good and copies nothing.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from megatrain.utils import torch_private

_CHUNK = 2**12


def condensed(tensor: Tensor) -> Tensor:
    """Return a short vector with the same norm."""
    if tensor.numel() <= _CHUNK:
        return tensor
    flat = tensor.reshape(-1)
    whole = tensor.numel() // _CHUNK * _CHUNK
    norms = torch.linalg.vector_norm(flat[:whole].view(-1, _CHUNK), dim=1, dtype=torch.float32)
    return norms if whole == len(flat) else torch.cat([norms, flat[whole:]])


def squared_norm_of(tensors: Sequence[Tensor]) -> Tensor | float:
    """Return the sum of all the squares, without waiting for the device, unless that lacks fp64."""
    if not tensors:
        return 0.0
    if tensors[0].is_cuda:  # whose kernel sums in chunks too, and takes many tensors at once
        short = torch.stack(torch_private.foreach_norm(list(tensors), dtype=torch.float32))
    else:
        short = torch.cat([condensed(tensor).reshape(-1) for tensor in tensors])
    return (short.cpu() if short.is_mps else short).double().square().sum()
