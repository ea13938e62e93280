"""What each piece of tuning is worth, and what the loop itself costs.

    python benchmarks/gains.py [--model gpt-30m] [--steps 8]

megatrain takes turns with copies of itself that each lack one piece, as the sides of speed.py do.
"""

import argparse
import json
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from contenders import CASES, Case, run_megatrain
from speed import WARM_UP_STEPS
from turns import run_sides, spread

from megatrain.engine.deepspeed import config
from megatrain.engine.deepspeed.patches import gradients


def whole_loss(hidden: torch.Tensor, layer: Any, labels: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(F.linear(hidden, layer.weight).float(), labels, reduction="sum")


def with_deepspeeds_copies() -> AbstractContextManager[Any]:
    patch.object(config, "_skip_needless_buckets").start()
    return patch.object(gradients, "skip_needless_copies")


SIDES: dict[str, tuple[Callable[[], AbstractContextManager[Any]], dict[str, Any]]] = {
    "as it is": (nullcontext, {}),
    "no compiling": (nullcontext, {"compile": False}),
    "the loss from whole logits": (lambda: patch("megatrain.models.transformer.chunked_cross_entropy", whole_loss), {}),
    "flash attention": (lambda: patch("megatrain.utils.hardware.has_slow_bf16_attention", lambda: False), {}),
    "freed memory returned": (lambda: patch("megatrain.utils.hardware.keep_freed_memory"), {}),
    "DeepSpeed's copies": (with_deepspeeds_copies, {}),
    "selective recomputation": (nullcontext, {"recompute_granularity": "selective"}),
    "full recomputation": (nullcontext, {"recompute_granularity": "full"}),
}


def loops_share(case: Case, steps: int, folder: Path) -> list[float]:
    """Of each iteration, the part that is outside its passes and its step, with a log line at every one."""
    run_megatrain(case, WARM_UP_STEPS + steps, folder, callbacks=[], save=folder / "run")
    records = map(json.loads, (folder / "run" / "metrics.jsonl").read_text().splitlines())
    return [
        1 - sum(record["timers_ms"][name] for name in ("forward", "backward", "optimizer")) / record["iteration_ms"]
        for record in records
        if record["event"] == "train" and record["iteration"] > WARM_UP_STEPS
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=CASES, default="gpt-30m")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--side", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    case = CASES[flags.model]
    with tempfile.TemporaryDirectory() as folder:
        if flags.side:
            context, changes = SIDES[flags.side]
            with context():
                return run_megatrain(case, WARM_UP_STEPS + flags.steps, Path(folder), **changes)
        turns = run_sides(SIDES, WARM_UP_STEPS + flags.steps)
        shares = loops_share(case, flags.steps, Path(folder))
    print("\n| With | Time of a step | Peak memory, MB |\n| --- | --- | --- |")
    for side, own in turns.items():
        ratios = [theirs[0] / ours[0] for ours, theirs in zip(turns["as it is"], own, strict=True)][WARM_UP_STEPS:]
        print(f"| {side} | {spread(ratios, '.2f')} | {own[-1][1]:,.0f} |")
    print(f"the loop, timers, logging and data take {spread(shares, '.2%')} of an iteration")


if __name__ == "__main__":
    main()
