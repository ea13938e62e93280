"""Has all ranks collect their garbage at the same iteration."""

import gc

from megatrain.engine.contract import StepResult
from megatrain.training.trainer import Callback, Trainer

_NEVER = 2**30


class GarbageCollection(Callback):
    """Puts off Python's full collections to the end of an interval, or of a validation.

    Each takes long enough to stall all ranks, and left to themselves they would take turns at it. The young
    generations are still collected as usual, since that is quick and frees most tensors that are caught in a cycle.
    """

    def __init__(self, interval: int) -> None:
        self._interval = interval
        self._thresholds = gc.get_threshold()

    def on_train_begin(self, trainer: Trainer) -> None:
        gc.set_threshold(*self._thresholds[:2], _NEVER)

    def on_iteration_end(self, trainer: Trainer, result: StepResult) -> None:
        if self._interval and trainer.progress.iteration % self._interval == 0:
            self._collect_if_due()

    def on_validation_end(self, trainer: Trainer, scores: dict[str, float]) -> None:
        self._collect_if_due()

    def on_shutdown(self) -> None:
        gc.set_threshold(*self._thresholds)

    def _collect_if_due(self) -> None:
        if gc.isenabled() and gc.get_count()[2] > self._thresholds[2]:
            gc.collect()
