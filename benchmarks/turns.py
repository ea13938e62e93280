"""Runs the sides of a benchmark as processes that take turns, one step at a time while the others sleep.

A machine whose speed drifts then slows all sides alike.
"""

import contextlib
import io
import os
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from statistics import median
from subprocess import PIPE, STDOUT
from typing import Any

import torch
from peers.turn import TURN_ENDED, end_turn

import megatrain
from megatrain.utils import hardware

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
PRECISION = os.environ.get("PRECISION") or ("bf16" if hardware.computes_natively("bf16", DEVICE) else "fp32")

Command = list[str]
Turn = tuple[float, float]  # its seconds, and the peak memory so far


class TakeTurns(megatrain.Callback):
    def on_iteration_end(self, trainer: Any, result: Any) -> None:
        end_turn()


class _Stopwatch(megatrain.Callback):
    """Times the iterations of a run that has the machine to itself."""

    def __init__(self) -> None:
        self._taken: list[float] = []

    def on_iteration_begin(self, trainer: Any) -> None:
        self._began = time.perf_counter()

    def on_iteration_end(self, trainer: Any, result: Any) -> None:
        self._taken.append(time.perf_counter() - self._began)

    @property
    def seconds(self) -> float:
        """The time of as many median iterations, so that neither compiling nor validation counts."""
        return len(self._taken) * median(self._taken)


def timed_run(**settings: Any) -> tuple[float, float]:
    """Pretrain in silence, and return the best validation loss and the seconds of training."""
    watch = _Stopwatch()
    with contextlib.redirect_stdout(io.StringIO()):
        scores = megatrain.pretrain(callbacks=[watch], **settings).best_scores
    assert scores is not None
    return scores["loss"], watch.seconds


def spread(values: Sequence[float], form: str) -> str:
    """Return the median and the range."""
    return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def own_command(side: str, *flags: str) -> Command:
    return [sys.executable, *sys.argv, *flags, "--side", side]


def run_sides(
    sides: Iterable[str], steps: int, *flags: str, commands: Mapping[str, list[Command]] | None = None
) -> dict[str, list[Turn]]:
    """Start a side's processes by their commands, or else one as this script. A first turn includes the start-up."""
    processes, turns = {}, {}
    for side in sides:
        own = (commands or {}).get(side) or [own_command(side, *flags)]
        processes[side] = [subprocess.Popen(each, stdin=PIPE, stdout=PIPE, stderr=STDOUT, text=True) for each in own]
        turns[side] = [_take_turn(processes[side], is_first=True)]
    for _ in range(steps - 1):
        for side, together in processes.items():
            turns[side].append(_take_turn(together))
    for together in processes.values():
        _wake(together)
        for process in together:
            process.communicate()
    return turns


def _take_turn(processes: "list[subprocess.Popen[str]]", is_first: bool = False) -> Turn:
    started = time.perf_counter()
    if not is_first:
        _wake(processes)
    peak = max(map(_peak_after_turn, processes))
    return time.perf_counter() - started, peak


def _wake(processes: "list[subprocess.Popen[str]]") -> None:
    for process in processes:
        print(file=process.stdin, flush=True)


def _peak_after_turn(process: "subprocess.Popen[str]") -> float:
    assert process.stdout
    said = []
    for line in process.stdout:
        if line.startswith(TURN_ENDED):
            return float(line.split()[-1])
        said.append(line)
    sys.exit("".join(said))
