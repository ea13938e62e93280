"""Scores a model that each rank holds whole. It needs no DeepSpeed."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn

from megatrain.contracts import Batch, MicroBatch, Phase
from megatrain.distributed.ranks import Ranks
from megatrain.engine.objective import Objective, scores_of
from megatrain.parallel.mesh import Mesh
from megatrain.parallel.placement import place


class Replicas:
    def __init__(self, model: nn.Module, phases: Sequence[Phase], ranks: Ranks, on_batch: Callable[[], Any]) -> None:
        _, placement = place(model, Mesh.unsplit(ranks))
        self._objectives = {phase.name: Objective(phase, placement).eval() for phase in phases}
        self._model, self._on_batch = model, on_batch

    @torch.no_grad()
    def evaluate(self, micro_batches: Iterable[MicroBatch]) -> dict[str, float]:
        for objective in self._objectives.values():
            objective.begin()
        for batch in micro_batches:
            for objective in self._objectives.values():
                objective(batch)
            self._on_batch()
        return scores_of({name: objective.finish() for name, objective in self._objectives.items()})

    @torch.no_grad()
    def infer(self, step: Callable[[nn.Module, Batch], Any], batch: MicroBatch) -> Any:
        self._on_batch()
        return step(self._model, batch.data)
