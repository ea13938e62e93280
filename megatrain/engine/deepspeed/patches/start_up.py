"""Patches of how DeepSpeed and its engines start."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib import import_module
from typing import Any

import torch.nn.functional as F
from torch import nn

from megatrain.engine.deepspeed import deepspeed
from megatrain.engine.deepspeed.patches import patch, patched
from megatrain.engine.deepspeed.topology import group_of
from megatrain.engine.deepspeed.zero import Stage12Optimizer, is_reduced_with_block
from megatrain.parallel.placement import Placement

_TORCH_LINEAR = F.linear


def adapt_to_cpus() -> None:
    accelerator = deepspeed.accelerator.get_accelerator()
    if accelerator.device_name() == "cpu":
        patch(accelerator, "is_fp16_supported", lambda: True)  # torch computes it on any processor, if slowly
    # Its shared-memory all-reduce takes most of a minute to build, and leaves 69 MB for each rank in /dev/shm. Even
    # asking whether it can be built takes a second, in which DeepSpeed probes all its operators.
    patch(import_module("deepspeed.comm.torch"), "build_shm_op", lambda: None)


def trust_stand_ins() -> None:
    """Turn off ZeRO-3's check that all ranks call the same modules, which a rehearsal's stand-ins can't answer."""
    patch(deepspeed.runtime.zero.partitioned_param_coordinator, "assert_ints_same_as_other_ranks", lambda ints: None)


def restore_torch() -> None:
    """Undo ZeRO-3's replacement of `F.linear`, which holds for the whole process."""
    F.linear = _TORCH_LINEAR


def reducing_by_parameter() -> AbstractContextManager[None]:
    """Make a ZeRO-3 engine that starts in this block reduce the gradients of our leaf modules one by one.

    It would reduce a leaf's gradients after each of its calls, which fails if a pass calls the model twice. The
    leaves that DeepSpeed chose itself, for their idle experts, stay as they are.
    """
    return patched(deepspeed.runtime.zero.stage3, "z3_leaf_parameter", is_reduced_with_block)


def without_memory_reports() -> AbstractContextManager[None]:
    """Spare ZeRO-1 in bf16 two garbage collections for each parameter group, made for a report that is not shown."""
    return patched(deepspeed.runtime.bf16_optimizer, "see_memory_usage", lambda *arguments, **keywords: None)


def without_first_gradients() -> AbstractContextManager[None]:
    """Spare ZeRO 1 and 2 a whole gradient of zeros, which they drop at once unless it is offloaded."""
    initialize = Stage12Optimizer.initialize_optimizer_states

    def if_offloaded(optimizer: Any) -> None:
        if optimizer.cpu_offload:
            initialize(optimizer)

    return patched(Stage12Optimizer, "initialize_optimizer_states", if_offloaded)


@contextmanager
def declaring_splits(wrapped: nn.Module, model: nn.Module, placement: Placement) -> Iterator[None]:
    """Tell DeepSpeed which parameters are copies or experts, for the life of an engine over `wrapped`.

    DeepSpeed keeps its process groups for the whole process, so they are cleared afterwards.
    """
    mesh = placement.mesh
    groups = deepspeed.utils.groups
    for name, parameter in model.named_parameters():
        if mesh.is_split:
            vars(parameter)["tensor_model_parallel"] = name not in placement.copies
        if name in placement.experts:
            vars(parameter).update(allreduce=False, group_name=mesh.expert_group_name)
    if any(model.get_parameter(name).requires_grad for name in placement.experts):
        wrapped.experts = _HasExperts()
        groups._EXPERT_PARALLEL_GROUP[mesh.expert_group_name] = group_of(mesh.expert)
        groups._EXPERT_DATA_PARALLEL_GROUP[mesh.expert_group_name] = group_of(mesh.expert_replicas)
    try:
        yield
    finally:
        patch(groups, "mpu", None)
        patch(groups, "_ZERO_PARAM_INTRA_PARALLEL_GROUP", None)
        groups._EXPERT_PARALLEL_GROUP.clear()
        groups._EXPERT_DATA_PARALLEL_GROUP.clear()


class _HasExperts(deepspeed.moe.layer.MoE):
    """An empty layer of DeepSpeed's class, without which it would not reduce experts over their own replicas.

    The real layer would start all experts as copies of one, and add noise to a second choice.
    """

    num_experts = 0

    def __init__(self) -> None:
        nn.Module.__init__(self)

    def set_deepspeed_parallelism(self, *unused: Any) -> None:
        pass
