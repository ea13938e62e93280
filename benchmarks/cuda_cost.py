"""What one iteration asks of an H100, in megatrain and in its peers. These are counts, and no speeds.

    python -m tests.cuda --hollow --torch 2.16.0 python benchmarks/cuda_cost.py [--models gpt2] [--profile]

It runs under the null CUDA runtime, at full size, with one pass in bf16. No side is asked to recompute, and megatrain
has its defaults. Llama 8B is the first of 8 ranks, under ZeRO-3 or FSDP. torchtitan has no GPT, so a compiled plain
loop takes its place for those. Its CUDA graphs are off, so that its kernels can be counted. Every side's allocator has
expandable segments. docs/performance.md says what each column counts.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from contenders import TORCHTITANS_MODELS, Case, run_megatrain, run_plain_loop, torchtitan_command, trainer_command
from peers import meter
from turns import Command, own_command

from megatrain.engine.contract import StepResult
from megatrain.models.initial_weights import InitialWeights
from megatrain.training.trainer import Trainer
from tests.cuda import IS_HOLLOW

CASES = {
    "gpt2": Case("gpt2", 50_257, batch=16),
    "gpt-1.3b": Case("gpt-1.3b", 50_257, batch=8),
    "llama-8b": Case("llama3-8b", 128_256, batch=1, ranks=8),
}
COMMANDS: dict[str, Callable[[Case, int], Command]] = {
    "Trainer, compiled": partial(trainer_command, compiles=True),
    "torchtitan": partial(torchtitan_command, cuda_graphs=False),
}
SIDES = ["megatrain", *COMMANDS, "plain loop, compiled"]
COLUMNS = {  # with their units and forms
    "launches": ("Launches", 1, ",.0f"),
    "waits": ("Waits", 1, ".0f"),
    "moved": ("Moved, GiB", 2**30, ".1f"),
    "flops": ("TFLOP", 1e12, ".2f"),
    "sent": ("Sent, GiB", 2**30, ".2f"),
    "peak": ("Peak, GiB", 2**30, ".2f"),
}


def after_each_iteration(action: Callable[[], None]) -> None:
    """Do what a callback would, without the meeting of the ranks that follows each hook of a user's."""
    train_step = Trainer.train_step

    def step_and_act(trainer: Trainer) -> StepResult:
        result = train_step(trainer)
        assert not result.skipped, "a skipped iteration takes no step"
        action()
        return result

    Trainer.train_step = step_and_act  # type: ignore[method-assign, assignment]


def run_side(side: str, case: Case, folder: Path) -> None:
    if side != "megatrain":
        run_plain_loop(case, meter.STEPS, folder, meter.Meter(case.ranks).end_step)
        return
    InitialWeights.read = lambda self, name, start, stop: torch.empty(stop - start)  # type: ignore[method-assign]
    after_each_iteration(meter.Meter(case.ranks).end_step)
    stage = 3 if case.ranks > 1 else 0
    run_megatrain(case, 2 * meter.STEPS, folder, stage, callbacks=[], log_interval=100, compile=True)


def count(side: str, name: str) -> dict[str, Any]:
    command = own_command(side, "--models", name)
    if side in COMMANDS:
        python, *script_and_job = COMMANDS[side](CASES[name], meter.STEPS)
        command = [python, meter.__file__, *script_and_job]
    environment = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True", "NULL_CUDA_CARDS": "1"}
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if meter.COUNTED not in done.stdout:
        sys.exit(f"{done.stdout}\n{side} ended with status {done.returncode}")
    return json.loads(done.stdout.partition(meter.COUNTED)[2].splitlines()[0])


def row(name: str, costs: Counter[str]) -> str:
    return f"| {name} | {' | '.join(f'{costs[key] / unit:{form}}' for key, (_, unit, form) in COLUMNS.items())} |"


def race(name: str, sides: list[str], profiles: bool) -> None:
    case = CASES[name]
    print(f"\n{name}, {case.batch} x {case.settings.data.seq_length} tokens on each of {case.ranks} cards\n")
    print(f"| | {' | '.join(heading for heading, *_ in COLUMNS.values())} |\n{'| --- ' * (1 + len(COLUMNS))}|")
    for side in sides:
        facts = count(side, name)
        kernels = {kernel: Counter(costs) for kernel, costs in facts["kernels"].items()}
        print(row(side, sum(kernels.values(), Counter(waits=len(facts["waits"]), peak=facts["peak"]))), flush=True)
        if profiles:
            for kernel in sorted(kernels, key=lambda kernel: -kernels[kernel]["moved"]):
                print(row(f"- {kernel[:70]}", kernels[kernel]))
            for wait, times in Counter(facts["waits"]).items():
                print(row(f"- {wait}", Counter(waits=times)), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--sides", nargs="+", choices=SIDES, help="default: all that apply")
    parser.add_argument("--profile", action="store_true", help="list each side's kernels and waits")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if not IS_HOLLOW:
        parser.error("run it under `python -m tests.cuda --hollow`")
    if flags.side:
        with tempfile.TemporaryDirectory() as folder:
            run_side(flags.side, CASES[flags.models[0]], Path(folder))
    print(f"torch {torch.__version__}")
    for name in flags.models:
        absent = "plain loop, compiled" if CASES[name].preset in TORCHTITANS_MODELS else "torchtitan"
        race(name, flags.sides or [side for side in SIDES if side != absent], flags.profile)


if __name__ == "__main__":
    main()
