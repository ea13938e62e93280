"""Every change that megatrain makes to DeepSpeed's objects.

Each goes through `_patch` or reads its target first, so it raises if a release of DeepSpeed has dropped the target.
"""

import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatrain.distributed.ranks import Ranks
from megatrain.engine.deepspeed import deepspeed
from megatrain.engine.deepspeed.topology import group_of
from megatrain.engine.deepspeed.zero import Stage3Optimizer, Stage12Optimizer, is_reduced_with_block
from megatrain.engine.norms import condensed
from megatrain.errors import InputError
from megatrain.monitor.timers import Timers
from megatrain.parallel.placement import Placement

Timing = Callable[[], AbstractContextManager[None]]

_TORCH_LINEAR = F.linear
_IN_A_CORES_CACHE = 2**18  # numbers
_COLLECTIVES = [
    *("all_reduce", "all_reduce_coalesced", "reduce", "reduce_scatter", "reduce_scatter_tensor", "broadcast"),
    *("all_gather", "all_gather_coalesced", "all_gather_into_tensor", "all_to_all_single", "barrier"),
]


def _patch(owner: Any, name: str, value: Any) -> Any:
    """Replace an attribute that must exist, and return its old value."""
    try:
        old = getattr(owner, name)
    except AttributeError as error:
        raise _missing(name) from error
    setattr(owner, name, value)
    return old


def _missing(name: str) -> RuntimeError:
    return RuntimeError(
        f"megatrain patches {name}, which DeepSpeed {deepspeed.__version__} lacks; install a version that "
        "megatrain's dependencies allow"
    )


def adapt_to_cpus() -> None:
    operators = deepspeed.ops.__compatible_ops__
    accelerator = deepspeed.accelerator.get_accelerator()
    if accelerator.device_name() == "cpu":
        _patch(accelerator, "is_fp16_supported", lambda: True)  # torch computes it on any processor, if slowly
        if "deepspeed_shm_comm" not in operators:
            raise _missing("deepspeed_shm_comm")
    # Its shared-memory all-reduce takes most of a minute to build, and leaves 69 MB for each rank in /dev/shm.
    operators["deepspeed_shm_comm"] = False


def trust_stand_ins() -> None:
    """Turn off ZeRO-3's check that all ranks call the same modules, which a rehearsal's stand-ins can't answer."""
    _patch(deepspeed.runtime.zero.partitioned_param_coordinator, "assert_ints_same_as_other_ranks", lambda ints: None)


def restore_torch() -> None:
    """Undo ZeRO-3's replacement of `F.linear`, which holds for the whole process."""
    F.linear = _TORCH_LINEAR


@contextmanager
def reducing_by_parameter() -> Iterator[None]:
    """Make a ZeRO-3 engine that starts in this block reduce the gradients of our leaf modules one by one.

    It would reduce a leaf's gradients after each of its calls, which fails if a pass calls the model twice. The
    leaves that DeepSpeed chose itself, for their idle experts, stay as they are.
    """
    original = _patch(deepspeed.runtime.zero.stage3, "z3_leaf_parameter", is_reduced_with_block)
    try:
        yield
    finally:
        _patch(deepspeed.runtime.zero.stage3, "z3_leaf_parameter", original)


@contextmanager
def without_memory_reports() -> Iterator[None]:
    """Spare ZeRO-1 in bf16 two garbage collections for each parameter group, made for a report that is not shown."""
    module = deepspeed.runtime.bf16_optimizer
    original = _patch(module, "see_memory_usage", lambda *arguments, **keywords: None)
    try:
        yield
    finally:
        _patch(module, "see_memory_usage", original)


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
        _patch(groups, "mpu", None)
        _patch(groups, "_ZERO_PARAM_INTRA_PARALLEL_GROUP", None)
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


def correct_gradient_norm(optimizer: Any) -> None:
    """Make a ZeRO optimizer measure condensed gradients, and count each part of a split model once.

    The optimizer still decides which gradients count, and over which ranks.
    """
    if isinstance(optimizer, Stage12Optimizer):  # it has the norm of all ranks' experts, and would average it
        _patch(optimizer, "_average_expert_grad_norms", lambda norms: None)
    elif isinstance(optimizer, Stage3Optimizer):  # it counts copies too, if this group lies among the replicas
        _patch(optimizer, "model_parallel_group", None)
    else:
        return

    def measure_condensed(gradients: Sequence[Tensor], *arguments: Any, **keywords: Any) -> Tensor:
        short = [tensor if getattr(tensor, "_zero_padding", False) else condensed(tensor) for tensor in gradients]
        return measure(short, *arguments, **keywords)

    measure = _patch(optimizer, "get_grad_norm_direct", measure_condensed)


def sum_without_averaging(optimizer: Any) -> None:
    """Make ZeRO 1 or 2 leave the replicas' sum. It would divide each gradient in 16 bits, before it widens it."""
    _patch(optimizer, "gradient_average", False)


def skip_gradient_norm(optimizer: Any) -> None:
    """Spare ZeRO-1 in bf16 its norm, a pass over the whole gradient on every rank. The engine measures its shards."""
    _patch(optimizer, "get_grads_for_norm", lambda: ([], {}))
    _patch(optimizer, "has_moe_layers", False)


def skip_needless_copies(optimizer: Any, ranks: int) -> None:
    """Spare ZeRO 1 and 2 the copies that change no value. On a CPU each is a pass over the whole model.

    Call it before the optimizer's first step.
    """
    if not isinstance(optimizer, Stage12Optimizer) or optimizer.cpu_offload:
        return
    if optimizer.single_partition_of_fp32_groups[0].is_cpu:
        _patch(optimizer, "flatten", _flatten)
        _patch(optimizer, "_add_to_grad_partition_buffer", _add_in_slices)
    if optimizer.dtype != torch.float32:
        return
    if ranks == 1:
        _patch(optimizer, "buffered_reduce_fallback", lambda *arguments, **keywords: None)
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
        self._reduce = _patch(optimizer, "reduce_ready_partitions_and_remove_grads", self._on_gradient)
        self._end_pass = _patch(optimizer, "overlapping_partition_gradients_reduce_epilogue", self._on_end_of_pass)

    def check(self) -> None:
        """Raise on all ranks if they reduced in different orders. Call it after an iteration's passes."""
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


@contextmanager
def timing_collectives(timers: Timers, ranks: Ranks) -> Iterator[None]:
    """Time what this rank spends in collectives, wherever DeepSpeed calls them.

    No timer of a pass can name a slow rank: under ZeRO-3 the others wait for it in every one.
    """

    def timing() -> AbstractContextManager[None]:
        # What a GPU does on another stream overlaps the passes, and costs them only when they wait for it.
        is_aside = ranks.device.type == "cuda" and torch.cuda.current_stream() != torch.cuda.default_stream()
        return nullcontext() if is_aside else timers("communication")

    with ExitStack() as undo:
        if ranks.size > 1:
            backend = deepspeed.comm.comm.cdb
            for name in _COLLECTIVES:
                _patch(backend, name, partial(_timed, timing, getattr(backend, name)))
                undo.callback(delattr, backend, name)
        yield


def _timed(timing: Timing, collective: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    with timing():
        work = collective(*arguments, **keywords)
    return _TimedWork(work, timing) if hasattr(work, "wait") else work


class _TimedWork:
    def __init__(self, work: Any, timing: Timing) -> None:
        self._work = work
        self._timing = timing

    def wait(self, *arguments: Any, **keywords: Any) -> Any:
        with self._timing():
            return self._work.wait(*arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._work, name)
