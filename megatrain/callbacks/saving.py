"""Saves the run at an interval, and wherever it stops."""

import json
from collections.abc import Callable

from megatrain.callbacks.archive import Archive
from megatrain.checkpoint.run_folder import RunFolder
from megatrain.checkpoint.writer import check_room
from megatrain.config.settings import CheckpointSettings
from megatrain.engine.contract import StepResult
from megatrain.errors import InputError
from megatrain.training.callback import Callback
from megatrain.training.trainer import Trainer


class Saving(Callback):
    """Comes after the callbacks that have state, so that a checkpoint holds what they made of its iteration.

    In a run that may roll back, `known_good` gives the last iteration that it could go back to.
    """

    def __init__(
        self, archive: Archive, settings: CheckpointSettings, epochs: int, known_good: Callable[[Trainer], int] | None
    ) -> None:
        self._archive, self._settings, self._epochs, self._known_good = archive, settings, epochs, known_good
        self._saved_at: int | None = None

    def on_train_begin(self, trainer: Trainer) -> None:
        try:
            json.dumps(trainer.state_dict())
        except (TypeError, ValueError) as error:
            raise InputError(
                f"a callback's state can't be saved ({error}); use numbers, text, lists and dicts"
            ) from None
        archive, iteration = self._archive, trainer.progress.iteration
        if not trainer.is_complete:
            size = archive.size(trainer)
            archive.change(trainer, lambda run: check_room(run.path, size))
        if trainer.ranks.share(archive.run.step(iteration).exists()):
            self._saved_at = iteration
            archive.change(trainer, lambda run: run.point_latest(iteration))  # a kill may have come before this
        elif self._known_good:
            self.save(trainer)

    def on_iteration_end(self, trainer: Trainer, result: StepResult) -> None:
        self._archive.poll(trainer)
        if self._is_due(trainer) and not trainer.at_epoch_end:  # an epoch is scored first
            self.save(trainer)

    def on_epoch_end(self, trainer: Trainer) -> None:
        if self._is_due(trainer) or trainer.batches.epochs_done % self._epochs == 0:
            self.save(trainer)

    def on_rollback(self, trainer: Trainer, repeated_to: int) -> None:
        self._saved_at = trainer.progress.iteration

    def on_train_end(self, trainer: Trainer) -> None:
        if trainer.progress.iteration:
            self.save(trainer)
        self._archive.finish(trainer)

    def save(self, trainer: Trainer) -> None:
        if (iteration := trainer.progress.iteration) == self._saved_at:
            return
        self._saved_at, settings, folder = iteration, self._settings, self._archive.run.step(iteration)
        known_good = self._known_good(trainer) if self._known_good else None

        def tidy(run: RunFolder) -> None:
            run.point_latest(iteration)
            if settings.keep_last or settings.keep_every:
                run.prune(settings.keep_last or 1, settings.keep_every, known_good)

        line = f"  successfully saved checkpoint at iteration {iteration:7d} to {folder}"
        self._archive.save(trainer, folder, tidy, line)

    def _is_due(self, trainer: Trainer) -> bool:
        return trainer.is_at(self._settings.save_interval) or trainer.is_at(self._settings.keep_every)
