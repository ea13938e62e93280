"""Validation at an interval, and the closing test of a pretraining run."""

import time

from megatrain.checkpoint.run_folder import RunFolder
from megatrain.checkpoint.writer import reporting_disk_errors
from megatrain.data.batches import EvaluationBatches
from megatrain.engine.contract import StepResult
from megatrain.files import write_json
from megatrain.metrics.journal import Journal, finite
from megatrain.metrics.lines import validation_lines
from megatrain.training.callback import Callback
from megatrain.training.trainer import Trainer


class Validation(Callback):
    def __init__(self, journal: Journal, batches: EvaluationBatches, interval: int) -> None:
        self._journal, self._batches, self._interval = journal, batches, interval

    def on_iteration_end(self, trainer: Trainer, result: StepResult) -> None:
        if trainer.is_at(self._interval):
            trainer.notify("on_validation_end", _score(trainer, self._batches, self._journal, "validation"))


class ClosingTest(Callback):
    """Scores the final weights once the run is complete."""

    def __init__(self, journal: Journal, batches: EvaluationBatches | None, run: RunFolder | None) -> None:
        self._journal, self._batches, self._run = journal, batches, run
        self.scores: dict[str, float] | None = None

    def on_train_end(self, trainer: Trainer) -> None:
        if self._batches is None or not trainer.is_complete:
            return
        self.scores = _score(trainer, self._batches, self._journal, "test")
        if self._run:
            path = self._run.path / "test_results.json"
            with trainer.ranks.together(), reporting_disk_errors(path):
                if trainer.ranks.is_first:
                    write_json(path, finite({**self.scores, "type": "test", "iteration": trainer.progress.iteration}))


def _score(trainer: Trainer, batches: EvaluationBatches, journal: Journal, split: str) -> dict[str, float]:
    iteration, started = trainer.progress.iteration, time.perf_counter()
    scores = trainer.evaluate(batches)
    journal.say(*validation_lines(f"iteration {iteration}" + " on test set" * (split == "test"), scores["loss"]))
    journal.record(split, iteration=iteration, **scores, duration_ms=round(1000 * (time.perf_counter() - started), 3))
    journal.plot(split, iteration, scores)
    return scores
