"""How long a save of the 124M GPT holds training up: megatrain's, and DeepSpeed's `save_checkpoint`.

    python benchmarks/save_stall.py [--rounds 3] [--folder DIR]

One run makes the two kinds of save in turn: its own, and that of a stock ZeRO-2 engine with a model of the same size.
The stall is the time that the loop waits. The time lost also counts how much slower the next iterations are, while the
save shares the processor with them.
"""

import argparse
import json
import os
import shutil
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import torch
from turns import DEVICE, PRECISION

import megatrain

GAP = 10  # iterations between saves, the last 3 of which are taken for undisturbed
LENGTH = 128


def stock_engine() -> Any:
    """After one step, so that it has Adam's moments to save."""
    import deepspeed
    import transformers

    config = {
        "train_micro_batch_size_per_gpu": 1,
        "optimizer": {"type": "AdamW", "params": {"torch_adam": True}},
        "zero_optimization": {"stage": 2, "reduce_bucket_size": 10**7},
        "bf16": {"enabled": PRECISION == "bf16"},
    }
    engine, *_ = deepspeed.initialize(model=transformers.GPT2LMHeadModel(transformers.GPT2Config()), config=config)
    tokens = torch.arange(LENGTH, device=DEVICE)[None]
    engine.backward(engine(tokens, labels=tokens).loss)
    engine.step()
    return engine


class DeepSpeedsSaves(megatrain.Callback):
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.stalls: list[float] = []
        self.durations: list[float] = []

    def on_train_begin(self, trainer: Any) -> None:
        self.engine = stock_engine()

    def on_iteration_begin(self, trainer: Any) -> None:
        if trainer.progress.iteration % GAP == GAP - 4:  # untimed: DeepSpeed leaves its files to the page cache
            shutil.rmtree(self.folder, ignore_errors=True)
            os.sync()
        self.began = time.perf_counter()

    def on_iteration_end(self, trainer: Any, result: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.durations.append(time.perf_counter() - self.began)
        if trainer.progress.iteration % (2 * GAP) == GAP and not trainer.is_complete:
            started = time.perf_counter()
            self.engine.save_checkpoint(str(self.folder))
            self.stalls.append(time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", help="where to save; default: the temporary folder")
    flags = parser.parse_args()
    tokens = torch.randint(50257, (64, LENGTH + 1), generator=torch.Generator().manual_seed(0))
    with tempfile.TemporaryDirectory(dir=flags.folder) as folder:
        theirs, run = DeepSpeedsSaves(Path(folder, "deepspeed")), Path(folder, "run")
        megatrain.pretrain(
            preset="gpt2",
            vocab_size=50257,
            train_data=[{"tokens": row[:-1], "labels": row[1:]} for row in tokens],
            global_batch_size=1,
            zero_stage=2,
            compile=False,
            train_iters=(2 * flags.rounds + 1) * GAP,
            save=run,
            save_interval=2 * GAP,
            keep_last=1,
            callbacks=[theirs],
        )
        entries = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
        ours = [entry for entry in entries if entry["event"] == "checkpoint"]

    windows = [theirs.durations[start:stop] for start, stop in pairwise(range(GAP, len(theirs.durations) + 1, GAP))]
    slowed = [sum(window) - GAP * median(window[-3:]) for window in windows]
    ratios = []
    for number, (their_stall, our) in enumerate(zip(theirs.stalls, ours, strict=False)):
        stall, (their_drag, our_drag) = our["stall_ms"] / 1000, slowed[2 * number : 2 * number + 2]
        ratios.append((stall / their_stall, (stall + our_drag) / (their_stall + their_drag)))
        print(
            f"megatrain: stall {stall:.2f} s, lost {stall + our_drag:.2f} s, on disk after "
            f"{our['duration_ms'] / 1000:.1f} s; "
            f"DeepSpeed: stall {their_stall:.2f} s, lost {their_stall + their_drag:.2f} s"
        )
    stall, lost = map(median, zip(*ratios, strict=True))
    print(f"megatrain / DeepSpeed: {stall:.2f}x the stall, {lost:.2f}x the time lost")


if __name__ == "__main__":
    main()
