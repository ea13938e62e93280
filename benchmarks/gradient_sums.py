"""How far the gradient that many ranks reduce lies from one rank's fp32 sum of the same micro-batches' gradients.

    python benchmarks/gradient_sums.py [--ranks 16] [--precision bf16] [--layouts zero0 zero1 ...]

Run it from the repository's root, with that on PYTHONPATH. The gradient is read from Adam's first moment after one
step. The bytes are those of gradients and weights that a rank would send in a ring, in an iteration of two passes.
"""

import argparse
import io
import random
import tempfile
from collections import Counter
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import pytest
import torch
import torch.distributed as dist

import megatrain
from megatrain.engine.deepspeed import deepspeed
from tests.helpers import stored_tensors, train
from tests.pair import Pair

LAYOUTS = ["zero0", "zero1", "zero1_offload", "zero2", "zero2_offload", "zero3", "zero3_offload"]
RUN = {"micro_batch_size": 1, "train_iters": 1, "clip_grad": 0, "eval_iters": 0, "hidden_size": 48, "compile": False}
# The place of the whole tensor among each collective's arguments, and the times that it goes round the ring.
COLLECTIVES = {
    "all_reduce": (0, "tensor", 2),
    "reduce_scatter_tensor": (1, "input_tensor", 1),
    "all_gather_into_tensor": (0, "output_tensor", 1),
}


class Counting(megatrain.Callback):
    def __init__(self) -> None:
        self.sent: Counter[str] = Counter()
        self._patch = pytest.MonkeyPatch()

    def on_iteration_begin(self, *unused: Any) -> None:
        for name in COLLECTIVES:
            self._count(deepspeed.comm.comm.cdb, name)

    def on_iteration_end(self, *unused: Any) -> None:
        self._patch.undo()

    def _count(self, backend: Any, name: str) -> None:
        place, keyword, rounds = COLLECTIVES[name]
        collective = getattr(backend, name)

        def counted(*arguments: Any, **keywords: Any) -> Any:
            tensor = keywords[keyword] if keyword in keywords else arguments[place]
            self.sent[name] += rounds * tensor.nbytes * (dist.get_world_size() - 1) // dist.get_world_size()
            return collective(*arguments, **keywords)

        self._patch.setattr(backend, name, counted)


def one_step(corpus: Path, layout: str, **settings: Any) -> int:
    """Save a run of one iteration, and return the bytes that this rank sent."""
    stage, _, offload = layout.removeprefix("zero").partition("_")
    zero: dict[str, Any] = {"stage": int(stage), "stage3_param_persistence_threshold": 20}
    zero |= {"offload_optimizer": {"device": "cpu"}} if offload else {}
    with redirect_stdout(io.StringIO()):
        train(corpus, {"zero_optimization": zero}, callbacks=[counting := Counting()], **RUN | settings)
    return counting.sent.total()


def first_moments(run: Path) -> torch.Tensor:
    tensors = stored_tensors(run / "global_step1")
    return torch.cat([tensors[name].flatten() for name in sorted(tensors) if "exp_avg/" in name]).double()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=16)
    parser.add_argument("--precision", default="bf16")
    parser.add_argument("--layouts", nargs="+", default=LAYOUTS)
    flags = parser.parse_args()
    settings = {"precision": flags.precision, "global_batch_size": 2 * flags.ranks}
    one, many = Pair(1), Pair(flags.ranks)
    print("| Layout | Relative error | Bytes sent |\n| --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        corpus = Path(folder, "text.txt")
        corpus.write_text("".join(random.Random(0).choices("abcdefghijklmnop ", k=20_000)))
        try:
            for layout in flags.layouts:
                runs = [Path(folder, layout, name) for name in ("one", "many")]
                one(one_step, corpus, layout, save=runs[0], **settings)
                sent = many(one_step, corpus, layout, save=runs[1], **settings)
                right, reduced = map(first_moments, runs)
                print(f"| {layout} | {(reduced - right).norm() / right.norm():.1e} | {sent:,} |", flush=True)
        finally:
            one.close()
            many.close()


if __name__ == "__main__":
    main()
