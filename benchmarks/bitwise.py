"""What `--bitwise` costs in speed and memory, and in the loss that a run reaches.

    python benchmarks/bitwise.py cost [--model gpt2] [--steps 8] [--passes 1]
    python benchmarks/bitwise.py quality TEXT [--runs readme vocabulary passes] [--seeds 3]

In cost, the two sides take turns by steps, with the same threads. A log line is due only at every hundredth iteration,
as by default, and the time of its digest is given separately.
"""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from contenders import CASES, run_megatrain
from speed import WARM_UP_STEPS
from turns import DEVICE, PRECISION, run_sides, spread, timed_run

from megatrain.contracts import Piece
from megatrain.distributed.ranks import Ranks
from megatrain.engine.bitwise.digest import digest_of
from megatrain.utils import hardware

SCHEDULE = {"lr_decay_style": "cosine", "lr_decay_ratio": 0.1, "weight_decay": 0.1, "adam_beta2": 0.99}
COMMON = SCHEDULE | {"split": "90,10,0", "tokenizer": "char", "compile": False, "precision": PRECISION}


def sizes(layers: int, width: int, length: int, micro_batch: int, batch: int, iterations: int) -> dict[str, int]:
    model = {"num_layers": layers, "hidden_size": width, "num_attention_heads": 4, "seq_length": length}
    run = {"train_iters": iterations, "lr_warmup_iters": iterations // 20, "eval_interval": iterations}
    return model | run | {"micro_batch_size": micro_batch, "global_batch_size": batch}


RUNS: dict[str, dict[str, Any]] = {
    "readme": sizes(4, 128, 64, 12, 12, 2000) | {"lr": 1e-3, "zero_stage": 2},
    "vocabulary": sizes(2, 64, 64, 4, 8, 200) | {"lr": 5e-3, "tokenizer": "openai-community/gpt2", "eval_iters": 50},
    "passes": sizes(1, 32, 16, 1, 1024, 20) | {"lr": 2e-2, "eval_iters": 2},
}


def quality(flags: argparse.Namespace) -> None:
    print("| Run | Validation loss of each seed | With `--bitwise` | Change in the mean |\n| --- | --- | --- | --- |")
    for name in flags.runs:
        run = COMMON | RUNS[name] | {"data_path": flags.text}
        plain, exact = (
            [timed_run(**run, seed=seed, bitwise=bitwise)[0] for seed in range(flags.seeds)]
            for bitwise in (False, True)
        )
        listed = [", ".join(f"{loss:.4f}" for loss in losses) for losses in (plain, exact)]
        print(f"| {name} | {listed[0]} | {listed[1]} | {fmean(exact) - fmean(plain):+.4f} |", flush=True)


def cost(flags: argparse.Namespace) -> None:
    case, steps = CASES[flags.model], WARM_UP_STEPS + flags.steps
    if flags.side:
        own: dict[str, Any] = {"log_interval": 100, "global_batch_size": flags.passes * case.batch}
        own |= {"bitwise": True, "bitwise_threads": torch.get_num_threads()} if flags.side == "bitwise" else {}
        with tempfile.TemporaryDirectory() as folder:
            return run_megatrain(case, steps, Path(folder), **own)
    turns = run_sides(["plain", "bitwise"], steps)
    ratios = [plain[0] / exact[0] for plain, exact in zip(*turns.values(), strict=True)][WARM_UP_STEPS:]
    print(f"{hardware.describe(DEVICE)}, {PRECISION}: --bitwise has {spread(ratios, '.3f')} of the tokens/s")
    for side, taken in turns.items():
        print(f"{side}: {spread([each[0] for each in taken[WARM_UP_STEPS:]], '.2f')} s, {taken[-1][1]:,.0f} MB")
    weights = torch.rand(10**8, device=DEVICE)
    started = time.perf_counter()
    digest_of([Piece("weights", weights.shape, 0, weights)], Ranks(device=DEVICE))
    print(f"a digest of 100M weights takes {time.perf_counter() - started:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["cost", "quality"])
    parser.add_argument("text", nargs="?", type=Path)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--model", choices=CASES, default="gpt2")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--passes", type=int, default=1)
    parser.add_argument("--side", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    (cost if flags.what == "cost" else quality)(flags)


if __name__ == "__main__":
    main()
