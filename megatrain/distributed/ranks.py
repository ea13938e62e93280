"""Starts the process group, and provides the collectives by which ranks reach the same numbers and decisions."""

import atexit
import ipaddress
import os
import socket
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist

from megatrain.distributed.launch import from_slurm
from megatrain.errors import InputError, MegatrainError

Value = TypeVar("Value")

USERS_CODE_PATIENCE = timedelta(seconds=30)
_BACKENDS = {"cuda": "nccl", "xpu": "xccl"}


def _untimed(on_host: bool = True) -> AbstractContextManager[None]:
    return nullcontext()


@cache
def _own_group(parts: tuple[tuple[int, ...], ...], backend: str | None) -> Any:
    return dist.new_subgroups_by_enumeration([list(part) for part in parts], backend=backend)[0]


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    local_size: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009 (a device is immutable)
    host_group: Any = None  # gloo, so that small numbers travel without stalling a GPU
    background_group: Any = None  # another, for the thread that saves
    meetings: list[int] = field(default_factory=lambda: [0])  # a sign of life, even from a lone rank
    waiting: list[Callable[..., AbstractContextManager[Any]]] = field(default_factory=lambda: [_untimed])
    """The last of these is entered around each collective, to time it. One on the device passes `on_host=False`."""
    group: Any = None  # for tensors on the device. None is torch's default, of all the run's ranks

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def in_background(self) -> "Ranks":
        """Return the same ranks with another process group, so that a second thread's collectives stay separate."""
        return replace(self, host_group=self.background_group, meetings=[0], waiting=[_untimed])

    def divided(self, parts: Sequence[Sequence[int]]) -> "Ranks":
        """Return this rank's subgroup, renumbered from 0. All the run's ranks must call it with the same `parts`."""
        if len(parts) == 1:
            return self
        own = next(part for part in parts if self.rank in part)
        groups = tuple(map(tuple, parts))
        group = _own_group(groups, None)
        host = group if self.device.type == "cpu" or len(own) == 1 else _own_group(groups, "gloo")
        return replace(self, rank=own.index(self.rank), size=len(own), group=group, host_group=host)

    @contextmanager
    def timed(self, timer: Callable[..., AbstractContextManager[Any]]) -> Iterator[None]:
        self.waiting.append(timer)
        try:
            yield
        finally:
            self.waiting.pop()

    def sum(self, values: Sequence[float]) -> list[float]:
        if self.size == 1:
            return list(values)
        totals = torch.tensor(values, dtype=torch.float64)
        with self.waiting[-1]():
            dist.all_reduce(totals, group=self.host_group)
        return totals.tolist()

    def any(self, flag: bool) -> bool:
        return self.sum([flag])[0] > 0

    def gather(self, value: Value) -> list[Value]:
        """Return the list of all ranks' values, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            with self.waiting[-1]():
                dist.all_gather_object(values, value, group=self.host_group)
        return values

    def share(self, value: Value) -> Value:
        """Broadcast the first rank's value, and return it."""
        box = [value]
        if self.size > 1:
            with self.waiting[-1]():
                dist.broadcast_object_list(box, group=self.host_group, group_src=0)
        return box[0]

    @contextmanager
    def together(self, patience: timedelta | None = None) -> Iterator[None]:
        """Run a block. If it fails on any rank, it fails on all, and none is left waiting.

        The block must hold no collective, apart from nested blocks like itself. With `patience` it may: a rank that
        fails then waits only so long for the others, which may be stuck in one, before it raises alone.
        """
        try:
            yield
        except Exception as error:
            if not is_shared(error):
                self._meet(error, patience=patience)
            raise
        self._meet(None)

    def around_users_code(self) -> AbstractContextManager[None]:
        return self.together(patience=USERS_CODE_PATIENCE)

    def roll_call(self) -> None:
        """Raise on all ranks if some have left the user's code. Call it before a collective that such code triggers."""
        self._meet(None, is_roll_call=True)

    def _meet(self, failure: Exception | None, patience: timedelta | None = None, is_roll_call: bool = False) -> None:
        """Raise on every rank if any has failed."""
        self.meetings[0] += 1
        counts = torch.tensor([failure is not None, is_roll_call], dtype=torch.int64)
        if self.size > 1:
            options = dist.AllreduceOptions()
            if patience:
                options.timeout = patience
            try:
                with self.waiting[-1]():
                    self.host_group.allreduce([counts], options).wait()
            except RuntimeError:
                if failure is None:
                    raise
                return
        failures, callers = counts.tolist()
        if failures:
            reports = self.gather(None if failure is None else report_of(failure))
            rank, (kind, message) = next((rank, report) for rank, report in enumerate(reports) if report)
            failure = failure or kind(f"on rank {rank}: {message}")
        elif 0 < callers < self.size:
            failure = InputError(
                "only some ranks called a method of `context`; call it on all, outside any test of the rank"
            )
        if failure is not None:
            vars(failure)["is_on_all_ranks"] = True
            raise failure


def is_shared(error: BaseException) -> bool:
    """Return whether every rank is raising this error, so that they can still act together."""
    return getattr(error, "is_on_all_ranks", False)


def report_of(error: Exception) -> tuple[type[MegatrainError], str]:
    kind = InputError if isinstance(error, InputError) else MegatrainError
    return kind, str(error) if isinstance(error, MegatrainError) else repr(error)


@cache
def join(any_device: bool = False) -> Ranks:
    """Join the ranks that a launcher started, or be the only one. A process joins once, for all its runs.

    They compute on CUDA or the CPU or, with `any_device`, also on MPS or XPU.
    """
    if not dist.is_initialized():
        os.environ.update(from_slurm(os.environ))
    size = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
    local_rank = int(os.environ.setdefault("LOCAL_RANK", "0"))  # DeepSpeed requires it
    device = pick_device(local_rank, size, any_device)
    if device.index is not None:
        if local_rank >= (count := torch.get_device_module(device).device_count()):
            raise InputError(f"this host has {count} GPUs for more ranks; start one rank for each")
        torch.get_device_module(device).set_device(device)
    if not dist.is_initialized():
        store, rank = _rendezvous(size)
        dist.init_process_group(_BACKENDS.get(device.type, "gloo"), store=store, rank=rank, world_size=size)
        atexit.register(_destroy_process_group)
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1)
    host, background = (dist.new_group(backend="gloo") if size > 1 else None for _ in range(2))
    return Ranks(dist.get_rank(), size, local_size, device, host, background)


def pick_device(local_rank: int = 0, ranks: int = 1, any_device: bool = False) -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", local_rank)
    if any_device and torch.xpu.is_available():
        return torch.device("xpu", local_rank)
    if any_device and ranks == 1 and torch.mps.is_available():  # MPS has no collectives
        return torch.device("mps")
    return torch.device("cpu")


def _destroy_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _rendezvous(size: int) -> tuple[dist.Store, int]:
    """Rendezvous with the other ranks, and return the store and this process's rank."""
    if size == 1:  # a lone rank needs no port, so several runs can share a machine
        return dist.HashStore(), 0
    store, rank, _ = next(dist.rendezvous("env://", timeout=dist.constants.default_pg_timeout))
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        store = dist.PrefixStore(_fresh_prefix(store, rank, size), store)
    if interface := _interface_to(os.environ["MASTER_ADDR"]):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    return store, rank


def _interface_to(master: str) -> str | None:
    """Return the interface that leads to `master`, if gloo's default, this host's name, is an unreachable loopback."""
    with suppress(OSError):
        if not ipaddress.ip_address(socket.gethostbyname(socket.gethostname())).is_loopback:
            return None
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((master, 1))  # which only looks up the route
        own = probe.getsockname()[0]
        return next((name for name, all in psutil.net_if_addrs().items() if own in (a.address for a in all)), None)
    return None


def _fresh_prefix(store: dist.Store, rank: int, size: int) -> str:
    """Agree on a key prefix that no earlier attempt of this job has used.

    torchrun's store outlives a restart, with the dead ranks' addresses in it, and each host counts restarts by itself.
    So each rank makes up a name, and trusts only the prefix that the first rank posts under that name.
    """
    name = uuid.uuid4().hex
    if rank:
        store.set(f"name/{rank}", name)
        prefix = store.get(f"prefix/{name}").decode()
        store.set(f"{prefix}/told/{rank}", "yes")
        return prefix
    while untold := [other for other in range(1, size) if not store.check([f"{name}/told/{other}"])]:
        for other in untold:
            if store.check([f"name/{other}"]):
                store.set(f"prefix/{store.get(f'name/{other}').decode()}", name)
        time.sleep(0.05)
    return name
