"""Works out which rank the others wait for, and words the report."""

import sys
import threading
import traceback
from collections import Counter
from collections.abc import Mapping
from typing import Any, TypedDict

import torch.distributed as dist

from megatrain.distributed.launch import this_process


class Whereabouts(TypedDict):
    process: str
    collectives: dict[str, int]
    stack: str


def process_groups() -> list[Any]:
    return list(dist.distributed_c10d._world.pg_map) if dist.is_initialized() else []


def collectives_begun() -> dict[str, int]:
    """By this rank, in each of its groups. A rank with fewer than another has not joined it."""
    return {group.group_name: group._get_sequence_number_for_group() for group in process_groups()}


def whereabouts() -> Whereabouts:
    frames, parts = sys._current_frames(), []
    for thread in threading.enumerate():
        is_working = thread is threading.main_thread() or thread.name.startswith(("megatrain-save", "megatrain-pre"))
        if is_working and thread.ident in frames:
            parts += [f" thread {thread.name}\n", *traceback.format_stack(frames[thread.ident])]
    return {"process": this_process(), "collectives": collectives_begun(), "stack": "".join(parts)}


def hang_report(answers: Mapping[int, Whereabouts], size: int, minutes: float, suspect: int | None = None) -> str:
    """`suspect` is the rank to name if the others could not even be asked."""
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
