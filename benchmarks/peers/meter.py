"""Counts one iteration of a side of `cuda_cost.py`, under the null CUDA runtime. As a script, it runs a peer so."""

import json
import os
import sys
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path

import torch

from megatrain.rehearsal.stand_in import Traffic, join_stand_ins
from tests.cuda.costs import recording_costs
from tests.cuda.counting import recording_waits

COUNTED = "counted:"
STEPS = 3  # the first compiles, the second has all that the first has left behind, and the third is counted


class Meter:
    """Makes this process the first of `ranks`. The others are stand-ins."""

    def __init__(self, ranks: int) -> None:
        self._traffic = join_stand_ins(0, ranks) if ranks > 1 else Traffic()
        self._steps = 0
        self._recording = ExitStack()

    def end_step(self) -> None:
        self._steps += 1
        if self._steps == STEPS - 1:
            self._traffic.calls.clear()
            self._traffic.bytes_sent.clear()
            torch.cuda.empty_cache()  # of what starting and compiling took
            torch.cuda.reset_peak_memory_stats()
            self._waits = self._recording.enter_context(recording_waits())
            self._bill = self._recording.enter_context(recording_costs())
        if self._steps == STEPS:
            self._recording.close()
            self._report()

    def _report(self) -> None:
        for kind, calls in self._traffic.calls.items():
            self._bill[kind.operation].update(launches=calls, sent=self._traffic.bytes_sent[kind])
        facts = {"kernels": self._bill, "waits": list(map(repr, self._waits)), "peak": torch.cuda.max_memory_reserved()}
        print(f"\n{COUNTED} {json.dumps(facts)}", flush=True)
        os._exit(0)  # a trainer's own end may save the model


if __name__ == "__main__":
    # It draws again until all values lie in range, and hollow tensors have none.
    torch.nn.init.trunc_normal_ = lambda tensor, *arguments, **keywords: tensor
    job = json.loads(sys.argv[2])
    import_module(Path(sys.argv[1]).stem).main(job, Meter(job["ranks"]).end_step)
