"""Validation at an interval, and the closing test of a pretraining run."""

import time
from collections.abc import Iterable, Mapping

from megatrain.checkpoint.run_folder import RunFolder
from megatrain.checkpoint.writer import reporting_disk_errors
from megatrain.contracts import MicroBatch
from megatrain.engine.contract import StepResult
from megatrain.monitor.run_logger import RunLogger, named_line, validation_lines
from megatrain.monitor.scores import of_several_sets
from megatrain.training.callback import Callback
from megatrain.training.trainer import Trainer

Sets = Mapping[str, Iterable[MicroBatch]]


class Validation(Callback):
    def __init__(self, logger: RunLogger, sets: Sets, interval: int) -> None:
        self._logger, self._sets, self._interval = logger, sets, interval

    def on_iteration_end(self, trainer: Trainer, result: StepResult) -> None:
        if trainer.is_at(self._interval):
            trainer.notify("on_validation_end", _score(trainer, self._sets, self._logger, "validation"))


class ClosingTest(Callback):
    """Scores the final weights once the run is complete."""

    def __init__(self, logger: RunLogger, batches: Iterable[MicroBatch] | None, run: RunFolder | None) -> None:
        self._logger, self._batches, self._run = logger, batches, run
        self.scores: dict[str, float] | None = None

    def on_train_end(self, trainer: Trainer) -> None:
        if self._batches is None or not trainer.is_complete:
            return
        self.scores = _score(trainer, {"test": self._batches}, self._logger, "test")
        if self._run:
            with trainer.ranks.together(), reporting_disk_errors(self._run.path):
                if trainer.ranks.is_first:
                    self._run.write_test({**self.scores, "type": "test", "iteration": trainer.progress.iteration})


def _score(trainer: Trainer, sets: Sets, logger: RunLogger, split: str) -> dict[str, float]:
    iteration, started = trainer.progress.iteration, time.perf_counter()
    scores = of_several_sets({name: trainer.evaluate(batches) for name, batches in sets.items()})
    logger.say(*validation_lines(f"iteration {iteration}" + " on test set" * (split == "test"), scores["loss"]))
    if len(scores) > 1:
        logger.say(named_line("scores", scores))
    duration = round(1000 * (time.perf_counter() - started), 3)
    logger.record(split, **scores | {"iteration": iteration, "duration_ms": duration})
    logger.plot(split, iteration, scores)
    return scores
