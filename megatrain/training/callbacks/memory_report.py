"""Reports the memory of the rank that uses most."""

from megatrain.engine.contract import StepResult
from megatrain.monitor.run_logger import RunLogger, memory_line
from megatrain.training.callback import Callback
from megatrain.training.trainer import Trainer
from megatrain.utils.hardware import memory_mb


class MemoryReport(Callback):
    """A record at each log interval. A line at the first, and again whenever the peak has grown by a tenth."""

    def __init__(self, logger: RunLogger, interval: int) -> None:
        self._logger, self._interval = logger, interval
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
