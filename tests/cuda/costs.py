"""Counts what each kernel of a hollow run would do: its launches, the bytes that it moves and its FLOPs.

An eager operator is taken to read each input and write each output once, and a compiled kernel to move what torch's
compiler says that it does. Products and attention are given FLOPs, and no bytes.
"""

import math
import sys
import traceback
from collections import Counter, defaultdict
from contextlib import contextmanager

import torch
from torch.utils._pytree import tree_leaves

from tests.cuda.counting import launches
from tests.cuda.twins import by_name

_WRITE_ONLY = {"copy_", "fill_", "zero_", "normal_", "uniform_", "_foreach_copy_", "_foreach_zero_"}
_READ_ONLY_A_SHAPE = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
_GATHERS = {"embedding", "gather", "index", "index_select", "nll_loss_forward"}
_SCATTERS = {"index_put_", "_index_put_impl_", "index_add_", "scatter_", "scatter_add_"}
_FACTORS = {
    **dict.fromkeys(["mm", "bmm", "_scaled_mm", "_grouped_mm"], ("self", "mat2")),
    **dict.fromkeys(["addmm", "addmm_"], ("mat1", "mat2")),
}
_STAND_IN = "megatrain.rehearsal.stand_in"  # whose kernels only imitate a collective's result

_bills = []


@contextmanager
def recording_costs():
    """Yield a bill, which gains the `launches`, `moved` bytes and `flops` of this process's kernels, by their names."""
    _bills.append(bill := defaultdict(Counter))
    try:
        yield bill
    finally:
        _bills.pop()


@contextmanager
def charging(name, **costs):
    """Charge what a block launches to one name. It may add to the costs that it is given."""
    before = launches()
    yield (costs := Counter(costs))
    costs["launches"] = costs["launches"] or launches() - before
    if _bills and costs["launches"]:
        _bills[-1][name].update(costs)


@contextmanager
def charging_for_operator(operator, arguments, keywords):
    """Charge for an eager call, whose result the block appends to the list that it is given."""
    results = []
    if not _bills or _is_in_a_stand_in():
        yield results
        return
    name = operator.overloadpacket.__name__
    with charging(name) as costs:
        yield results
        given = by_name(operator, arguments, keywords)
        if "attention" in name:  # one launch for any kernel, since the host code of cuDNN's does not run here
            costs.update(flops=_flops_of_attention(name, given), launches=1)
        elif name in _FACTORS:
            left, right = (given[factor] for factor in _FACTORS[name])
            costs["flops"] = 2 * left.numel() * right.shape[-1]
        else:
            costs["moved"] = _moved(operator, given, *results)


def charge_for_compiled_kernels():
    from torch._inductor import config
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    config.benchmark_kernel = True  # which has each kernel say what it moves
    run = CachingAutotuner.run

    def run_and_charge(kernel, *arguments, **keywords):
        facts = kernel.inductor_meta
        moved = round(1e9 * facts["kernel_num_gb"]) if "kernel_num_gb" in facts else _bytes(arguments)
        with charging(facts["kernel_name"], moved=0 if facts["kernel_name"].startswith("triton_tem") else moved):
            return run(kernel, *arguments, **keywords)

    CachingAutotuner.run = run_and_charge


def _flops_of_attention(name, given):
    """The forward pass has two products and the backward pass five. A causal kernel skips half of each."""
    keys = given.get("max_k") or given["key"].shape[2]
    products = 5 if name.endswith("backward") else 2
    return products * given["query"].numel() * keys * (1 if given["is_causal"] else 2)


def _moved(operator, given, result):
    name = operator.overloadpacket.__name__
    schema = operator._schema.arguments
    first = schema[0].name
    written = {each.name for each in schema if each.alias_info and each.alias_info.is_write}
    unread = {each.name for each in schema if each.is_out}
    if name in _WRITE_ONLY | _READ_ONLY_A_SHAPE | _GATHERS | _SCATTERS:
        unread.add(first)
    if name.startswith("_fused_adam") and given["grad_scale"] is None:
        written.remove("grads")
    read = _bytes([value for key, value in given.items() if key not in unread])
    if name in _SCATTERS:
        return 2 * read
    writes = _bytes([given[key] for key in written] if written else result)
    return read + writes * (2 if name in _GATHERS else 1)


def _bytes(values):
    """Return the bytes of the tensors on the card. An expanded one counts once."""
    tensors = [each for each in tree_leaves(values) if isinstance(each, torch.Tensor) and each.is_cuda]
    return sum(
        each.itemsize * math.prod(size for size, stride in zip(each.shape, each.stride(), strict=True) if stride)
        for each in tensors
    )


def _is_in_a_stand_in():
    return any(frame.f_globals.get("__name__") == _STAND_IN for frame, _ in traceback.walk_stack(sys._getframe()))
