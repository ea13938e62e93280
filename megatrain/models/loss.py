"""Cross-entropy through the output layer, a chunk of rows at a time, so that all the logits never exist at once.

Each chunk's gradients are computed while its logits are at hand, so nothing is computed twice.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Kernel = Callable[[Tensor, Tensor], Tensor]

LOGITS_IN_A_CHUNK = {"cpu": 2**25, "cuda": 2**28}
_expected_gradient: ContextVar[float] = ContextVar("expected_gradient", default=1.0)


@contextmanager
def expecting_gradient(factor: float) -> Iterator[None]:
    """Announce what the loss will be multiplied by, fp16's loss scale included.

    The gradients are computed before the backward pass brings that factor, and without it fp16 would flush the small
    ones to zero. A wrong announcement costs only range: the backward pass corrects for it.
    """
    token = _expected_gradient.set(factor or 1.0)
    try:
        yield
    finally:
        _expected_gradient.reset(token)


def softmax_in_place(logits: Tensor, factors: Tensor) -> Tensor:
    """Overwrite each row with its softmax times its factor, and return the log of its normaliser."""
    values = logits.float()
    if torch.compiler.is_compiling():
        # The exponentials are computed twice, so that the fused kernel has nothing to store.
        normaliser = values.logsumexp(1, keepdim=True)
        logits.copy_((values - normaliser).exp() * factors)
        return normaliser
    top = values.amax(1, keepdim=True)
    total = values.sub_(top).exp_().sum(1, keepdim=True)
    logits.copy_(values.mul_(factors / total))
    return top + total.log()


def chunked_cross_entropy(hidden: Tensor, weight: Tensor, labels: Tensor, kernel: Kernel = softmax_in_place) -> Tensor:
    """The summed cross-entropy of `hidden @ weight.T`, in fp32. A label of -100 counts nothing."""
    if not len(hidden):
        return hidden.sum().float() + 0 * weight[0, 0]  # with gradients, which the other ranks will wait for
    most = max(1, LOGITS_IN_A_CHUNK.get(hidden.device.type, 2**25) // len(weight))
    chunks = -(-len(hidden) // most)
    rows = -(-len(hidden) // chunks)  # even chunks, so that one compiled kernel serves them all
    if torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad):
        return _ChunkedCrossEntropy.apply(hidden, weight, labels, rows, kernel)
    losses = [
        F.cross_entropy(F.linear(part, weight).float(), targets, reduction="sum")
        for part, targets in zip(hidden.split(rows), labels.split(rows), strict=True)
    ]
    return torch.stack(losses).sum()


class _ChunkedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, rows: int, kernel: Kernel) -> Tensor:
        ctx.factor = _expected_gradient.get()
        counted, labels = (labels >= 0)[:, None], labels.clamp(min=0)[:, None]
        factors = counted.float() * ctx.factor
        hidden_gradient = torch.empty_like(hidden)
        weight_gradient = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        buffer, losses = hidden.new_empty(rows, len(weight)), []
        for start in range(0, len(hidden), rows):
            chunk = slice(start, start + rows)
            logits = torch.mm(hidden[chunk], weight.T, out=buffer[: len(labels[chunk])])
            picked = logits.gather(1, labels[chunk])
            losses.append(kernel(logits, factors[chunk]) - picked)
            # The gradient is the softmax, less 1 at the label. That entry is made in fp32, to keep its digits.
            logits.scatter_(1, labels[chunk], (torch.expm1(-losses[-1]) * factors[chunk]).to(logits.dtype))
            torch.mm(logits, weight, out=hidden_gradient[chunk])
            if weight_gradient is not None:
                weight_gradient.addmm_(logits.T, hidden[chunk], beta=1 if start else 0)
        ctx.save_for_backward(hidden_gradient, weight_gradient)
        return torch.cat(losses).where(counted, 0).sum()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        correction = gradient / ctx.factor
        exact = gradient.is_cpu and correction.item() == 1  # on a GPU, asking would cost more than multiplying
        gradients = [saved if exact or saved is None else saved * correction for saved in ctx.saved_tensors]
        return *gradients, None, None, None
