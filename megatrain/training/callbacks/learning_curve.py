"""Draws the run's losses and scores after each epoch."""

import time
from pathlib import Path

from megatrain.monitor.run_logger import RunLogger
from megatrain.training.callback import Callback
from megatrain.training.trainer import Trainer
from megatrain.utils.files import write_atomically

_MOST_SHARE = 0.03  # of the run's time, where epochs are so short that drawing after each would take more


class LearningCurve(Callback):
    def __init__(self, run: Path, logger: RunLogger) -> None:
        self._run, self._logger = run, logger
        self._due, self._is_owed = time.monotonic() + 2, False

    def on_epoch_end(self, trainer: Trainer) -> None:
        self._is_owed = True
        if time.monotonic() > self._due:
            self.on_train_end(trainer)

    def on_train_end(self, trainer: Trainer) -> None:
        if self._is_owed and trainer.ranks.is_first:
            from megatrain.logs.learning_curve import draw_learning_curve  # matplotlib takes a second

            started = time.monotonic()
            with trainer.timers("evaluation", on_host=True), self._logger.writing("the learning curve"):
                write_atomically(self._run / "learning_curve.png", draw_learning_curve(self._run / "metrics.jsonl"))
            self._due = started + (time.monotonic() - started) / _MOST_SHARE
        self._is_owed = False
