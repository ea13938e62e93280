"""Stops a run early, at an iteration or after a time."""

import time

from megatrain.engine.contract import StepResult
from megatrain.training.callback import Callback
from megatrain.training.trainer import Trainer


class ExitConditions(Callback):
    def __init__(self, interval: int | None, minutes: float | None, started: float) -> None:
        self._interval, self._minutes, self._started = interval, minutes, started

    def on_iteration_end(self, trainer: Trainer, result: StepResult) -> None:
        if self._interval and trainer.progress.iteration % self._interval == 0:
            trainer.stop(f"--exit-interval {self._interval}")
        if self._minutes and time.monotonic() - self._started >= 60 * self._minutes:
            trainer.stop(f"--exit-duration-in-mins {self._minutes:g}")
