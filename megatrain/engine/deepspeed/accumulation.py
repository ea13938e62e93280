"""Adds up gradients in fp32 at ZeRO stage 0, where DeepSpeed leaves that to torch, in the weights' own type.

A sum in bf16 has 8 bits, so from about the 256th pass on it no longer grows.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor


@contextmanager
def accumulating_in_fp32(parameters: Iterable[Tensor]) -> Iterator[None]:
    """After the block, each parameter holds the fp32 sum of its gradients, for DeepSpeed to reduce."""
    sums: dict[Tensor, Tensor] = {}

    def take(parameter: Tensor) -> None:
        if parameter.grad is None:
            return
        if parameter in sums:
            sums[parameter].add_(parameter.grad)
        else:
            sums[parameter] = parameter.grad.to_dense().float()
        parameter.grad = None

    narrow = [parameter for parameter in parameters if parameter.dtype != torch.float32]
    with ExitStack() as hooks:
        for parameter in narrow:
            hooks.enter_context(parameter.register_post_accumulate_grad_hook(take))
        yield
    # Those without one get zeros, since DeepSpeed reduces by type and another rank may have had one.
    for parameter in narrow:
        parameter.grad = torch.empty_like(parameter)  # torch checks the type of a new gradient, but not of its data
        parameter.grad.data = sums.pop(parameter) if parameter in sums else torch.zeros_like(parameter).float()
