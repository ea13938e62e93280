"""`plan --gpu h100` against what CUDA's allocator reserves for a rank, and what that rank sends in an iteration.

    python -m tests.cuda --hollow python benchmarks/cuda_plan.py [--random SEED] [--count 10]

It rehearses each file in recipes/ on the cards that it was planned for, or else draws
settings that fit a card. Of a pipeline it rehearses a rank of each stage, and takes the largest figures.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch

from megatrain.commands.main import main as megatrain
from megatrain.engine.contract import StepResult
from megatrain.models.initial_weights import InitialWeights
from megatrain.rehearsal.measuring import Measuring
from megatrain.training.trainer import Trainer

ROOT = Path(__file__).parent.parent
MEASURED = "measured:"
LEAST_DRAWN_BYTES = 8 * 2**30  # a smaller run is far from any card's limit


def recipes() -> Iterator[str]:
    for path in sorted(ROOT.glob("recipes/*.yaml")):
        cards = re.findall(r"Planned for (\d+) cards", path.read_text())[0]
        yield f"--config {path.relative_to(ROOT)} --ranks {cards}"


def drawn(seed: int) -> Iterator[str]:
    pick = random.Random(seed).choice
    while True:
        model, width = pick(["gpt", "llama"]), pick([1024, 2048, 3072, 4096])
        tensor, stages = pick([(1, 1), (1, 1), (1, 1), (2, 1), (4, 1), (1, 2), (2, 4)])
        replicas, batch, passes = pick([1, 2, 8, 32]), pick([1, 2, 4, 8]), pick([1, 2, 4]) * stages
        flags = {
            "model": model,
            "num-layers": pick([8, 12, 16, 24]),
            "hidden-size": width,
            "num-attention-heads": width // 128,
            "num-key-value-heads": width // 128 // (pick([1, 2]) if model == "llama" else 1),
            "seq-length": pick([1024, 2048, 4096]),
            "vocab-size": pick([32_000, 50_257, 128_256]),
            "micro-batch-size": batch,
            "global-batch-size": batch * passes * replicas,
            "tensor-model-parallel-size": tensor,
            "pipeline-model-parallel-size": stages,
            "zero-stage": pick([0, 1, 1] if stages > 1 else [0, 1, 2, 3]),
            "recompute-granularity": pick(["none", "none", "selective", "full"]),
            "ranks": tensor * stages * replicas,
        }
        words = " ".join(f"--{flag} {value}" for flag, value in flags.items())
        words += f" --train-iters 1000 --precision bf16 {pick(['--compile', '--compile', '--no-compile'])}"
        if (facts := planned(words))["fits"] and facts["peak_memory_bytes"] > LEAST_DRAWN_BYTES:
            yield words


def planned(flags: str) -> dict[str, Any]:
    command = [sys.executable, "-m", "megatrain", "plan", "--gpu", "h100", "--json", *flags.split()]
    return json.loads(subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout)


class Measured(NamedTuple):
    reserved: int  # the allocator's peak
    sent: int
    passing: int  # the most that was in use, less what stays between iterations
    graph_breaks: int


def rehearsed(flags: str, rank: int) -> Measured:
    command = [sys.executable, __file__, "--side", *flags.split(), "--rank", str(rank)]
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if MEASURED not in done.stdout:
        raise RuntimeError(done.stdout.strip().splitlines()[-1])
    return Measured(*map(int, done.stdout.partition(MEASURED)[2].split()[: len(Measured._fields)]))


def rehearse(flags: list[str]) -> None:
    """Leave after the second iteration, since a rehearsal's save would write every hollow tensor."""
    measure = Measuring.on_iteration_end

    def report(measuring: Measuring, trainer: Trainer, result: StepResult) -> None:
        assert not result.skipped, "a skipped iteration takes no step"
        measure(measuring, trainer, result)
        if trainer.progress.iteration == 2:
            passing = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
            facts = measuring.facts
            measured = Measured(torch.cuda.max_memory_reserved(), facts["bytes_sent"], passing, facts["graph_breaks"])
            print(MEASURED, *measured, file=sys.__stdout__, flush=True)
            os._exit(0)

    Measuring.on_iteration_end = report  # type: ignore[method-assign, assignment]
    InitialWeights.read = lambda self, name, start, stop: torch.empty(stop - start)  # type: ignore[method-assign]
    sys.exit(megatrain(["rehearse", *flags]))


def compared(expected: int, found: int) -> str:
    error = f"{expected / found - 1:+.1%}" if found else ""
    return f"{found / 2**30:.2f} | {expected / 2**30:.2f} | {error}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--random", type=int, metavar="SEED")
    parser.add_argument("--count", type=int, default=10, help="of the settings to draw")
    parser.add_argument("--side", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not torch.cuda.is_available() or os.environ.get("NULL_CUDA_HOLLOW") == "0":
        parser.error("run it on a card, or under `python -m tests.cuda --hollow`")
    if options.side:
        rehearse(options.side)
    print(f"| Flags | Reserved, GiB | `plan` | Error | Sent, GiB | `plan` | Error |\n{'| --- ' * 7}|")
    for flags in recipes() if options.random is None else islice(drawn(options.random), options.count):
        facts = planned(flags)
        firsts = range(0, facts["ranks"], facts["ranks"] // facts["settings"]["pipeline_model_parallel_size"])
        try:
            reserved, sent, *_ = map(max, zip(*(rehearsed(flags, rank) for rank in firsts), strict=True))
            cells = f"{compared(facts['peak_memory_bytes'], reserved)} | {compared(facts['sent_bytes'], sent)}"
        except RuntimeError as error:
            cells = f"did not run: {error}"
        print(f"| `{flags}` | {cells} |", flush=True)


if __name__ == "__main__":
    main()
