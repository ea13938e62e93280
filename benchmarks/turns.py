"""Runs the sides of a benchmark as processes that take turns, one step at a time while the others sleep.

A machine whose speed drifts then slows all sides alike.
"""

import subprocess
import sys
import time
from collections.abc import Iterable
from subprocess import PIPE, STDOUT
from typing import Any

import torch

import megatrain
from megatrain.utils import hardware
from megatrain.utils.hardware import memory_mb

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
PRECISION = "bf16" if hardware.computes_natively("bf16", DEVICE) else "fp32"
_TURN_ENDED = "turn ended, peak MB:"

Turn = tuple[float, float]  # its seconds, and the peak memory so far


def end_turn() -> None:
    """Report the end of a step, and sleep until the next is due."""
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    print(f"\n{_TURN_ENDED} {memory_mb(DEVICE)['max_allocated']}", flush=True)
    sys.stdin.readline()


class TakeTurns(megatrain.Callback):
    def on_iteration_end(self, trainer: Any, result: Any) -> None:
        end_turn()


def trainers_turns() -> Any:
    """The same callback, for the Hugging Face Trainer."""
    import transformers

    class TakeTurns(transformers.TrainerCallback):
        def on_step_end(self, *arguments: Any, **keywords: Any) -> None:
            end_turn()

    return TakeTurns()


def run_sides(sides: Iterable[str], steps: int, *flags: str) -> dict[str, list[Turn]]:
    """Start this script again with `--side` for each. A side's first turn includes its start-up."""
    processes, turns = {}, {}
    for side in sides:
        command = [sys.executable, *sys.argv, *flags, "--side", side]
        processes[side] = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=STDOUT, text=True)
        turns[side] = [_take_turn(processes[side], is_first=True)]
    for _ in range(steps - 1):
        for side, process in processes.items():
            turns[side].append(_take_turn(process))
    for process in processes.values():
        process.communicate()
    return turns


def _take_turn(process: "subprocess.Popen[str]", is_first: bool = False) -> Turn:
    assert process.stdin and process.stdout
    started, said = time.perf_counter(), []
    if not is_first:
        print(file=process.stdin, flush=True)
    for line in process.stdout:
        if line.startswith(_TURN_ENDED):
            return time.perf_counter() - started, float(line.split()[-1])
        said.append(line)
    sys.exit("".join(said))
