"""What the ranks' history costs a run of thousands of ranks, and `megatrain logs` to read it and draw its page.

    python benchmarks/many_ranks.py [--ranks 4096] [--iterations 100000] [--keep FOLDER]

The run is simulated. metrics.jsonl has a record for every iteration. The history goes through the run's own analysis
and writer every 100, which is enough to fill it many times. One rank slows by a tenth after two thirds of the run.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from data_scale import run_child

from megatrain.logs.rank_history import FILE_NAME, Frame, Places, RankHistoryWriter
from megatrain.monitor.causes import CauseFinder

INTERVAL, STAGES = 100, 4
TIMERS = {"forward": 600, "backward": 1200, "all-reduce": 100, "optimizer": 90, "batch generator": 2}
TIMERS |= {"data loader": 1, "callbacks": 8, "communication": 150, "pipeline bubble": 120}
GPU = {"clock_mhz": 1980, "temperature_c": 66, "power_w": 650}


def simulate(run: Path, ranks: int, iterations: int) -> float:
    """Write a run's logs, and return the first rank's processor seconds on the history at a log line."""
    chance, slow, onset = np.random.default_rng(0), ranks // 3, 2 * iterations // 3
    places = Places([f"node{rank // 8:04}" for rank in range(ranks)], [rank * STAGES // ranks for rank in range(ranks)])
    finder, writer, seconds = CauseFinder(places.stages), RankHistoryWriter(run / FILE_NAME, places), 0.0
    shape = (ranks, min(INTERVAL, 2**17 // ranks))
    zeros, elements, noise = np.zeros(shape), np.full(shape, 8192.0), chance.normal(1730, 15, (2 * ranks, shape[1]))
    with (run / "metrics.jsonl").open("w") as metrics:
        for since in range(0, iterations, INTERVAL):
            work = noise[chance.integers(ranks) :][:ranks].copy()
            work[slow] += (delay := 200 * np.clip((since + INTERVAL - onset) / INTERVAL, 0, 1))
            wall = zeros + work.max(0) + 220
            series = defaultdict(zeros.view, wall=wall, communication=wall - work, elements=elements)
            figures = {f"timers_ms.{name}": chance.normal(ms, ms / 100, ranks) for name, ms in TIMERS.items()}
            figures |= {f"gpu.{name}": chance.normal(value, value / 50, ranks) for name, value in GPU.items()}
            figures["gpu.clock_mhz"][slow] -= 2 * delay
            figures["gpu.temperature_c"][slow] += delay / 10
            began = time.process_time()
            causes = finder.find(series, since == 0)
            writer.add(Frame(since, since + INTERVAL, since == 0, wall.mean(), causes.figures | figures))
            seconds += time.process_time() - began
            for iteration, scale in enumerate(chance.normal(1, 0.01, INTERVAL), since + 1):
                timers = {name: round(ms * scale, 3) for name, ms in TIMERS.items()}
                record = {"event": "train", "iteration": iteration, "loss": 2 + 8 * scale / iteration**0.3}
                record |= {"lr": 3e-4, "grad_norm": scale, "global_batch_size": ranks, "skipped": 0, "nan": 0}
                record |= {"iteration_ms": wall[0, 0] * scale, "causes_ms": causes.costs_ms, "time": 2.2 * iteration}
                print(
                    json.dumps(record | dict.fromkeys(["timers_ms", "timers_min_ms", "timers_max_ms"], timers)),
                    file=metrics,
                )
                memory = {"event": "memory", "iteration": iteration, "allocated_mb": 60e3, "max_allocated_mb": 71e3}
                print(json.dumps(memory), file=metrics)
    print(f"rank {slow:,} slows at iteration {onset + 1:,}")
    return seconds / (iterations / INTERVAL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=4096)
    parser.add_argument("--iterations", type=int, default=100_000)
    parser.add_argument("--keep", type=Path, help="a new folder for the run and its page")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        (run := flags.keep or Path(temporary)).mkdir(exist_ok=True)
        print(f"the first rank computes {1000 * simulate(run, flags.ranks, flags.iterations):.0f} ms at a log line")
        print(
            "reading it and drawing the page:", run_child("-m", "megatrain", "logs", run, "--html", run / "page.html")
        )
        print(", ".join(f"{path.name} {path.stat().st_size / 1e6:.2f} MB" for path in sorted(run.iterdir())))
        report = subprocess.run([sys.executable, "-m", "megatrain", "logs", run], capture_output=True, text=True).stdout
        print(report[report.find("  1. ") :])


if __name__ == "__main__":
    main()
