"""Patches of how ZeRO adds up and reduces gradients."""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from megatrain.distributed.ranks import Ranks
from megatrain.engine.deepspeed.patches import patch
from megatrain.engine.deepspeed.zero import Stage12Optimizer
from megatrain.errors import InputError

_IN_A_CORES_CACHE = 2**18  # numbers


def sum_without_averaging(optimizer: Any) -> None:
    """Make ZeRO 1 or 2 leave the replicas' sum. It would divide each gradient in 16 bits, before it widens it."""
    patch(optimizer, "gradient_average", False)


def free_summed_gradients(optimizer: Any) -> None:
    """Have ZeRO-2 drop a 16-bit gradient once it is in its fp32 sum. It would hold any that overfills a bucket."""

    def copy_and_free(parameter: Tensor, *group: int) -> None:
        copy(parameter, *group)
        parameter.grad = None

    if optimizer.partition_gradients and not optimizer.cpu_offload:
        copy = patch(optimizer, "copy_grads_in_partition", copy_and_free)


def skip_needless_copies(optimizer: Any, ranks: int) -> None:
    """Spare ZeRO 1 and 2 the copies that change no value. On a CPU each is a pass over the whole model.

    Call it before the optimizer's first step.
    """
    if not isinstance(optimizer, Stage12Optimizer) or optimizer.cpu_offload:
        return
    if optimizer.single_partition_of_fp32_groups[0].is_cpu:
        patch(optimizer, "flatten", _flatten)
        patch(optimizer, "_add_to_grad_partition_buffer", _add_in_slices)
        if ranks == 1 and optimizer.partition_gradients and optimizer.dtype != torch.float32:
            _LoneSums(optimizer)
    if optimizer.dtype != torch.float32:
        return
    if ranks == 1:
        patch(optimizer, "buffered_reduce_fallback", lambda *arguments, **keywords: None)
    # In fp32 a rank's part of the weights is its own master. torch skips a copy of a tensor to itself.
    for group, master in enumerate(optimizer.single_partition_of_fp32_groups):
        rank = torch.distributed.get_rank(optimizer.real_dp_process_group[group])
        master.data = optimizer.parallel_partitioned_bit16_groups[group][rank].data
    optimizer._link_all_hp_params()


def _flatten(tensors: Sequence[Tensor]) -> Tensor:
    """Concatenate as `torch.cat` does, which would use only one thread."""
    sizes = [tensor.numel() for tensor in tensors]
    flat = tensors[0].new_empty(sum(sizes))
    for part, tensor in zip(flat.split(sizes), tensors, strict=True):
        part.view(tensor.shape).copy_(tensor)
    return flat


def _add_in_slices(total: Tensor | None, gradient: Tensor) -> None:
    """Add a gradient to its fp32 sum. A CPU widens it first, and only a slice's copy stays in the cache."""
    if total is not None:
        for own, part in zip(total.split(_IN_A_CORES_CACHE), gradient.split(_IN_A_CORES_CACHE), strict=True):
            own.add_(part)


class _LoneSums:
    """Has ZeRO-2 on a lone rank, which has nothing to send, put each 16-bit gradient straight into its fp32 sum.

    The sums stay from step to step, and a first pass overwrites them. DeepSpeed would fill a new buffer with zeros,
    for which a CPU's heap grows whenever something small has settled where the old one lay.
    """

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._stale: dict[Tensor, int] = {}  # the parameters whose sums are still the last step's, with their groups
        self._sums = cache(patch(optimizer, "_build_compact_grad_partition_buffer", self._begin_sums))
        self._end_pass = patch(optimizer, "independent_gradient_partition_epilogue", self._on_end_of_pass)
        patch(optimizer, "reduce_independent_p_g_buckets_and_remove_grads", self._on_gradient)
        patch(optimizer, "_release_preflattened_grad_buffers", lambda group=None: None)

    def _begin_sums(self, group: int) -> Any:
        self._stale |= {each: group for each in self._optimizer.params_in_partition[group] if each.numel()}
        return self._sums(group)

    def _on_gradient(self, parameter: Tensor, group: int) -> None:
        if parameter.grad is None or not parameter.numel() or not getattr(parameter, "ds_grad_is_ready", True):
            return
        total = self._sum_of(parameter, group)
        if self._stale.pop(parameter, None) is None:
            _add_in_slices(total, parameter.grad.reshape(-1))
        else:
            total.copy_(parameter.grad.reshape(-1))
        parameter.grad = None

    def _on_end_of_pass(self) -> None:
        self._end_pass()
        while self._stale:
            self._sum_of(*self._stale.popitem()).zero_()

    def _sum_of(self, parameter: Tensor, group: int) -> Tensor:
        number = self._optimizer.get_param_id(parameter)
        return self._optimizer._get_compact_grad_partition_slice(group, 0, number, parameter.numel())


def fill_missing_gradients(optimizer: Any, parameters: Iterable[nn.Parameter]) -> None:
    """Give zeros to the parameters that got no gradient on this rank, before ZeRO-1's single reduction.

    ZeRO reduces the gradients that a rank has. If a model branches on its data, it would add one rank's gradient of
    one parameter to another rank's of another, and notice nothing.
    """
    for parameter in parameters:
        if optimizer.get_gradient_for_reduction(parameter) is not None:
            continue
        if optimizer.use_grad_accum_attribute:
            vars(parameter)["grad_accum"] = torch.zeros_like(parameter, dtype=optimizer.gradient_accumulation_dtype)
        else:
            parameter.grad = torch.zeros_like(parameter)


class ReductionOrder:
    """Hands each layer's gradients to ZeRO 2 or 3 in a fixed order.

    These stages reduce gradients in the order in which they come, which differs between ranks for an LSTM over packed
    sequences, or a model that branches on its data. A fixed order of the layers too would hold back the whole gradient
    whenever one was idle, so their order is only checked.
    """

    def __init__(self, optimizer: Any, model: nn.Module, names: Mapping[nn.Parameter, str], ranks: Ranks) -> None:
        """Take over the optimizer's reductions. Only the parameters in `names` are ordered."""
        self._names = names
        self._ranks = ranks
        self._layer_of: dict[nn.Parameter, list[nn.Parameter]] = {}
        for module in model.modules():
            own = [each for each in module.parameters(recurse=False) if each in names and each not in self._layer_of]
            self._layer_of |= dict.fromkeys(own, own)
        self._waiting: dict[nn.Parameter, tuple[Any, ...]] = {}
        self._checksum = 0
        self._reduce = patch(optimizer, "reduce_ready_partitions_and_remove_grads", self._on_gradient)
        self._end_pass = patch(optimizer, "overlapping_partition_gradients_reduce_epilogue", self._on_end_of_pass)

    def take_checksums(self) -> list[float]:
        """Return what stands for this rank's order since the last call. `check` takes their sums over the ranks."""
        checksum = self._checksum % 2**18  # so small that the sums are exact
        self._checksum = 0
        return [checksum, checksum**2]

    def check(self, sums: Sequence[float]) -> None:
        """Raise if the ranks reduced in different orders."""
        total, squares = map(round, sums)
        if total**2 != self._ranks.size * squares:  # their variance is not 0
            raise InputError(
                "the ranks used different layers in a pass, whose gradients ZeRO 2 and 3 would mix up; use "
                "--zero-stage 1, or have every pass use the same layers in the same order"
            )

    def _on_gradient(self, parameter: nn.Parameter, *more: Any) -> None:
        if parameter not in self._layer_of:
            self._reduce(parameter, *more)
            return
        self._waiting[parameter] = more
        if all(each in self._waiting for each in self._layer_of[parameter]):
            self._hand_over(self._layer_of[parameter])

    def _on_end_of_pass(self) -> None:
        self._hand_over([each for each in self._layer_of if each in self._waiting])
        self._end_pass()

    def _hand_over(self, parameters: Iterable[nn.Parameter]) -> None:
        for parameter in parameters:
            self._checksum = zlib.crc32(self._names[parameter].encode(), self._checksum)
            self._reduce(parameter, *self._waiting.pop(parameter))
