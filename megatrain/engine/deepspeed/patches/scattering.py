"""Averages ZeRO-3's gradients over the replicas on GPUs, in fp32.

DeepSpeed would widen, interleave and divide whole gradients, each in a pass of its own, and send them in fp32. But one
pass's gradients have only 16 bits. So each rank can send them as they are to their owner, which sums them in fp32.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megatrain.config.zero_defaults import MOST_THAT_EXCHANGE
from megatrain.engine.deepspeed import deepspeed
from megatrain.engine.deepspeed.patches import patch, patched
from megatrain.utils import torch_private


def scatter_without_copies(optimizer: Any) -> None:
    """Take over the reduction, unless the user's config has it in 16 bits or quantised."""
    if optimizer.communication_data_type != torch.float32 or optimizer.all2all_process_group is not None:
        return

    def scatter(parameters: Sequence[Any], sent_type: torch.dtype) -> list[Tensor]:
        for parameter in parameters:  # DeepSpeed frees too soon a gradient of which this rank owns nothing
            parameter.grad.record_stream(torch.cuda.current_stream())
        with patched(deepspeed.runtime.zero.stage3, "reduce_scatter_coalesced", own_means):
            return original(parameters, optimizer.dtype)  # to which it has nothing to cast

    original = patch(optimizer, "_DeepSpeedZeroOptimizer_Stage3__avg_scatter_grads", scatter)


def own_means(gradients: Sequence[Tensor], group: Any) -> list[Tensor]:
    """Return this rank's part of each gradient's mean over the group, in fp32. Zeros pad the last ranks' parts."""
    ranks, rank = deepspeed.comm.get_world_size(group), deepspeed.comm.get_rank(group)
    widths = [-(-gradient.numel() // ranks) for gradient in gradients]
    exchanges = ranks <= MOST_THAT_EXCHANGE and all(gradient.itemsize < 4 for gradient in gradients)
    rows = _row_for_each_rank(gradients, ranks, sum(widths), gradients[0].dtype if exchanges else torch.float32)
    if ranks == 1:
        means = rows[0].float()
    elif exchanges:
        received = torch.empty_like(rows)
        deepspeed.comm.all_to_all_single(received, rows, group=group)
        means = received.mean(0, dtype=torch.float32)
    else:
        deepspeed.comm.reduce_scatter_tensor(rows[rank], rows.view(-1), group=group)
        means = rows[rank].div_(ranks)
    return list(means.split(widths))


def _row_for_each_rank(gradients: Sequence[Tensor], ranks: int, width: int, dtype: torch.dtype) -> Tensor:
    flat = [gradient.reshape(-1) for gradient in gradients if gradient.numel()]
    if len(flat) == 1 and len(flat[0]) == ranks * width:
        return flat[0].view(ranks, width).to(dtype)
    rows = gradients[0].new_empty(ranks, width, dtype=dtype)
    if len({each.dtype for each in flat}) > 1:
        flat = [each.float() for each in flat]
    return torch_private.chunk_cat(flat, 0, ranks, out=rows) if flat else rows
