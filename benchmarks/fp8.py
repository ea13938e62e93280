"""The README's Shakespeare run in bf16 and in FP8: the last validation loss of each, for several seeds.

    python benchmarks/fp8.py input.txt [--seeds 1 2 3] [--fp8-format hybrid] [--fp8-recipe tensorwise]

Both sides are compiled, since a CPU emulates FP8 faster that way.
"""

import argparse
import contextlib
import io
from pathlib import Path
from statistics import mean
from typing import Any

import megatrain

RUN: dict[str, Any] = {
    "deepspeed_config": Path(__file__).parent.parent / "ds_configs" / "zero2.json",
    **{"tokenizer": "char", "split": "90,10,0", "seq_length": 64},
    **{"model": "gpt", "num_layers": 4, "num_attention_heads": 4, "hidden_size": 128},
    **{"micro_batch_size": 12, "global_batch_size": 12, "train_iters": 2000},
    **{"lr": 1e-3, "min_lr": 1e-4, "lr_decay_style": "cosine", "lr_warmup_iters": 100},
    **{"weight_decay": 0.1, "adam_beta2": 0.99, "eval_interval": 2000, "eval_iters": 100},
    **{"precision": "bf16", "compile": True},
}


def last_loss(**more: Any) -> float:
    with contextlib.redirect_stdout(io.StringIO()) as log:
        scores = megatrain.pretrain(**RUN, **more).best_scores
    assert scores and ("in 16 linear layers" in log.getvalue()) == ("fp8_format" in more)
    return scores["loss"]


def row(name: object, bf16: float, fp8: float) -> str:
    return f"| {name} | {bf16:.4f} | {fp8:.4f} | {fp8 / bf16 - 1:+.2%} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--fp8-format", default="hybrid")
    parser.add_argument("--fp8-recipe", default="tensorwise")
    flags = parser.parse_args()
    fp8 = {"fp8_format": flags.fp8_format, "fp8_recipe": flags.fp8_recipe}
    print(f"| Seed | bf16 | FP8 | Difference |\n{'| --- ' * 4}|")
    losses = []
    for seed in flags.seeds:
        losses.append([last_loss(data_path=flags.text, seed=seed, **side) for side in ({}, fp8)])
        print(row(seed, *losses[-1]), flush=True)
    print(row("Mean", *map(mean, zip(*losses, strict=True))))


if __name__ == "__main__":
    main()
