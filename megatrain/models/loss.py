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

Kernel = Callable[[Tensor, Tensor, Tensor], Tensor]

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


def loss_and_gradient(logits: Tensor, labels: Tensor, factor: Tensor) -> Tensor:
    """Return the summed loss, and overwrite `logits` with its gradient times `factor`. Negative labels count nothing."""
    counted, labels = (labels >= 0)[:, None], labels.clamp(min=0)[:, None]
    log_probabilities = logits.log_softmax(-1, dtype=torch.float32)
    loss = -(log_probabilities.gather(1, labels) * counted).sum()
    gradient = log_probabilities.exp_()
    if torch.compiler.is_compiling():  # a comparison fuses with its neighbours, where a scatter would not
        gradient = gradient - (torch.arange(logits.shape[1], device=logits.device) == labels).float()
    else:
        gradient.scatter_add_(1, labels, gradient.new_full(labels.shape, -1.0))
    torch.mul(gradient, counted * factor, out=logits)
    return loss


def chunked_cross_entropy(hidden: Tensor, weight: Tensor, labels: Tensor, kernel: Kernel = loss_and_gradient) -> Tensor:
    """The summed cross-entropy of `hidden @ weight.T`, in fp32."""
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
        factor = torch.full((), ctx.factor, dtype=torch.float32, device=hidden.device)
        hidden_gradient = torch.empty_like(hidden)
        weight_gradient = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        buffer, losses = hidden.new_empty(rows, len(weight)), []
        for start in range(0, len(hidden), rows):
            part = hidden[start : start + rows]
            logits = torch.mm(part, weight.T, out=buffer[: len(part)])
            losses.append(kernel(logits, labels[start : start + rows], factor))
            torch.mm(logits, weight, out=hidden_gradient[start : start + rows])
            if weight_gradient is not None:
                weight_gradient.addmm_(logits.T, part, beta=1 if start else 0)
        ctx.save_for_backward(hidden_gradient, weight_gradient)
        return torch.stack(losses).sum()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        correction = gradient / ctx.factor
        exact = gradient.is_cpu and correction.item() == 1  # on a GPU, asking would cost more than multiplying
        gradients = [saved if exact or saved is None else saved * correction for saved in ctx.saved_tensors]
        return *gradients, None, None, None
