"""How long `megatrain logs` takes, and how much memory, on an ordinary log and on one of 1 GB.

    python benchmarks/reading_logs.py RUN [--megabytes 1024]

The large logs repeat the lines of a run folder's metrics.jsonl and train.log with new iterations and times, or are
100,000 of DeepSpeed's short timer lines over and over, which is the most records that a gigabyte holds.
"""

import argparse
import json
import random
import re
import tempfile
from collections.abc import Callable
from itertools import count
from pathlib import Path

from data_scale import run_child

from megatrain.monitor.run_logger import iteration_line, timer_lines


def writers(run: Path) -> dict[str, Callable[[int], str]]:
    lines = (run / "metrics.jsonl").read_text().splitlines()
    last = [record for record in map(json.loads, lines) if record["event"] == "train"][-1]
    form = "[Rank 0] time (ms) | fwd: # | bwd: # | bwd_inner: # | bwd_allreduce: # | step: #"
    deepspeed_lines = [re.sub("#", lambda _: f"{random.uniform(5, 200):.2f}", form) for _ in range(100_000)]

    def record(iteration: int) -> dict:
        timers = {name: round(time * random.uniform(0.7, 1.3), 3) for name, time in last["timers_ms"].items()}
        return last | {"iteration": iteration, "loss": 2 + random.random() / 10, "timers_ms": timers}

    def text(iteration: int) -> str:
        each = record(iteration)
        return "\n".join([iteration_line(each, 10**7), *timer_lines(each, 1)])

    def deepspeeds(iteration: int) -> str:
        return deepspeed_lines[iteration % len(deepspeed_lines)]

    return {"metrics.jsonl": lambda iteration: json.dumps(record(iteration)), "text": text, "DeepSpeed": deepspeeds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("--megabytes", type=int, default=1024)
    flags = parser.parse_args()
    print(f"{flags.run}:", run_child("-m", "megatrain", "logs", flags.run))
    for name, write in writers(flags.run).items():
        with tempfile.NamedTemporaryFile("w") as file:
            size = 0
            for records in count(1):
                size += file.write(write(records) + "\n")
                if size >= flags.megabytes * 2**20:
                    break
            file.flush()
            print(f"{name}, {records:,} records:", run_child("-m", "megatrain", "logs", file.name), flush=True)


if __name__ == "__main__":
    main()
