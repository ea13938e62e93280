"""Works out which rank the others wait for, and words the report."""

import os
import socket
import sys
import threading
import traceback
from collections.abc import Mapping
from typing import TypedDict

import torch.distributed as dist


class Whereabouts(TypedDict):
    process: str
    collectives: int
    stack: str


def collectives_begun() -> int:
    """By this rank, in all groups. Of ranks that stand still, the one with fewest has not joined the others."""
    groups = list(dist.distributed_c10d._world.pg_map) if dist.is_initialized() else []
    return sum(group._get_sequence_number_for_group() for group in groups)  # type: ignore[attr-defined]


def whereabouts() -> Whereabouts:
    frames, parts = sys._current_frames(), []
    for thread in threading.enumerate():
        is_working = thread is threading.main_thread() or thread.name.startswith(("megatrain-save", "megatrain-pre"))
        if is_working and thread.ident in frames:
            parts += [f" thread {thread.name}\n", *traceback.format_stack(frames[thread.ident])]
    process = f"process {os.getpid()} on {socket.gethostname()}"
    return {"process": process, "collectives": collectives_begun(), "stack": "".join(parts)}


def hang_report(answers: Mapping[int, Whereabouts], size: int, minutes: float, suspect: int | None = None) -> str:
    """`suspect` is the rank to name if the others could not even be asked."""
    silent = [rank for rank in range(size) if rank not in answers] if suspect is None else [suspect]
    fewest = min(answer["collectives"] for answer in answers.values())
    behind = [rank for rank, answer in answers.items() if answer["collectives"] == fewest]
    if silent:
        verdict = f"{_named(silent)} late, and gave no answer"
    elif len(behind) < size or size == 1:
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
