"""Finds, inside each of DeepSpeed's optimizers, the run of each parameter that this rank holds in fp32."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from megatrain.distributed.ranks import Ranks
from megatrain.utils import torch_private


@dataclass(frozen=True)
class Shard:
    """Elements `start` to `start + length` of a parameter, which lie at `offset` in `master`."""

    name: str
    shape: tuple[int, ...]
    start: int
    length: int
    master: Tensor
    offset: int
    replicated: bool  # every rank holds the same
    trainable: bool

    @property
    def values(self) -> Tensor:
        return self.within(self.master)

    @property
    def gradient(self) -> Tensor:
        """The whole master's, during a step."""
        assert self.master.grad is not None
        return self.master.grad

    def within(self, flat: Tensor) -> Tensor:
        """This shard's part of the master, or of a tensor laid out as the master is."""
        return flat.detach().view(-1)[self.offset : self.offset + self.length]


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    """The whole shape, even of a parameter that ZeRO-3 has emptied."""
    return tuple(getattr(tensor, "ds_shape", tensor.shape))


def whole_shards(parameters: Mapping[str, nn.Parameter]) -> list[Shard]:
    """Of parameters that every rank holds, and that are their own masters."""
    return find_shards(parameters, None, 0, Ranks())


def find_shards(parameters: Mapping[str, nn.Parameter], optimizer: Any, stage: int, ranks: Ranks) -> list[Shard]:
    """`optimizer` is the DeepSpeed engine's."""
    masters: dict[Tensor, Tensor] = {}
    if stage == 0 and hasattr(optimizer, "fp32_groups"):
        for halves, singles in zip(optimizer.fp16_groups, optimizer.fp32_groups, strict=True):
            masters |= dict(zip(halves, singles, strict=True))

    shards = []
    parameter: Any
    for name, parameter in parameters.items():
        shape, trainable = shape_of(parameter), parameter.requires_grad
        start, length, master, offset = 0, math.prod(shape), masters.get(parameter, parameter), 0
        if stage == 3:
            width = parameter.partition_numel()  # the last ranks' are padded
            start, master = ranks.rank * width, parameter.ds_tensor
            length = min(width, length - start)
            if trainable:
                group, offset, _ = optimizer.grad_position[optimizer.get_param_id(parameter)]
                master = optimizer.fp32_partitioned_groups_flat[group]
        elif stage and trainable:
            if (mapping := parameter._hp_mapping) is None:
                continue
            start, length = mapping.lp_fragment_address.start, mapping.lp_fragment_address.numel
            master = optimizer.optimizer.param_groups[mapping.param_group_index]["params"][0]
            offset = mapping.hp_fragment_address.start
        replicated = stage == 0 or (stage < 3 and not trainable)
        if length > 0:
            shards.append(Shard(name, shape, int(start), int(length), master, int(offset), replicated, trainable))
    return shards


@torch.no_grad()
def refresh_working_copies(optimizer: Any, stage: int) -> None:
    """Bring the weights that the passes use in line with the masters, as the end of a step does."""
    if stage == 3:
        optimizer._partition_all_parameters()
        for parameter in optimizer.module.parameters():  # hpZ's copies, which DeepSpeed never drops for frozen weights
            parameter.ds_secondary_tensor = None
        for group in range(len(optimizer.fp16_groups)):
            optimizer._reassign_or_swap_out_partitioned_parameters(group)
        if persistent := optimizer.persistent_parameters:
            persistent[0].all_gather(persistent)
    elif stage:
        optimizer.update_lp_params()
    elif hasattr(optimizer, "fp32_groups"):
        for halves, singles in zip(optimizer.fp16_groups, optimizer.fp32_groups, strict=True):
            torch_private.foreach_copy_(halves, singles)
