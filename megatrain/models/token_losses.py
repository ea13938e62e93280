"""Each token's cross-entropy, for a loss that weights them only afterwards. All the logits never exist at once."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from megatrain.models.loss import OutputLayer, expected_gradient, losses_and_gradients


@dataclass(frozen=True)
class TokenLosses:
    """A `Criterion` that gives the cross-entropy of each of these labels (N,), in fp32."""

    labels: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.labels.shape)

    def __call__(self, hidden: Tensor, layer: OutputLayer) -> Tensor:
        layer = replace(layer, z_loss=0.0)
        if not torch.is_grad_enabled():
            return losses_and_gradients(hidden, layer, self.labels, 1.0, None, False)[0][:, 0]
        return _TokenLosses.apply(hidden, layer.weight, self.labels, layer)


class _TokenLosses(torch.autograd.Function):
    """A row's own gradient can be scaled afterwards, so a frozen layer, as under LoRA, makes its logits once."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, layer: OutputLayer) -> Tensor:
        ctx.factor, ctx.layer = expected_gradient.get(), layer
        is_frozen = not ctx.needs_input_grad[1]
        ones = torch.ones(len(labels), 1, device=labels.device) if is_frozen else None
        losses, gradient, _ = losses_and_gradients(hidden, layer, labels, ctx.factor, ones, False)
        ctx.save_for_backward(gradient if is_frozen else hidden, labels)
        return losses[:, 0]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved, labels = ctx.saved_tensors
        weights = gradient[:, None] / ctx.factor
        if not ctx.needs_input_grad[1]:
            return (saved * weights).to(saved.dtype), None, None, None
        _, *gradients = losses_and_gradients(saved, ctx.layer, labels, ctx.factor, weights, True)
        return *gradients, None, None
