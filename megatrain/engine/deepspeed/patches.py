"""Spares ZeRO 1 and 2 the copies that change no value. On a CPU each is a pass over the whole model."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megatrain.engine.deepspeed.startup import deepspeed


def configure(zero: dict[str, Any], precision: str, device: torch.device, ranks: int) -> None:
    """Fill in what the user's "zero_optimization" leaves open."""
    if zero["stage"] not in (1, 2):
        return
    if device.type == "cpu" or ranks == 1:
        zero.setdefault("reduce_scatter", False)  # gloo would all-reduce all the same, in a copy of the bucket
    if ranks == 1 and precision == "fp32" and "offload_optimizer" not in zero:
        zero.setdefault("contiguous_gradients", False)  # the buckets serve only to communicate


def spare_copies(optimizer: Any, ranks: int) -> None:
    """`optimizer` is the DeepSpeed engine's, before its first step."""
    if not isinstance(optimizer, deepspeed.runtime.zero.stage_1_and_2.DeepSpeedZeroOptimizer) or optimizer.cpu_offload:
        return
    if optimizer.single_partition_of_fp32_groups[0].is_cpu:
        optimizer.flatten = _flatten
    if optimizer.dtype != torch.float32:
        return
    if ranks == 1:
        optimizer.buffered_reduce_fallback = lambda *arguments, **keywords: None
    # In fp32 a rank's part of the weights is its own master. torch skips a copy of a tensor to itself.
    for group, master in enumerate(optimizer.single_partition_of_fp32_groups):
        rank = torch.distributed.get_rank(optimizer.real_dp_process_group[group])
        master.data = optimizer.parallel_partitioned_bit16_groups[group][rank].data
    optimizer._link_all_hp_params()


def _flatten(tensors: Sequence[Tensor]) -> Tensor:
    """As `torch.cat`, which would use one thread."""
    sizes = [tensor.numel() for tensor in tensors]
    flat = tensors[0].new_empty(sum(sizes))
    for part, tensor in zip(flat.split(sizes), tensors, strict=True):
        part.view(tensor.shape).copy_(tensor)
    return flat
