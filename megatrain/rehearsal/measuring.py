"""The callback that measures a rehearsed rank and stops it, and the estimate of the whole job's manifest."""

import json
import time
from copy import deepcopy
from dataclasses import asdict
from typing import Any

import psutil

from megatrain.checkpoint.manifest import Manifest
from megatrain.config.settings import Settings
from megatrain.engine.contract import StepResult
from megatrain.rehearsal.stand_in import Traffic
from megatrain.training.trainer import Callback, Trainer
from megatrain.utils import torch_private


class Measuring(Callback):
    def __init__(self, traffic: Traffic, iterations: int, started: float) -> None:
        self.facts: dict[str, Any] = {}
        self._traffic = traffic
        self._iterations = iterations
        self._started = started

    def on_train_begin(self, trainer: Trainer) -> None:
        self._began = time.monotonic()
        self._before = deepcopy(self._traffic)
        self.facts["start_up_seconds"] = round(self._began - self._started, 2)
        self._polls_at_start = self._traffic.store_polls

    def on_iteration_end(self, trainer: Trainer, result: StepResult) -> None:
        """Count from one iteration's end to the next, so that the callbacks' collectives are included."""
        traffic = self._traffic
        calls = traffic.calls - self._before.calls
        sent = traffic.bytes_sent - self._before.bytes_sent
        self._before = deepcopy(traffic)
        for kind in [kind for kind in calls if kind.group == "background"]:  # a save's
            del calls[kind], sent[kind]
        graphs, graph_breaks = torch_private.compiler_counts()
        self.facts |= {
            "collectives": calls.total(),
            "bytes_sent": sent.total(),
            "communication": [
                kind._asdict() | {"calls": calls[kind], "bytes_sent": sent[kind]} for kind in sorted(calls)
            ],
            "open_files": psutil.Process().num_fds(),
            "store_calls": traffic.store_calls,
            "store_polls_per_second": round(
                (traffic.store_polls - self._polls_at_start) / (time.monotonic() - self._began), 1
            ),
            "graphs": graphs,
            "graph_breaks": graph_breaks,
            "skipped_iterations": trainer.progress.skipped_iterations,
        }
        if trainer.progress.iteration >= self._iterations:
            trainer.stop_all("the rehearsal is over")


def whole_manifest_bytes(own: Manifest, settings: Settings, ranks: int) -> int:
    """Return a high estimate of the job's manifest, from one that lists only this rank's pieces.

    Under ZeRO 1 and 2 each rank adds pieces of its own. Under the other stages the replicas cut each tensor evenly,
    which takes one entry and another for the remainder, however many they are.
    """

    def size(part: Any) -> int:
        return len(json.dumps({"": part}, indent=1))

    parallel = settings.parallel
    parts = parallel.ranks_for_a_sample // parallel.context_parallel_size * parallel.expert_parallel_size
    copies = ranks if settings.engine.zero_stage in (1, 2) else min(ranks, 2 * parts)
    files = {name: entry for name, entry in own.files.items() if name.endswith(".safetensors")}
    return size(asdict(own)) + (copies - 1) * size(own.tensors) + (ranks - 1) * size(files)
