"""Exits a rank that waits for a hung or failed one, and reports which. Nothing else can interrupt a collective."""

import json
import os
import sys
import threading
import time
import traceback
import uuid
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import timedelta
from types import TracebackType
from typing import Any, NoReturn, TypedDict

import torch.distributed as dist

from megatrain.distributed.launch import this_process
from megatrain.distributed.ranks import Ranks, is_shared, report_of
from megatrain.errors import InputError, MegatrainError

_DEFAULT_MINUTES = 30
_TICK_SECONDS = 0.5
_ANSWER_SECONDS = 5  # for the other ranks' watchdogs, and for the main thread to notice a failure itself


class StatusStore:
    """Messages between ranks when collectives fail, kept in the rendezvous store. If that has died, it looks empty."""

    def __init__(self, ranks: Ranks) -> None:
        store = dist.distributed_c10d._get_default_store() if ranks.size > 1 else dist.HashStore()
        self._store = dist.PrefixStore(f"megatrain/{ranks.share(uuid.uuid4().hex)}", store)
        self._is_gone = False

    def post(self, key: str, value: Any) -> None:
        """Set a key, unless it already has a value."""
        self._call("compare_set", key, "", json.dumps(value))

    def replace(self, key: str, value: Any) -> None:
        self._call("set", key, json.dumps(value))

    def read(self, key: str) -> Any:
        found = self._call("check", [key]) and self._call("get", key)
        return json.loads(found) if found else None

    def await_all(self, keys: list[str], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._call("check", keys) is False and time.monotonic() < deadline:
            time.sleep(0.05)

    def _call(self, method: str, *arguments: Any) -> Any:
        try:
            return None if self._is_gone else getattr(self._store, method)(*arguments)
        except RuntimeError:
            self._is_gone = True  # torch prints a long warning at each failed call
            return None


class RankState(TypedDict):
    process: str
    collectives: dict[str, int]
    stack: str


def process_groups() -> list[Any]:
    return list(dist.distributed_c10d._world.pg_map) if dist.is_initialized() else []


def collectives_begun() -> dict[str, int]:
    """Return how many collectives this rank has begun in each group. A rank with fewer than another is late."""
    return {group.group_name: group._get_sequence_number_for_group() for group in process_groups()}


def rank_state() -> RankState:
    frames = sys._current_frames()
    parts = []
    for thread in threading.enumerate():
        is_working = thread is threading.main_thread() or thread.name.startswith(("megatrain-save", "megatrain-pre"))
        if is_working and thread.ident in frames:
            parts += [f" thread {thread.name}\n", *traceback.format_stack(frames[thread.ident])]
    return {"process": this_process(), "collectives": collectives_begun(), "stack": "".join(parts)}


def hang_report(answers: Mapping[int, RankState], size: int, minutes: float, suspect: int | None = None) -> str:
    """Return the stacks and the diagnosis of a hang. `suspect` is the rank to name if no other could be asked."""
    silent = [rank for rank in range(size) if rank not in answers] if suspect is None else [suspect]
    furthest: Counter[str] = Counter()
    for answer in answers.values():
        furthest |= Counter(answer["collectives"])
    behind = [
        rank
        for rank, answer in answers.items()
        if size == 1 or any(count < furthest[group] for group, count in answer["collectives"].items())
    ]
    if silent:
        verdict = f"{_named(silent)} late, and gave no answer, so look at that host and the network to it"
    elif len(behind) == size > 1:
        verdict = "the ranks wait in different collectives, so look for code that not all of them run"
    elif behind:
        verdict = f"{_named(behind)} late ({', '.join(answers[rank]['process'] for rank in behind[:8])})"
    else:
        verdict = "all ranks have begun the same collectives, so look at their stacks and at the network"
    stacks = [f"stack of rank {rank} ({answer['process']}):\n{answer['stack']}" for rank, answer in answers.items()]
    return "".join(stacks) + (
        f"megatrain: error: no progress for {minutes:g} minutes: {verdict}; if the work is only slow, "
        "raise --distributed-timeout-minutes"
    )


def _named(ranks: list[int]) -> str:
    return f"rank {ranks[0]} is" if len(ranks) == 1 else f"ranks {', '.join(map(str, ranks))} are"


class Watchdog:
    """Runs two threads on each rank: one talks to the status store, and one keeps time, since the store may hang."""

    def __init__(self, ranks: Ranks, minutes: float | None, note: Callable[[str], None]) -> None:
        self._ranks = ranks
        self._note = note
        self._status = StatusStore(ranks)
        default = _DEFAULT_MINUTES if ranks.size > 1 else 0
        self._minutes = default if minutes is None else minutes
        self._closed = threading.Event()
        self._threads: list[threading.Thread] = []
        self._is_stalled = False
        self._answers: dict[int, RankState] = {}
        self._failure: tuple[int, str, int] | None = None  # the first: its rank, message and exit code

    def __enter__(self) -> None:
        self.extend_torch_timeout()
        if self._minutes or self._ranks.size > 1:
            self._threads.append(threading.Thread(target=self._listen, name="megatrain-watchdog", daemon=True))
        if self._minutes:
            self._threads.append(threading.Thread(target=self._time, name="megatrain-watchdog", daemon=True))
        for thread in self._threads:
            thread.start()

    def extend_torch_timeout(self) -> None:
        """Lengthen torch's own timeout, which would otherwise end the run first without naming a rank."""
        if self._ranks.size == 1:
            return
        for group in process_groups():
            group.set_timeout(timedelta(minutes=self._minutes + 5) if self._minutes else timedelta(days=30))

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        self._closed.set()
        for thread in self._threads:  # one that is still inside torch when Python exits would abort the process
            thread.join(_ANSWER_SECONDS)
        if not isinstance(error, Exception) or is_shared(error) or self._ranks.size == 1:
            return
        kind_of, message = report_of(error)
        self._status.post("failure", [self._ranks.rank, message, kind_of.exit_code])
        self._poll_failure()
        self._status.await_all(self._keys("heard"), _ANSWER_SECONDS)  # the status store may go with this process
        if self._failure and self._failure[0] != self._ranks.rank and _is_lost_connection(error):
            rank, message, code = self._failure
            raise (InputError if code == InputError.exit_code else MegatrainError)(
                f"on rank {rank}: {message}"
            ) from None

    def _time(self) -> None:
        """Report a hang at the timeout. It counts ticks and not clock time, so a suspended job is not taken to hang."""
        last = None
        waited = 0.0
        limit = 60 * self._minutes
        while not self._closed.wait(_TICK_SECONDS):
            now = (self._ranks.meetings[0], collectives_begun())
            last, waited = now, waited + _TICK_SECONDS if now == last else 0
            self._is_stalled = waited >= max(limit / 2, limit - 3 * _ANSWER_SECONDS)
            # A tick may have passed unseen, and the report takes one.
            if waited and waited + 2 * _TICK_SECONDS >= limit:
                self._report_hang()

    def _listen(self) -> None:
        while not self._closed.wait(_TICK_SECONDS):
            self._exchange_states()
            if self._poll_failure() and self._failure and not self._closed.wait(_ANSWER_SECONDS):
                rank, message, code = self._failure
                self._exit(f"megatrain: error: on rank {rank}: {message}", code, quietly=not self._reports_for(rank))

    def _exchange_states(self) -> None:
        """Exchange stacks and collective counts shortly before the timeout, so that the report need not wait."""
        keys = self._keys("whereabouts")
        if self._is_stalled:
            self._status.replace(keys[self._ranks.rank], own := rank_state())
            self._answers[self._ranks.rank] = own
            for rank in (rank for rank in range(self._ranks.size) if rank not in self._answers):
                if answer := self._status.read(keys[rank]):
                    self._answers[rank] = answer
        elif self._answers:
            self._answers = {}
            self._status.replace(keys[self._ranks.rank], None)

    def _poll_failure(self) -> bool:
        self._failure = self._failure or self._status.read("failure")
        if self._failure:
            self._status.post(f"heard/{self._ranks.rank}", True)
        return self._failure is not None

    def _reports_for(self, failed_rank: int) -> bool:
        return self._ranks.rank == (1 if failed_rank == 0 else 0)

    def _report_hang(self) -> NoReturn:
        answers = dict(sorted({**self._answers, self._ranks.rank: rank_state()}.items()))
        reports = self._ranks.rank == min(answers)
        if not reports:
            time.sleep(_ANSWER_SECONDS)  # a launcher ends all ranks when the first leaves
        is_cut_off = len(answers) == 1 and not self._ranks.is_first  # from the status store, which is the first rank's
        report = hang_report(answers, self._ranks.size, self._minutes, 0 if is_cut_off else None)
        self._exit(report, 1, quietly=not reports)

    def _keys(self, name: str) -> list[str]:
        return [f"{name}/{rank}" for rank in range(self._ranks.size)]

    def _exit(self, report: str, code: int, quietly: bool = False) -> NoReturn:
        if not quietly:
            with suppress(OSError):
                os.write(2, f"{report}\n".encode(errors="backslashreplace"))
            # On a thread of its own, since the disk may be what hangs.
            (writing := threading.Thread(target=self._note, args=(report,), daemon=True)).start()
            writing.join(1)
        os._exit(code)


def _is_lost_connection(error: Exception) -> bool:
    return isinstance(error, dist.DistError) or (type(error) is RuntimeError and "gloo" in str(error).lower())
