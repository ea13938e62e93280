"""Stops a run early: at an iteration, ahead of a time limit, or when its launcher has died."""

import time
from collections.abc import Sequence

import psutil

from megatrain.config.settings import TrainingSettings
from megatrain.distributed.launch import is_alive
from megatrain.engine.contract import StepResult
from megatrain.training.callback import Callback
from megatrain.training.callbacks.checkpoint_manager import CheckpointManager
from megatrain.training.trainer import Trainer

_LEAVING_SECONDS = 2


class ExitConditions(Callback):
    def __init__(
        self,
        settings: TrainingSettings,
        checkpoints: CheckpointManager | None,
        started: float,
        launchers: Sequence[psutil.Process],
    ) -> None:
        self._settings, self._checkpoints, self._started, self._launchers = settings, checkpoints, started, launchers
        self._last_end: float | None = None
        self._longest_iteration = 0.0  # with its validation; the first, which compiles, does not count

    def on_iteration_end(self, trainer: Trainer, result: StepResult) -> None:
        interval, minutes = self._settings.exit_interval, self._settings.exit_duration_in_mins
        if interval and trainer.progress.iteration % interval == 0:
            trainer.stop(f"--exit-interval {interval}")
        if minutes and self._seconds_to_the_next_exit(trainer) >= 60 * minutes:
            trainer.stop(f"--exit-duration-in-mins {minutes:g}")
        if not all(map(is_alive, self._launchers)):
            trainer.stop("the launcher has died")

    def _seconds_to_the_next_exit(self, trainer: Trainer) -> float:
        """Since the start, if the run went on for one more iteration and then saved."""
        now = time.monotonic()
        self._longest_iteration, self._last_end = max(self._longest_iteration, now - (self._last_end or now)), now
        saving = self._checkpoints.seconds_to_leave(trainer) if self._checkpoints else 0
        return now - self._started + self._longest_iteration + saving + _LEAVING_SECONDS
