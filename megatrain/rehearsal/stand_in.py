"""A process group whose other ranks do not exist. It answers as if they all held this rank's values, and counts."""

import os
import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megatrain.distributed.rendezvous import STAND_IN
from megatrain.utils import torch_private

_RECEIVED_SIZE = 0.01  # of a neighbouring stage's activations and gradients; small enough for fp16


class Kind(NamedTuple):
    group: str
    ranks: int
    operation: str


@dataclass
class Traffic:
    """What this rank has asked of the others. Bytes are those that it would send in a ring."""

    calls: Counter[Kind] = field(default_factory=Counter)
    bytes_sent: Counter[Kind] = field(default_factory=Counter)
    store_calls: int = 0  # by the main thread
    store_polls: int = 0  # by the watchdog's


def join_stand_ins(rank: int, size: int) -> Traffic:
    """Make this process one rank of `size`, and return the counts, which grow as it runs."""
    traffic = Traffic()
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    dist.Backend.register_backend(
        STAND_IN, lambda store, rank, size, timeout: _StandIn(rank, size, traffic), devices=["cpu", "cuda"]
    )
    _stores.append(_CountingStore(traffic))
    dist.init_process_group(STAND_IN, store=_stores[-1], rank=rank, world_size=size)
    return traffic


_ProcessGroup: Any = dist.ProcessGroup  # torch calls one overload of each method, and its stubs ask for all


class _StandIn(_ProcessGroup):
    def __init__(self, rank: int, size: int, traffic: Traffic) -> None:
        super().__init__(rank, size)
        self._traffic = traffic
        self._begun = 0

    def allreduce(self, tensors: Sequence[Tensor], options: Any = None) -> Any:
        """Multiply only counts and losses, which travel in fp64. A model's sums would overflow, layer by layer."""
        for tensor in tensors:
            if tensor.dtype == torch.float64:
                tensor.mul_(self.size())
        return self._done("all-reduce", 2 * self._others_share(tensors), tensors)

    def broadcast(self, tensors: Sequence[Tensor], options: Any) -> Any:
        is_last_in_ring = (self.rank() + 1) % self.size() == options.rootRank
        return self._done("broadcast", 0 if is_last_in_ring else _bytes(tensors), tensors)

    def reduce(self, tensors: Sequence[Tensor], options: Any) -> Any:
        return self._done("reduce", 0 if self.rank() == options.rootRank else _bytes(tensors), tensors)

    def allgather(self, outputs: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor], options: Any = None) -> Any:
        for parts, own in zip(outputs, inputs, strict=True):
            for part in parts:
                part.detach().copy_(own.detach().view(part.shape))
        return self._done("all-gather", (self.size() - 1) * _bytes(inputs), inputs)

    def all_gather_single(self, output: Tensor, own: Tensor, options: Any = None) -> Any:
        whole = own.detach().reshape(1, -1).expand(self.size(), -1)
        output.detach().view(whole.shape).copy_(_as_the_backend_holds(whole))
        return self._done("all-gather", (self.size() - 1) * own.nbytes, [output])

    def reduce_scatter_single(self, output: Tensor, whole: Tensor, options: Any = None) -> Any:
        output.detach().view(-1).copy_(_as_the_backend_holds(whole.detach()).view(self.size(), -1)[self.rank()])
        return self._done("reduce-scatter", self._others_share([whole]), [output])

    def all_gather_single_coalesced(self, outputs: Sequence[Tensor], own: Sequence[Tensor], options: Any = None) -> Any:
        """Compiled code calls this, and the next, with one tensor."""
        return self.all_gather_single(*outputs, *own)

    def reduce_scatter_single_coalesced(
        self, outputs: Sequence[Tensor], wholes: Sequence[Tensor], options: Any = None
    ) -> Any:
        return self.reduce_scatter_single(*outputs, *wholes)

    def all_to_all_single(
        self, output: Tensor, rows: Tensor, received: Sequence[int], sent: Sequence[int], options: Any = None
    ) -> Any:
        own = rows.detach().split(list(sent) or len(rows) // self.size())[self.rank()] if len(rows) else rows
        if len(own):
            torch.index_select(own, 0, torch.arange(len(output), device=own.device) % len(own), out=output.detach())
        else:
            output.detach().zero_()
        return self._done("all-to-all", rows.nbytes - own.nbytes, [output])

    def send(self, tensors: Sequence[Tensor], receiver: int, tag: int) -> Any:
        return self._done("send", _bytes(tensors), [])

    def recv(self, tensors: Sequence[Tensor], sender: int, tag: int) -> Any:
        for tensor in tensors:
            tensor.detach().normal_(std=_RECEIVED_SIZE)
        return self._done("receive", 0, [])

    def barrier(self, opts: Any = None) -> Any:
        return self._done("barrier", 0, [])

    # The names that torch 2.11 calls.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def getBackendName(self) -> str:
        return STAND_IN

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupName(self) -> str:
        return self._name

    def _get_sequence_number_for_group(self) -> int:
        return self._begun

    def _others_share(self, tensors: Sequence[Tensor]) -> int:
        return _bytes(tensors) * (self.size() - 1) // self.size()

    def _done(self, operation: str, sent: int, results: Sequence[Tensor]) -> Any:
        self._begun += 1
        if self.size() > 1:
            name = self.group_desc if self.group_desc not in ("default_pg", "undefined") else "all"
            kind = Kind(name, self.size(), operation)
            self._traffic.calls[kind] += 1
            self._traffic.bytes_sent[kind] += sent
        future: Any = torch.futures.Future()
        future.set_result(list(results))
        return torch_private.completed_work(future)


def _as_the_backend_holds(whole: Tensor) -> Tensor:
    """Return a copy on a CPU, where gloo gathers and scatters in a buffer of its own. NCCL works in place."""
    return whole.clone(memory_format=torch.contiguous_format) if whole.is_cpu else whole


def _bytes(tensors: Sequence[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


class _CountingStore(dist.Store):
    def __init__(self, traffic: Traffic) -> None:
        super().__init__()
        self._traffic = traffic
        self._store = dist.HashStore()

    def set(self, *arguments: Any) -> None:
        self._counted().set(*arguments)

    def get(self, *arguments: Any) -> bytes:
        return self._counted().get(*arguments)

    def add(self, *arguments: Any) -> int:
        return self._counted().add(*arguments)

    def compare_set(self, *arguments: Any) -> bytes:
        return self._counted().compare_set(*arguments)

    def check(self, *arguments: Any) -> bool:
        return self._counted().check(*arguments)

    def _counted(self) -> Any:
        if threading.current_thread() is threading.main_thread():
            self._traffic.store_calls += 1
        else:
            self._traffic.store_polls += 1
        return self._store


_stores: list[_CountingStore] = []  # torch does not keep a store's Python half alive
