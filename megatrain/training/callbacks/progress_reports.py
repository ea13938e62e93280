"""Shows how a run is going beside its log lines: a progress bar, its memory, and a picture of its losses."""

import time
from pathlib import Path

from tqdm import tqdm

from megatrain.engine.contract import StepResult
from megatrain.monitor.run_logger import RunLogger, memory_line
from megatrain.training.trainer import Callback, Trainer
from megatrain.utils.files import write_atomically
from megatrain.utils.hardware import memory_mb

_BAR = "{percentage:3.0f}% |{bar}| {n_fmt}/{total_fmt}, {remaining} left{postfix}"

_MOST_SHARE = 0.03  # of the run's time, where epochs are so short that drawing after each would take more


class ProgressBar(Callback):
    _bar: tqdm | None = None

    def on_train_begin(self, trainer: Trainer) -> None:
        self._bar = tqdm(
            total=trainer.train_iters or None,
            initial=trainer.progress.iteration,
            disable=None if trainer.ranks.is_first else True,  # None asks whether standard error is a terminal
            leave=False,
            dynamic_ncols=True,
            smoothing=0.05,
            bar_format=_BAR if trainer.train_iters else "{n_fmt} iterations{postfix}",
        )

    def on_iteration_end(self, trainer: Trainer, result: StepResult) -> None:
        assert self._bar is not None
        self._bar.set_postfix_str(f"loss {result.loss:.3f}", refresh=False)
        self._bar.update()

    def on_rollback(self, trainer: Trainer, repeated_to: int) -> None:
        self.on_shutdown()
        self.on_train_begin(trainer)

    def on_shutdown(self) -> None:
        if self._bar is not None:
            self._bar.close()


class MemoryReport(Callback):
    """A record at each log interval. A line at the first, and again whenever the peak has grown by a tenth."""

    def __init__(self, logger: RunLogger, interval: int) -> None:
        self._logger = logger
        self._interval = interval
        self._peak_shown = 0.0

    def on_iteration_end(self, trainer: Trainer, result: StepResult) -> None:
        if not trainer.is_at(self._interval):
            return
        everyones = trainer.ranks.gather(memory_mb(trainer.ranks.device))
        rank, readings = max(enumerate(everyones), key=lambda entry: entry[1]["max_allocated"])
        iteration = trainer.progress.iteration
        self._logger.record("memory", iteration=iteration, rank=rank, **{f"{k}_mb": v for k, v in readings.items()})
        self._logger.plot("memory_mb", iteration, readings)
        if readings["max_allocated"] > 1.1 * self._peak_shown:
            self._peak_shown = readings["max_allocated"]
            self._logger.say(memory_line(rank, iteration, readings))


class LearningCurve(Callback):
    def __init__(self, run: Path, logger: RunLogger) -> None:
        self._run = run
        self._logger = logger
        self._due = time.monotonic() + 2
        self._is_owed = False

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
