"""A rehearsed rank in FP8 at full size: its graph breaks, the kernels of its products, and the allocator's peak.

    python -m tests.cuda --hollow python benchmarks/cuda_fp8.py --config recipes/llama-8b.yaml --ranks 64 \
        --fp8-format hybrid --tensor-model-parallel-size 2 --no-sequence-parallel --zero-stage 1 --micro-batch-size 1

It takes the flags of `megatrain rehearse`, and prints one JSON object about the second iteration. The loss's products,
with the output layer, are the only ones that should be no `_scaled_mm`.
"""

import json
import os
import sys

import torch
from cuda_plan import rehearse

from megatrain.engine.contract import StepResult
from megatrain.rehearsal.measuring import Measuring
from megatrain.training.trainer import Trainer
from tests.cuda import IS_HOLLOW
from tests.cuda.costs import recording_costs


def main() -> None:
    if not IS_HOLLOW:
        sys.exit("run it under `python -m tests.cuda --hollow`")
    measure = Measuring.on_iteration_end

    def report(measuring: Measuring, trainer: Trainer, result: StepResult) -> None:
        measure(measuring, trainer, result)
        if trainer.progress.iteration == 1:
            bill.clear()
            return
        facts = {name: measuring.facts[name] for name in ("graphs", "graph_breaks")}
        facts["products"] = {name: costs for name, costs in bill.items() if costs["flops"] and "attention" not in name}
        facts["moved_bytes"] = sum(costs["moved"] for costs in bill.values())
        facts["reserved_bytes"] = torch.cuda.max_memory_reserved()
        print(json.dumps(facts), file=sys.__stdout__, flush=True)  # a rehearsal sends the rest to stderr
        os._exit(0)

    Measuring.on_iteration_end = report  # type: ignore[method-assign, assignment]
    with recording_costs() as bill:
        rehearse(sys.argv[1:])


if __name__ == "__main__":
    main()
