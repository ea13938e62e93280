"""What ZeRO-3 needs of a model, applied from outside it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from megatrain.engine.deepspeed.startup import deepspeed
from megatrain.engine.deepspeed.topology import unit_of
from megatrain.models.compile import blocks_of
from megatrain.models.transformer import Block
from megatrain.parallel.mesh import Mesh
from megatrain.utils import torch_private

_TORCHS_LINEAR = F.linear


@contextmanager
def sharding(config: dict[str, Any], mesh: Mesh) -> Iterator[Callable[[nn.Parameter], object]]:
    """Gives a function that under ZeRO-3 partitions a new parameter at once, so that no rank ever holds the model."""
    if config["zero_optimization"]["stage"] < 3:
        yield lambda parameter: None
        return
    with deepspeed.zero.Init(config_dict_or_path=config, data_parallel_group=mesh.replicas.group, mpu=unit_of(mesh)):
        yield lambda parameter: nn.ParameterList([parameter])  # DeepSpeed takes those of any module that is built


def gather_blocks_whole(model: nn.Module) -> list[RemovableHandle]:
    """Fetch each block's weights in one collective, with no hook inside to break its graph or its recomputation."""
    # A module that loops over its layers asks for this, since the ranks' batches differ in length.
    hooks, loops = [], [module for module in model.modules() if getattr(module, "is_gathered_whole", False)]
    for block in dict.fromkeys([*blocks_of(model), *loops]):
        is_tuned = "forward" in vars(block) and block is not model and next(block.children(), None) is not None
        if is_tuned or isinstance(block, Block) or block in loops:
            deepspeed.utils.set_z3_leaf_module(block, True)
            hooks.append(block.register_forward_pre_hook(_with_gradient))
    return hooks


@contextmanager
def reducing_by_parameter() -> Iterator[None]:
    """For while DeepSpeed starts. It would reduce such a block's gradients after each of its calls, which fails if
    a pass calls the model twice. The blocks that it chose itself, for their idle experts, stay as they are."""
    stage3 = deepspeed.runtime.zero.stage3
    is_in_leaf = stage3.z3_leaf_parameter
    stage3.z3_leaf_parameter = is_reduced_with_block
    try:
        yield
    finally:
        stage3.z3_leaf_parameter = is_in_leaf


def is_reduced_with_block(parameter: Any) -> bool:
    """Whether it lies in a block that DeepSpeed or its config chose to gather whole, where it may be idle."""
    block = getattr(parameter, "ds_z3_leaf_module", None)
    return block is not None and not torch_private.has_forward_pre_hook(block, _with_gradient)


def _with_gradient(block: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """DeepSpeed lets a block's weights go when its input's gradient arrives, and at once if the input has none."""
    first = inputs[0] if inputs else None
    if torch.is_grad_enabled() and isinstance(first, Tensor) and first.is_floating_point() and not first.requires_grad:
        return (first.detach().requires_grad_(), *inputs[1:])
    return inputs


def restore_torch() -> None:
    """ZeRO-3 replaces `linear` for the whole process."""
    F.linear = _TORCHS_LINEAR
