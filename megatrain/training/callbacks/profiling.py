"""Records a trace of chosen iterations with torch's profiler. The timers label it."""

import math
from pathlib import Path

from torch.profiler import profile

from megatrain.config.settings import ReportSettings
from megatrain.config.values import parse_ranges
from megatrain.engine.contract import StepResult
from megatrain.monitor.run_logger import RunLogger
from megatrain.training.trainer import Callback, Trainer
from megatrain.utils.files import writing_to


class Profiling(Callback):
    def __init__(self, settings: ReportSettings, run_folder: Path | None, logger: RunLogger) -> None:
        self._ranges = parse_ranges(settings.profile_iterations)
        self._ranks = settings.profile_ranks or (0,)
        self._folder = Path(settings.profile_dir or Path(run_folder or "", "profile")).expanduser()
        self._logger = logger
        self._first = 0
        self._profiler: profile | None = None

    def on_train_begin(self, trainer: Trainer) -> None:
        with trainer.ranks.together(), writing_to(self._folder / "trace", "--profile-dir"):
            pass  # a folder that can't be made is reported now
        final = trainer.train_iters or math.inf
        if not any(first <= final and last > trainer.progress.iteration for first, last in self._ranges):
            self._logger.say("warning: none of --profile-iterations is still to come, so there will be no trace")

    def on_iteration_begin(self, trainer: Trainer) -> None:
        coming = trainer.progress.iteration + 1
        if self._profiler is None and trainer.rank in self._ranks and self._is_chosen(coming):
            self._profiler = profile(record_shapes=True)
            self._first = coming
            self._profiler.start()

    def on_iteration_end(self, trainer: Trainer, result: StepResult) -> None:
        if not self._is_chosen(trainer.progress.iteration + 1):
            self.on_train_end(trainer)

    def on_train_end(self, trainer: Trainer) -> None:
        if profiler := self._profiler:
            self.on_shutdown()
            path = self._folder / f"iterations-{self._first}-{trainer.progress.iteration}-rank{trainer.rank}.json"
            try:
                profiler.export_chrome_trace(str(path))
            except (OSError, RuntimeError) as error:
                self._logger.say(f"warning: could not write {path}: {error}")
            else:
                self._logger.say(f"  wrote a trace to {path}; read it with `megatrain logs`, or in Perfetto")

    def on_shutdown(self) -> None:
        if self._profiler:
            self._profiler.stop()
            self._profiler = None

    def _is_chosen(self, iteration: int) -> bool:
        return any(first <= iteration <= last for first, last in self._ranges)
