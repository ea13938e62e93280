"""Patches of how ZeRO-3 on GPUs averages and joins its gradients, and gathers its small weights."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from megatrain.config.zero_defaults import MOST_THAT_EXCHANGE
from megatrain.distributed.ranks import Ranks
from megatrain.engine.deepspeed import deepspeed
from megatrain.engine.deepspeed.patches import patch, patched
from megatrain.utils import torch_private


def spare_copies(optimizer: Any, replicas: Ranks) -> None:
    _scatter_without_copies(optimizer)
    _reduce_small_gradients_last(optimizer)
    _step_on_the_sums_in_place(optimizer)
    _gather_small_weights_at_once(optimizer, replicas)


def _scatter_without_copies(optimizer: Any) -> None:
    """Take over the reduction, unless the user's config has it in 16 bits or quantised.

    DeepSpeed would widen, interleave and divide whole gradients, each in a pass of its own, and send them in fp32. But
    one pass's gradients have only 16 bits. So a rank can send them as they are to their owner, which sums them in fp32.
    """
    is_ours = optimizer.communication_data_type == torch.float32 and optimizer.all2all_process_group is None

    def scatter(parameters: Sequence[Any], sent_type: torch.dtype) -> list[Tensor]:
        for parameter in parameters:  # DeepSpeed frees too soon a gradient of which this rank owns nothing
            parameter.grad.record_stream(torch.cuda.current_stream())
        if not is_ours:
            return original(parameters, sent_type)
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


def _reduce_small_gradients_last(optimizer: Any) -> None:
    """Hold back those of norms and biases until a pass ends. A matrix that shared their bucket would be copied."""
    waiting: dict[Tensor, None] = {}

    def on_gradient(parameter: Any) -> None:
        if parameter.ds_persist and len(parameter.ds_shape) < 2:
            waiting[parameter] = None
        else:
            reduce(parameter)

    def on_end_of_pass() -> None:
        for parameter in waiting:
            reduce(parameter)
        waiting.clear()
        end_pass()

    reduce = patch(optimizer, "reduce_independent_p_g_buckets_and_remove_grads", on_gradient)
    end_pass = patch(optimizer, "independent_gradient_partition_epilogue", on_end_of_pass)


def _step_on_the_sums_in_place(optimizer: Any) -> None:
    """Spare the step its copy of up to a billion gradients. They already lie in order in one buffer."""

    def joined(parts: Sequence[Tensor]) -> Tensor:
        first, size = parts[0], sum(part.numel() for part in parts)
        starts = accumulate((part.nbytes for part in parts), initial=first.data_ptr())
        if all(part.data_ptr() == start for part, start in zip(parts, starts, strict=False)):
            return first.as_strided([size], [1])
        return flatten(parts)

    flatten = patch(optimizer, "flatten", joined)


def _gather_small_weights_at_once(optimizer: Any, replicas: Ranks) -> None:
    """Gather in one collective the norms and biases that stay whole between steps. DeepSpeed has one for each."""
    weights = optimizer.persistent_parameters
    if replicas.size == 1 or {each.ds_tensor.dtype for each in weights} != {optimizer.dtype}:
        return
    status = deepspeed.runtime.zero.partition_parameters.ZeroParamStatus

    @torch.no_grad()
    def gather() -> None:
        widths = [each.ds_tensor.numel() for each in weights]
        rows = weights[0].ds_tensor.new_empty(replicas.size, sum(widths))
        own = torch.cat([each.ds_tensor for each in weights], out=rows[replicas.rank])
        deepspeed.comm.all_gather_into_tensor(rows.view(-1), own, group=replicas.group)
        wholes = [rows.new_empty(replicas.size, width) for width in widths]
        torch.split_with_sizes_copy(rows, widths, dim=1, out=wholes)
        for weight, whole in zip(weights, wholes, strict=True):
            weight.data = whole.view(-1)[: weight.ds_numel].view(weight.ds_shape)
            weight.ds_status = status.AVAILABLE

    def end_step(*arguments: Any) -> None:
        gather()
        original(*arguments)  # which finds them whole

    original = patch(optimizer, "_post_step", end_step)
