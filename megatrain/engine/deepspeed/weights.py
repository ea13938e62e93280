"""ZeRO-3 for the weights alone, in a bitwise run, which sums its gradients and keeps its masters itself."""

from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from megatrain.engine.deepspeed import deepspeed
from megatrain.engine.deepspeed.patches import start_up
from megatrain.engine.deepspeed.topology import mpu_of
from megatrain.engine.deepspeed.zero import gather_blocks_whole
from megatrain.parallel.placement import Placement
from megatrain.utils import torch_private

_Place = tuple[Tensor, torch.Size, tuple[int, ...], int]  # in a parameter: a shape, strides and an offset


class Stage3Weights:
    def __init__(self, objective: nn.Module, model: nn.Module, placement: Placement, config: dict[str, Any]) -> None:
        self._model = model
        self._cleanup = ExitStack()
        for hook in gather_blocks_whole(model):
            self._cleanup.enter_context(hook)
        self._cleanup.enter_context(start_up.declaring_splits(objective, model, placement))
        engine, *_ = deepspeed.initialize(model=objective, config=config, mpu=mpu_of(placement.mesh))
        self._cleanup.callback(engine.destroy)
        self._zero = engine.optimizer  # with no optimizer, it only gathers and frees the weights

    def run_of(self, parameter: Any) -> Tensor:
        return parameter.ds_tensor.data

    def in_forward_pass(self) -> AbstractContextManager[Any]:
        """Have autograd keep a weight's place, and not its gathered values.

        DeepSpeed's own linear layer would do that too, but its backward pass rounds otherwise than torch's.
        """
        return torch.autograd.graph.saved_tensors_hooks(_packed, _unpacked)

    def end_backward_pass(self) -> None:
        self._zero.release_backward_leftovers()

    def refresh(self) -> None:
        self._zero.partition_all_parameters()
        parameter: Any
        for parameter in self._model.parameters():
            parameter.ds_secondary_tensor = None  # hpZ's copy
        if persistent := self._zero.persistent_parameters:
            persistent[0].all_gather(persistent)

    def close(self) -> None:
        self._cleanup.close()


def _packed(tensor: Tensor) -> Tensor | _Place:
    base = torch_private.base_of(tensor)
    if not hasattr(base, "ds_tensor"):
        return tensor.detach()
    return base, tensor.shape, tensor.stride(), int(tensor.storage_offset() - base.storage_offset())


def _unpacked(kept: Tensor | _Place) -> Tensor:
    if isinstance(kept, Tensor):
        return kept
    parameter, shape, strides, offset = kept
    return parameter.data.as_strided(shape, strides, parameter.storage_offset() + offset)
