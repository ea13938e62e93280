"""Where each ZeRO stage keeps weights, fp32 masters and gradients, and what it needs of a model."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from megatrain.distributed.ranks import Ranks
from megatrain.engine.deepspeed import deepspeed
from megatrain.engine.deepspeed.topology import mpu_of
from megatrain.engine.shards import shape_of
from megatrain.models.backbone import Block
from megatrain.models.compile import blocks_of
from megatrain.optim.contract import Shard
from megatrain.parallel.mesh import Mesh
from megatrain.utils import torch_private

# The optimizers in which DeepSpeed wraps ours. At stage 0 in fp32 it has none.
MixedPrecisionOptimizer = deepspeed.runtime.fp16.unfused_optimizer.FP16_UnfusedOptimizer  # stage 0 in fp16 or bf16
BF16Optimizer = deepspeed.runtime.bf16_optimizer.BF16_Optimizer  # stage 1 in bf16, without offloading
Stage12Optimizer = deepspeed.runtime.zero.stage_1_and_2.DeepSpeedZeroOptimizer
Stage3Optimizer = deepspeed.runtime.zero.stage3.DeepSpeedZeroOptimizer_Stage3


def uses_bf16_optimizer(config: dict[str, Any]) -> bool:
    """Return whether an engine with this config will wrap our optimizer in a `BF16Optimizer`."""
    stage = config["zero_optimization"]["stage"]
    return config["bf16"]["enabled"] and stage == 1 and not is_offloaded(config, "optimizer")


def is_offloaded(config: dict[str, Any], what: str) -> bool:
    """Return whether a config keeps the "optimizer" or each "param" off the GPU."""
    return (config["zero_optimization"].get(f"offload_{what}") or {}).get("device", "none") != "none"


@contextmanager
def sharding(config: dict[str, Any], mesh: Mesh) -> Iterator[Callable[[nn.Parameter], object]]:
    """Yield a function that under ZeRO-3 partitions a new parameter at once, so that no rank holds the whole model."""
    if config["zero_optimization"]["stage"] < 3:
        yield lambda parameter: None
        return
    with deepspeed.zero.Init(config_dict_or_path=config, data_parallel_group=mesh.replicas.group, mpu=mpu_of(mesh)):
        yield lambda parameter: nn.ParameterList([parameter])  # DeepSpeed takes those of any module that is built


def gather_blocks_whole(model: nn.Module) -> list[RemovableHandle]:
    """Fetch each block's weights in one collective, with no hook inside to break its graph or its recomputation."""
    # A module that loops over its layers asks for this, since the ranks' batches differ in length.
    hooks = []
    loops = [module for module in model.modules() if getattr(module, "is_gathered_whole", False)]
    for block in dict.fromkeys([*blocks_of(model), *loops]):
        is_tuned = "forward" in vars(block) and block is not model and next(block.children(), None) is not None
        if is_tuned or isinstance(block, Block) or block in loops:
            deepspeed.utils.set_z3_leaf_module(block, True)
            hooks.append(block.register_forward_pre_hook(_with_gradient))
    return hooks


def is_reduced_with_block(parameter: Any) -> bool:
    """Return whether a parameter lies in a leaf module that DeepSpeed or its config chose, where it may be idle."""
    block = getattr(parameter, "ds_z3_leaf_module", None)
    return block is not None and not torch_private.has_forward_pre_hook(block, _with_gradient)


def _with_gradient(block: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """Make a block's input require a gradient.

    DeepSpeed frees the block's weights when that gradient arrives, and at once if the input has none.
    """
    first = inputs[0] if inputs else None
    if torch.is_grad_enabled() and isinstance(first, Tensor) and first.is_floating_point() and not first.requires_grad:
        return (first.detach().requires_grad_(), *inputs[1:])
    return inputs


def find_shards(parameters: Mapping[str, nn.Parameter], optimizer: Any, stage: int, ranks: Ranks) -> list[Shard]:
    """Return the slice of each parameter that this rank holds in fp32 inside the DeepSpeed engine's `optimizer`."""
    masters: dict[Tensor, Tensor] = {}
    if isinstance(optimizer, MixedPrecisionOptimizer):
        for halves, singles in zip(optimizer.fp16_groups, optimizer.fp32_groups, strict=True):
            masters |= dict(zip(halves, singles, strict=True))

    shards = []
    parameter: Any
    for name, parameter in parameters.items():
        shape = shape_of(parameter)
        trainable = parameter.requires_grad
        start = offset = 0
        length = math.prod(shape)
        master = masters.get(parameter, parameter)
        if stage == 3:
            width = parameter.partition_numel()  # the last ranks' are padded
            start = ranks.rank * width
            master = parameter.ds_tensor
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


def partitioned_gradients(optimizer: Any) -> dict[Tensor, Tensor]:
    """Return this rank's part of each gradient that ZeRO has reduced, without offloading. Stage 3 pads its end."""
    groups = optimizer.fp16_groups if isinstance(optimizer, Stage3Optimizer) else optimizer.params_in_partition
    parts: dict[Tensor, Tensor] = {}
    for group, parameters in enumerate(groups):
        own = (each for each in optimizer.averaged_gradients[group] if not getattr(each, "_zero_padding", False))
        # Only some of its paths list a gradient for a parameter with no elements, or mark the padding at the end.
        parts |= zip((each for each in parameters if all(shape_of(each))), filter(torch.numel, own), strict=False)
    return parts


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
    elif isinstance(optimizer, MixedPrecisionOptimizer):
        for halves, singles in zip(optimizer.fp16_groups, optimizer.fp32_groups, strict=True):
            torch_private.foreach_copy_(halves, singles)


@contextmanager
def accumulating_in_fp32(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Accumulate gradients in fp32, and leave the sums on the parameters for DeepSpeed to reduce.

    At stage 0 DeepSpeed leaves accumulation to torch, in the weights' own type. A sum in bf16 has 8 bits, so from about
    the 256th pass on it no longer grows.
    """
    sums: dict[Tensor, Tensor] = {}

    def take(parameter: Tensor) -> None:
        if parameter.grad is None:
            return
        if parameter in sums:
            sums[parameter].add_(parameter.grad)
        else:
            sums[parameter] = parameter.grad.to_dense().float()
        parameter.grad = None

    narrow = [parameter for parameter in parameters if parameter.dtype != torch.float32]
    with ExitStack() as hooks:
        for parameter in narrow:
            hooks.enter_context(parameter.register_post_accumulate_grad_hook(take))
        yield
    # Those without one get zeros, since DeepSpeed reduces by type and another rank may have had one.
    for parameter in narrow:
        parameter.grad = torch.empty_like(parameter)  # torch checks the type of a new gradient, but not of its data
        parameter.grad.data = sums.pop(parameter) if parameter in sums else torch.zeros_like(parameter).float()
