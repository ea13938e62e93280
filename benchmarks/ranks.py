"""What a second rank costs: two ranks with a core each, against twice one rank with one core.

    python benchmarks/ranks.py [--stages 1 2 3] [--steps 4] [--splits]

Each rank takes 4 passes of the 30M GPT in an iteration. Two cores may share a cache, or be two threads of one, so two
runs that have nothing to do with each other are timed too: they show what communication is not to blame for.
With --splits, the two ranks split the model instead, on the same batch.
"""

import argparse
import os
import socket
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from contenders import CASES, run_megatrain
from speed import WARM_UP_STEPS
from turns import PRECISION, Command, own_command, run_sides, spread

CASE, PASSES = replace(CASES["gpt-30m"], batch=4), 4
LAYOUTS: dict[str, dict[str, Any]] = {f"ZeRO-{stage}": {"stage": stage} for stage in range(4)}
SPLITS: dict[str, dict[str, Any]] = {
    "Tensor 2": {"stage": 1, "tensor_model_parallel_size": 2},
    "Tensor 2, not sequence-parallel": {"stage": 1, "tensor_model_parallel_size": 2, "sequence_parallel": False},
    "Context 2": {"stage": 1, "context_parallel_size": 2},
}


def on_cores(layout: str, count: int, together: bool) -> list[Command]:
    """Return a command for each of the first cores: the ranks of one run, or else a run each."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        world = [f"WORLD_SIZE={count}", "MASTER_ADDR=127.0.0.1", f"MASTER_PORT={server.getsockname()[1]}"]
    commands = []
    for rank, core in enumerate(sorted(os.sched_getaffinity(0))[:count]):
        variables = [*world, f"RANK={rank}", f"LOCAL_RANK={rank}"] if together else []
        commands.append(["env", "OMP_NUM_THREADS=1", *variables, "taskset", "-c", str(core), *own_command(layout)])
    return commands


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--stages", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--steps", type=int, default=4, help="timed steps of each side")
    parser.add_argument("--splits", action="store_true")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    steps = WARM_UP_STEPS + flags.steps
    if flags.side is not None:
        total = PASSES * CASE.batch * int(os.environ.get("WORLD_SIZE", 1))
        with tempfile.TemporaryDirectory() as folder:
            run_megatrain(CASE, steps, Path(folder), global_batch_size=total, **(LAYOUTS | SPLITS)[flags.side])
        return
    commands = {"One rank": on_cores("ZeRO-1", 1, together=False), "Two runs": on_cores("ZeRO-1", 2, together=False)}
    layouts = SPLITS if flags.splits else [f"ZeRO-{stage}" for stage in flags.stages]
    commands |= {layout: on_cores(layout, 2, together=True) for layout in layouts}
    turns = run_sides(commands, steps, commands=commands)
    seconds = {side: [taken for taken, _ in each[WARM_UP_STEPS:]] for side, each in turns.items()}
    print(f"{PRECISION}\n\n| | Seconds for an iteration | Of twice one rank's speed | Of two runs' |")
    print("| --- " * 4 + "|")
    for side, own in seconds.items():
        shares = [[a / b for a, b in zip(seconds[base], own, strict=True)] for base in ("One rank", "Two runs")]
        print(f"| {side} | {spread(own, '.2f')} | {' | '.join(spread(share, '.0%') for share in shares)} |")


if __name__ == "__main__":
    main()
