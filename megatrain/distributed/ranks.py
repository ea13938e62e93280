"""The collectives by which ranks reach the same numbers and decisions."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import cache
from itertools import groupby, islice
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from megatrain.distributed.launch import rank_variables
from megatrain.distributed.rendezvous import STAND_IN, new_host_group, start_process_group
from megatrain.errors import InputError, MegatrainError
from megatrain.utils import hardware, torch_private

Value = TypeVar("Value")

USERS_CODE_PATIENCE = timedelta(seconds=30)
_MOST_THAT_MEET_ON_THE_HOST = 8  # gloo's ring takes longer with each rank
_CARRIED = 14  # the numbers that a meeting can sum. Its size is fixed, since a rank that has failed brings none.


def _untimed(on_host: bool = True) -> AbstractContextManager[None]:
    return nullcontext()


_groups: dict[tuple[Any, ...], Any] = {}


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    local_size: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009 (a device is immutable)
    control_group: Any = None  # for the methods below, so that they never pair with a collective of the model
    background_group: Any = None  # on the host, for the thread that saves
    meeting_group: Any = None  # on the host, for a few GPUs' meetings, which then do not wait for the cards' queues
    meetings: list[int] = field(default_factory=lambda: [0])  # a sign of life, even from a lone rank
    waiting: list[Callable[..., AbstractContextManager[Any]]] = field(default_factory=lambda: [_untimed])
    """The last of these is entered around each collective, to time it. One on the device passes `on_host=False`."""
    group: Any = None  # for the model's tensors. None is torch's default, of all the run's ranks
    group_name: str = ""  # by which compiled code finds that group
    is_rehearsed: bool = False  # the other ranks do not exist, so this one does the first's work too

    @property
    def is_first(self) -> bool:
        return self.rank == 0 or self.is_rehearsed

    def in_background(self) -> "Ranks":
        """Return the same ranks with another process group, so that a second thread's collectives stay separate."""
        host = torch.device("cpu")
        groups: dict[str, Any] = {"control_group": self.background_group, "meeting_group": None}
        return replace(self, device=host, meetings=[0], waiting=[_untimed], **groups)

    def divided(self, parts: Sequence[Sequence[int]], name: str, is_exclusive: bool = False) -> "Ranks":
        """Return this rank's subgroup, renumbered from 0. All the run's ranks must make the same calls.

        Calls with the same `parts` share a process group, unless it `is_exclusive` to this name. A rank creates only
        its own groups, so that its start-up does not grow with the world.
        """
        if len(parts) == 1 and not is_exclusive:
            return replace(self, is_rehearsed=False)
        own = list(next(part for part in parts if self.rank in part))
        key = (tuple(map(tuple, parts)), is_exclusive and name)
        if key not in _groups:
            _groups[key] = dist.new_group(own, use_local_synchronization=True, group_desc=name)
        group = _groups[key]
        groups = {"group": group, "control_group": group, "meeting_group": None, "group_name": group.group_name}
        return replace(self, rank=own.index(self.rank), size=len(own), is_rehearsed=False, **groups)

    @contextmanager
    def timed(self, timer: Callable[..., AbstractContextManager[Any]]) -> Iterator[None]:
        self.waiting.append(timer)
        try:
            yield
        finally:
            self.waiting.pop()

    def sum(self, values: Sequence[Tensor | float]) -> list[float]:
        """Return the sums over the ranks, in fp64. A tensor stands for its elements, and adds no wait of its own."""
        if self.size == 1:
            has_tensors = any(isinstance(value, Tensor) for value in values)
            return self._vector(values).tolist() if has_tensors else [float(value) for value in values]
        totals = self._vector(values)
        with self.waiting[-1](on_host=False):  # the host also waits for the passes that its GPU has queued
            dist.all_reduce(totals, group=self.control_group)
            return totals.tolist()

    def max(self, values: Sequence[Tensor | float]) -> list[float]:
        """Return the largest of each value over the ranks."""
        largest = self._vector(values)
        if self.size > 1:
            with self.waiting[-1](on_host=False):
                dist.all_reduce(largest, dist.ReduceOp.MAX, group=self.control_group)
        return largest.tolist()

    def sum_each(self, parts: Mapping[str, Sequence[Tensor | float]]) -> dict[str, list[float]]:
        """Return the `sum` of each part, from a single collective."""
        totals = iter(self.sum([value for part in parts.values() for value in part]))
        sizes = {name: sum(map(_count_of, part)) for name, part in parts.items()}
        return {name: list(islice(totals, size)) for name, size in sizes.items()}

    def _vector(self, values: Sequence[Tensor | float]) -> Tensor:
        device = torch.device("cpu") if self.device.type == "mps" else self.device  # MPS has no fp64
        parts = []
        for is_tensor, run in groupby(values, lambda value: isinstance(value, Tensor)):
            items: list[Any] = list(run)
            tensors = items if is_tensor else [torch.tensor(items, dtype=torch.float64)]
            parts += [each.detach().to(device, non_blocking=device.type == "cuda").flatten() for each in tensors]
        return torch.cat([part.double() for part in parts]) if parts else torch.zeros(0, device=device)

    def any(self, flag: bool) -> bool:
        return self.sum([flag])[0] > 0

    def gather(self, value: Value) -> list[Value]:
        """Return the list of all ranks' values, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            with self.waiting[-1]():
                dist.all_gather_object(values, value, group=self.control_group)
        return values

    def gather_on_host(self, value: Value) -> list[Value]:
        """Do what `gather` does, for values too large to pass through a GPU. All the run's ranks must call it."""
        if self.size == 1:
            return [value]
        members = dist.get_process_group_ranks(self.control_group)
        if (key := (self.control_group, "host")) not in _groups:
            _groups[key] = new_host_group("host", members)
        return replace(self, control_group=_groups[key]).gather(value)

    def share(self, value: Value) -> Value:
        """Broadcast the first rank's value, and return it."""
        box = [value]
        if self.size > 1 and not self.is_rehearsed:
            with self.waiting[-1]():
                dist.broadcast_object_list(box, group=self.control_group, group_src=0)
        return box[0]

    def merged_on_first(self, value: Value, merge: Callable[[list[Value]], Value]) -> Value:
        """Return, on the first rank, the merge of all ranks' values. Elsewhere it is only a part of that.

        The values climb a binary tree whose branches are runs of ranks, so each rank talks to at most three others.
        """
        parent, children = _place_in_tree(self.rank, self.size)
        if self.is_rehearsed:
            parent, children = None, []
        values = [value] * (1 + len(children))
        with self.waiting[-1]():
            for index, child in enumerate(children, 1):
                dist.recv_object_list(box := [value], group=self.control_group, group_src=child)
                values[index] = box[0]
            merged = merge(values)
            if parent is not None:
                dist.send_object_list([merged], group=self.control_group, group_dst=parent)
        return merged

    @contextmanager
    def together(self, patience: timedelta | None = None) -> Iterator[None]:
        """Run a block. If it fails on any rank, it fails on all, and none is left waiting.

        The block must hold no collective, apart from nested blocks like itself. With `patience` it may: a rank that
        fails then waits only so long for the others, which may be stuck in one, before it raises alone.
        """
        with self.ahead_of_meeting(patience):
            yield
        self.meet()

    @contextmanager
    def ahead_of_meeting(self, patience: timedelta | None = None) -> Iterator[None]:
        """Run a block as `together` does, but leave it to the next collective, which must be `meet`, to check."""
        try:
            yield
        except Exception as error:
            if not is_shared(error):
                self._meet(error, patience=patience)
            raise

    def meet(self, numbers: Sequence[float] = ()) -> list[float]:
        """Raise if a block ahead of this meeting failed on any rank, and otherwise return the `sum` of the numbers."""
        totals = self._meet(None, numbers[:_CARRIED])
        return totals + self.sum(numbers[_CARRIED:]) if len(numbers) > _CARRIED else totals

    def around_users_code(self) -> AbstractContextManager[None]:
        return self.together(patience=USERS_CODE_PATIENCE)

    def roll_call(self) -> None:
        """Raise on all ranks if some have left the user's code. Call it before a collective that such code triggers."""
        self._meet(None, is_roll_call=True)

    def _meet(
        self,
        failure: Exception | None,
        numbers: Sequence[float] = (),
        patience: timedelta | None = None,
        is_roll_call: bool = False,
    ) -> list[float]:
        """Raise on every rank if any has failed, and otherwise return the sums of the numbers."""
        self.meetings[0] += 1
        counts = [failure is not None, is_roll_call, *numbers] + [0.0] * (_CARRIED - len(numbers))
        if self.size > 1:
            vector = torch.tensor(counts, dtype=torch.float64) if self.meeting_group else self._vector(counts)
            group = self.meeting_group or self.control_group
            options = dist.AllreduceOptions()
            if patience:
                options.timeout = patience  # for gloo. NCCL takes it in `wait`.
            try:
                with self.waiting[-1]():
                    group.allreduce([vector], options).wait(patience or timedelta(0))
                    counts = vector.tolist()
            except RuntimeError:
                if failure is None:
                    raise
                return []
        failures, callers, *totals = map(float, counts)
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
        return totals[: len(numbers)]


def _count_of(value: Tensor | float) -> int:
    return value.numel() if isinstance(value, Tensor) else 1


def _place_in_tree(rank: int, size: int) -> tuple[int | None, list[int]]:
    """Return a rank's parent and children. The first of each run of ranks is the parent of both halves of the rest."""
    parent, run = None, range(size)
    while True:
        middle = (len(run) + 2) // 2
        halves = [half for half in (run[1:middle], run[middle:]) if half]
        if run[0] == rank:
            return parent, [half[0] for half in halves]
        parent, run = run[0], next(half for half in halves if rank in half)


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
        os.environ.update(rank_variables(os.environ))
    size = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
    local_rank = int(os.environ.setdefault("LOCAL_RANK", "0"))  # DeepSpeed requires it
    device = pick_device(local_rank, size, any_device)
    if device.index is not None:
        if local_rank >= (count := torch.get_device_module(device).device_count()):
            raise InputError(f"this host has {count} GPUs for more ranks; start one rank for each")
        torch.get_device_module(device).set_device(device)
    if device.type == "cuda":
        hardware.let_segments_grow()
    if not dist.is_initialized():
        start_process_group(device.type, size)
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1)
    if size == 1:
        return Ranks(local_size=local_size, device=device)
    world: Any = dist.group.WORLD
    meets_on_the_host = device.type == "cuda" and size <= _MOST_THAT_MEET_ON_THE_HOST
    ranks = Ranks(
        dist.get_rank(),
        size,
        local_size,
        device,
        control_group=dist.new_group(group_desc="control", timeout=torch_private.default_timeout()),
        background_group=new_host_group("background"),
        meeting_group=new_host_group("meetings") if meets_on_the_host else None,
        group_name=world.group_name,
        is_rehearsed=dist.get_backend() == STAND_IN,
    )
    ranks.in_background().meet()  # connects the neighbours, so that a save notices at once if one has died
    if meets_on_the_host:
        ranks.meet()  # connects them now, since a rank that has failed may wait only so long
    return ranks


def pick_device(local_rank: int = 0, ranks: int = 1, any_device: bool = False) -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", local_rank)
    if any_device and torch.xpu.is_available():
        return torch.device("xpu", local_rank)
    if any_device and ranks == 1 and torch.mps.is_available():  # MPS has no collectives
        return torch.device("mps")
    return torch.device("cpu")
