"""Patches of how DeepSpeed's optimizers measure the gradient, and look for an overflow in it."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from megatrain.engine.deepspeed import deepspeed
from megatrain.engine.deepspeed.patches import patch, patched
from megatrain.engine.deepspeed.zero import (
    BF16Optimizer,
    MixedPrecisionOptimizer,
    Stage3Optimizer,
    Stage12Optimizer,
    refresh_working_copies,
)
from megatrain.engine.norms import condensed
from megatrain.utils import torch_private


def skip_gradient_norm(optimizer: Any) -> None:
    """Spare an optimizer its norm and its check for an overflow, where the engine measures the shards itself.

    Each is a pass over the gradient, and makes the host wait for a GPU. An overflow shows in the engine's norm.
    """
    if isinstance(optimizer, MixedPrecisionOptimizer):
        patch(optimizer, "step", partial(_step_unchecked, optimizer))
    elif isinstance(optimizer, BF16Optimizer):
        patch(optimizer, "get_grads_for_norm", lambda: ([], {}))
        patch(optimizer, "has_moe_layers", False)
        no_norm = patched(deepspeed.runtime.bf16_optimizer, "get_global_norm_of_tensors", lambda **unused: 0.0)
        patch(optimizer, "step", no_norm(optimizer.step))
    elif isinstance(optimizer, Stage12Optimizer):
        patch(optimizer, "check_grad_overflow", False)
        patch(optimizer, "compute_grad_norm", False)
    elif isinstance(optimizer, Stage3Optimizer):
        patch(optimizer, "check_overflow", lambda: None)
        patch(optimizer, "_get_norm_groups", lambda: [torch.zeros(())])
        patch(optimizer, "unscale_and_clip_grads", lambda group, norm: None)  # it would multiply by 1


def _step_unchecked(optimizer: Any) -> None:
    """Take stage 0's step in 16 bits. DeepSpeed's own waits for the GPU once for each tensor."""
    for halves, masters in zip(optimizer.fp16_groups, optimizer.fp32_groups, strict=True):
        for master, gradient in zip(masters, _in_fp32([half.grad for half in halves]), strict=True):
            master.grad = gradient
    optimizer.optimizer.step()
    optimizer.optimizer.zero_grad()
    refresh_working_copies(optimizer, stage=0)


def _in_fp32(gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Widen those that are narrow, with a few kernels for all."""
    wide = {
        each: torch.empty_like(each, dtype=torch.float32)
        for each in gradients
        if each is not None and each.itemsize < 4
    }
    if wide:
        torch_private.foreach_copy_(list(wide.values()), list(wide))
    return [None if each is None else wide.get(each, each) for each in gradients]


def correct_gradient_norm(optimizer: Any) -> None:
    """Make a ZeRO optimizer measure condensed gradients, and count each part of a split model once.

    The optimizer still decides which gradients count, and over which ranks.
    """
    if isinstance(optimizer, Stage12Optimizer):  # it has the norm of all ranks' experts, and would average it
        patch(optimizer, "_average_expert_grad_norms", lambda norms: None)
        if not optimizer.cpu_offload:  # an overflow shows in the norm, without two more passes over the gradient
            patch(optimizer, "check_grad_overflow", False)
    else:  # stage 3 counts copies too, if this group lies among the replicas
        patch(optimizer, "model_parallel_group", None)

    def measure_condensed(gradients: Sequence[Tensor], *arguments: Any, **keywords: Any) -> Tensor:
        short = [tensor if getattr(tensor, "_zero_padding", False) else condensed(tensor) for tensor in gradients]
        return measure(short, *arguments, **keywords)

    measure = patch(optimizer, "get_grad_norm_direct", measure_condensed)
