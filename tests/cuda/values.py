"""Gives values to eager operators. Each runs torch's CUDA host code, and then its twin on the CPU fills the result."""

import threading
from collections import defaultdict, deque
from contextlib import contextmanager

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tests.cuda import IS_HOLLOW
from tests.cuda.costs import charging_for_operator
from tests.cuda.twins import by_name, is_hollow, twin_of

_CPU = torch.device("cpu")
_HALVES = (torch.float16, torch.bfloat16)
_WITHOUT_A_KERNEL = {
    *("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided", "set_", "resize_"),
    *("record_stream", "is_pinned", "_pin_memory", "_local_scalar_dense", "_assert_async", "_fused_sdp_choice"),
    *("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "detach_", "lift_fresh"),
    *("is_set_to", "is_same_size", "_has_same_storage_numel"),
}
_COPIES = {"copy_", "_to_copy", "clone"}
# The host code of these reads what their kernels have found, so only their twins can run.
_STEERED_BY_VALUES = {
    *("nonzero", "masked_select", "masked_scatter_backward", "bincount", "repeat_interleave", "equal", "allclose"),
    *("_unique2", "unique_consecutive", "unique_dim", "isin"),
}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}

_this_thread = threading.local()


def give_values(module):
    torch.backends.cudnn.enabled = False  # it asks more of a card than the runtime can answer
    torch.cuda.device_count = torch._C._cuda_getDeviceCount  # torch would ask the machine's real driver
    _Values().__enter__()


@contextmanager
def recording_reads():
    """Yield what this thread copies from the card to the host, by shape and type."""
    with _reading(reads := defaultdict(deque), are_replayed=False):
        yield reads


def replaying_reads(reads):
    """Run only the host code of this thread's operators. What it copies from the card is what was recorded."""
    return _reading(reads, are_replayed=True)


@contextmanager
def _reading(reads, are_replayed):
    _this_thread.reads = reads, are_replayed
    try:
        yield
    finally:
        del _this_thread.reads


def on_host(value):
    """Return a CUDA tensor as a CPU tensor over the same memory."""
    if isinstance(value, torch.device):
        return _CPU
    if not _is_on_card(value):
        return value
    if not value.numel():
        return torch.empty(value.shape, dtype=value.dtype, device=_CPU)
    own = value.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(own.data_ptr(), _CPU, own.nbytes())
    tensor = torch.empty(0, dtype=value.dtype, device=_CPU)
    return tensor.set_(storage, value.storage_offset(), value.shape, value.stride())


def fill(tensors, values):
    """Write values into the tensors that a kernel has left empty. A kernel's further results have no twin."""
    for tensor, value in zip(tree_leaves(tensors), tree_leaves(values), strict=False):
        if isinstance(tensor, torch.Tensor) and value is not None and tensor.numel():
            on_host(tensor).copy_(value.reshape(tensor.shape) if value.numel() == tensor.numel() else value)


class _Values(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls):
        return True  # or torch would compile nothing under this mode

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        keywords = keywords or {}
        tensors = [each for each in tree_leaves((arguments, keywords)) if isinstance(each, torch.Tensor)]
        if any(map(is_traceable_wrapper_subclass, tensors)) and not torch._guards.detect_fake_mode():
            return NotImplemented  # so such a tensor, as a DTensor, first turns the call into some on plain ones
        if not _launches_kernels(operator, tensors, keywords):
            return operator(*arguments, **keywords)
        if isinstance(operator, torch._ops.HigherOrderOperator):  # FlexAttention, which has a dense form
            with self:
                return operator.dispatch(DispatchKey.CompositeExplicitAutograd, *arguments, **keywords)
        if _is_implicit(operator):  # it is made of other operators, each of which then gets its values
            with self:
                return operator._op_dk(DispatchKey.CompositeImplicitAutograd, *arguments, **keywords)
        if operator.namespace != "aten":  # and so is one that a library has written in Python
            with self, torch.overrides.enable_reentrant_dispatch(), torch.no_grad():  # which may use torch.func
                return operator.redispatch(DispatchKeySet(DispatchKey.CUDA), *arguments, **keywords)
        reads, are_replayed = getattr(_this_thread, "reads", (None, False))
        with charging_for_operator(operator, arguments, keywords) as results:
            if are_replayed:
                result = _run_host_code(operator, arguments, keywords)
            else:
                result = _run(operator, arguments, keywords, tensors)
            results.append(result)
        if reads is not None and operator.overloadpacket.__name__ in _COPIES and result.is_cpu:
            alike = reads[result.shape, result.dtype]
            if not are_replayed:
                alike.append(result.clone())
            elif alike:
                result.copy_(alike.popleft())
        return result


def _is_on_card(value):
    return isinstance(value, torch.Tensor) and value.is_cuda


def _launches_kernels(operator, tensors, keywords):
    """Return whether a call computes on the card. NCCL's have values already, and the compiler's are only traced."""
    if not (any(map(_is_on_card, tensors)) or getattr(keywords.get("device"), "type", None) == "cuda"):
        return False
    are_plain = all(type(each) in (torch.Tensor, torch.nn.Parameter) for each in tensors)
    if not are_plain or torch._guards.detect_fake_mode():
        return False
    if isinstance(operator, torch._ops.HigherOrderOperator):
        return operator.name().startswith("flex_attention")
    if "c10d" in operator.namespace or operator.overloadpacket.__name__ in _WITHOUT_A_KERNEL:
        return False
    is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
    return not is_view or _is_implicit(operator)  # a composite such as `reshape` is declared a view, and may yet copy


def _is_implicit(operator):
    has = operator.has_kernel_for_dispatch_key
    return has(DispatchKey.CompositeImplicitAutograd) and not has(DispatchKey.CUDA)


def _run(operator, arguments, keywords, tensors):
    name = operator.overloadpacket.__name__
    has_mask = name in _INDEXING and any(each is not None and each.dtype == torch.bool for each in arguments[1])
    if has_mask or name in _STEERED_BY_VALUES:
        if not has_mask and len({each.device for each in tensors if each.dim()}) > 1:
            raise RuntimeError(f"Expected all tensors to be on the same device, in {operator}")
        return _run_only_the_twin(operator, arguments, keywords, next(filter(_is_on_card, tensors)).device)
    if any(map(is_hollow, tensors)):
        return _run_hollow(operator, arguments, keywords, tensors)
    if name in _COPIES:
        values = on_host(arguments[name == "copy_"]).clone()
        result = operator(*arguments, **keywords)
        on_host(result).copy_(values)
        return result
    twins_arguments, twins_keywords = tree_map(_widened_copy, (arguments, keywords))
    result = _run_host_code(operator, arguments, keywords)
    if not (IS_HOLLOW and any(map(is_hollow, tree_leaves(result)))):
        fill(result, twin_of(operator, twins_arguments, twins_keywords))
        fill(_written(operator, arguments, keywords), _written(operator, twins_arguments, twins_keywords))
        if IS_HOLLOW:  # its inputs may be what compiled code has left unwritten
            for each in filter(_is_on_card, tree_leaves(result)):
                on_host(each).nan_to_num_(1, 1, 1)
    return result


def _run_host_code(operator, arguments, keywords):
    if "cudnn_attention" not in operator.__name__:
        return operator(*arguments, **keywords)

    def empty_on(device, tensors):
        def empty(like):
            return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)

        return tree_map_only(torch.Tensor, empty, tensors)

    return empty_on(arguments[0].device, operator(*empty_on("meta", arguments), **keywords))


def _run_only_the_twin(operator, arguments, keywords, device):
    def to_card(values):
        tensor = torch.empty_like(values, device=device)
        fill(tensor, values)
        return tensor

    torch.cuda.current_stream(device).synchronize()  # as the host code would
    result = operator(*tree_map(on_host, arguments), **tree_map(on_host, keywords))
    return arguments[0] if operator._schema.is_mutable else tree_map_only(torch.Tensor, to_card, result)


def _run_hollow(operator, arguments, keywords, tensors):
    """Run the host code, and fill the small results with ones, so that a loss or a norm is finite."""
    result = _run_host_code(operator, arguments, keywords)
    for each in filter(_is_on_card, tree_leaves(result)):
        if not is_hollow(each) and not any(each is given for given in tensors):
            on_host(each).fill_(1)
    return result


def _widened_copy(value):
    """Return an argument for a twin. A CUDA kernel computes 16-bit numbers in fp32, and many CPUs are slow at them."""
    value = on_host(value)
    if isinstance(value, torch.Tensor):
        return value.float() if value.dtype in _HALVES else value.clone()
    return torch.float32 if isinstance(value, torch.dtype) and value in _HALVES else value


def _written(operator, arguments, keywords):
    if not operator._schema.is_mutable:
        return []
    given = by_name(operator, arguments, keywords)
    return [given[each.name] for each in operator._schema.arguments if each.alias_info and each.alias_info.is_write]
