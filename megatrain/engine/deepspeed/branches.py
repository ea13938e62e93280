"""For a model whose ranks may get other gradients, or in another order. A model that branches on its data does, and
so does an LSTM over packed sequences.

ZeRO reduces the gradients that a rank has, in the order in which they came. It would add one rank's gradient of one
parameter to another rank's of another, and notice nothing.
"""

import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from megatrain.distributed.ranks import Ranks
from megatrain.errors import InputError


def fill_missing_gradients(optimizer: Any, parameters: Iterable[nn.Parameter]) -> None:
    """For stage 1, which reduces once."""
    if hasattr(optimizer, "fp32_groups_has_gradients"):  # for bf16: it reduces all, but measures only the rank's own
        optimizer.fp32_groups_has_gradients = [[True] * len(group) for group in optimizer.fp32_groups_has_gradients]
        return
    for parameter in parameters:
        if optimizer.get_gradient_for_reduction(parameter) is not None:
            continue
        if optimizer.use_grad_accum_attribute:
            vars(parameter)["grad_accum"] = torch.zeros_like(parameter, dtype=optimizer.gradient_accumulation_dtype)
        else:
            parameter.grad = torch.zeros_like(parameter)


class ReductionOrder:
    """For stages 2 and 3, which reduce during each pass. It hands them each layer's gradients in a fixed order.

    A fixed order of the layers would hold back the whole gradient whenever one was idle, so theirs is only checked.
    """

    def __init__(self, optimizer: Any, model: nn.Module, names: Mapping[nn.Parameter, str], ranks: Ranks) -> None:
        """Only the parameters in `names` are ordered."""
        self._names, self._ranks = names, ranks
        self._layer_of: dict[nn.Parameter, list[nn.Parameter]] = {}
        for module in model.modules():
            own = [each for each in module.parameters(recurse=False) if each in names and each not in self._layer_of]
            self._layer_of |= dict.fromkeys(own, own)
        self._waiting: dict[nn.Parameter, tuple[Any, ...]] = {}
        self._checksum = 0
        self._reduce = optimizer.reduce_ready_partitions_and_remove_grads
        self._end_pass = optimizer.overlapping_partition_gradients_reduce_epilogue
        optimizer.reduce_ready_partitions_and_remove_grads = self._on_gradient
        optimizer.overlapping_partition_gradients_reduce_epilogue = self._on_end_of_pass

    def check(self) -> None:
        """After an iteration's passes. If the ranks reduced in other orders, all raise."""
        checksum = self._checksum % 2**18  # so small that the sums below are exact
        self._checksum = 0
        total, squares = map(round, self._ranks.sum([checksum, checksum**2]))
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
