"""The time from the command to the end of the first iteration, with the compiler's cache cold and then warm.

    python benchmarks/first_iteration.py [--model gpt-30m] [--rounds 3] [--warm-starts 3]

The sides alternate, and each has a cache of its own in each round. DeepSpeed's Adam, which an environment builds once,
is already built.
"""

import argparse
import os
import sys
import tempfile
from collections import defaultdict
from itertools import product
from operator import truediv
from pathlib import Path

from contenders import CASES
from turns import PRECISION, run_sides, spread

from megatrain.engine.deepspeed.operators import build_operator

SIDES = ["megatrain", "plain loop, compiled"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=CASES, default="gpt-30m")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--warm-starts", type=int, default=3, help="of each side in a round, after its cold one")
    flags = parser.parse_args()
    build_operator(offloaded=False, say=print)
    speed = [sys.executable, str(Path(__file__).with_name("speed.py")), "--models", flags.model, "--steps", "-1"]
    seconds = defaultdict(list)
    for _ in range(flags.rounds):
        with tempfile.TemporaryDirectory() as caches:
            for state, side in product(["cold", *["warm"] * flags.warm_starts], SIDES):
                os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(Path(caches, str(SIDES.index(side))))
                turns = run_sides([side], 1, commands={side: [[*speed, "--side", side]]})
                seconds[side, state].append(turns[side][0][0])
    print(f"{flags.model}, {PRECISION}\n\n| | Cold, s | Warm, s |\n| --- | --- | --- |")
    for side in SIDES:
        print(f"| {side} | {spread(seconds[side, 'cold'], '.1f')} | {spread(seconds[side, 'warm'], '.1f')} |")
    ratios = [list(map(truediv, *(seconds[side, state] for side in SIDES))) for state in ("cold", "warm")]
    print(f"| The ratio | {' | '.join(spread(each, '.2f') for each in ratios)} |")


if __name__ == "__main__":
    main()
