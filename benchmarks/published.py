"""The tokens/s that `megatrain plan` estimates for each H100, against those that other trainers have published.

    python benchmarks/published.py [--fit]

--fit searches for the two efficiencies of megatrain/memory/timing.py on the first seven runs. The rest are held out.
"""

import argparse
import io
import json
import math
from contextlib import redirect_stdout
from itertools import product

from megatrain.commands.main import main as megatrain
from megatrain.memory.timing import EFFICIENCY

MPT = {"760M": (24, 1536), "1.3B": (24, 2048), "3B": (32, 2560), "7B": (32, 4096)}  # the layers and the width
MPT |= {"13B": (40, 5120), "30B": (48, 7168), "70B": (80, 8192)}


def mpt(size: str, length: int, ranks: int, micro_batch: int, passes: int, recomputes: bool = False) -> str:
    """Return the flags of a row in llm-foundry's scripts/train/benchmarking/README.md, all of which use FSDP."""
    layers, width = MPT[size]
    return (
        f"--num-layers {layers} --hidden-size {width} --num-attention-heads {width // 128} --vocab-size 50368 "
        f"--seq-length {length} --ranks {ranks} --zero-stage 3 --micro-batch-size {micro_batch} "
        f"--gradient-accumulation-steps {passes}{' --recompute-granularity full' * recomputes}"
    )


# Each run's name, its published tokens/s for each H100 in bf16, and its flags.
FITTED = [
    # The batch and the layout of this one are assumed.
    ("llm.c, GPT-2 124M", 468_000, "--preset gpt2 --vocab-size 50257 --ranks 8 --zero-stage 1 --micro-batch-size 64"),
    ("llm-foundry, 1.3B, 2,048 tokens, 16 cards", 46_037, mpt("1.3B", 2048, 16, 20, 1)),
    ("llm-foundry, 7B, 2,048 tokens, 8 cards", 10_643, mpt("7B", 2048, 8, 6, 1)),
    (
        "torchtitan, Llama 8B, 8,192 tokens, 8 cards",
        6_667,
        "--preset llama3-8b --vocab-size 128256 --ranks 8 --zero-stage 3 --global-batch-size 16 "
        "--recompute-granularity selective",
    ),
    ("llm-foundry, 70B, 2,048 tokens, 64 cards", 1_039, mpt("70B", 2048, 64, 8, 4, recomputes=True)),
    # Without these two, attention is too small a share of any run to be fitted.
    ("llm-foundry, 1.3B, 32,768 tokens, 8 cards", 12_025, mpt("1.3B", 32768, 8, 1, 4)),
    ("llm-foundry, 7B, 65,536 tokens, 8 cards", 1_956, mpt("7B", 65536, 8, 1, 2, recomputes=True)),
]
HELD_OUT = [
    ("llm-foundry, 760M, 512 tokens, 8 cards", 83_749, mpt("760M", 512, 8, 96, 2)),
    ("llm-foundry, 3B, 2,048 tokens, 64 cards", 22_525, mpt("3B", 2048, 64, 6, 3)),
    ("llm-foundry, 13B, 2,048 tokens, 64 cards", 4_800, mpt("13B", 2048, 64, 2, 1)),
    ("llm-foundry, 30B, 2,048 tokens, 32 cards", 2_308, mpt("30B", 2048, 32, 14, 3, recomputes=True)),
    ("llm-foundry, 70B, 2,048 tokens, 32 cards", 882, mpt("70B", 2048, 32, 2, 16, recomputes=True)),
]


def estimate(flags: str) -> float:
    """Return the tokens/s of each card. The budget is one that nothing fits, which spares the search."""
    with redirect_stdout(io.StringIO()) as output:
        megatrain(["plan", "--json", "--gpu", "h100", "--compile", "--memory-budget", "1MB", *flags.split()])
    plan = json.loads(output.getvalue())
    return plan["tokens_per_second"] / plan["ranks"]


def fit() -> None:
    def error(efficiencies: tuple[int, int]) -> float:
        EFFICIENCY.update(products=efficiencies[0] / 100, attention=efficiencies[1] / 100)
        return sum(math.log(estimate(flags) / published) ** 2 for _, published, flags in FITTED)

    error(min(product(range(50, 68, 2), range(12, 28, 2)), key=error))
    print(f"{EFFICIENCY}\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--fit", action="store_true")
    if parser.parse_args().fit:
        fit()
    print("| Run | Published | `plan` | Error | Fitted |\n" + "| --- " * 5 + "|")
    for run in [*FITTED, *HELD_OUT]:
        name, published, flags = run
        ours = estimate(flags)
        is_fitted = "yes" if run in FITTED else "no"
        print(f"| {name} | {published:,} | {ours:,.0f} | {ours / published - 1:+.0%} | {is_fitted} |")


if __name__ == "__main__":
    main()
