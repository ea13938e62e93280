"""Saves the run at an interval, and wherever it stops."""

import json
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatrain.checkpoint.reader import Checkpoint
from megatrain.checkpoint.run_folder import RunFolder
from megatrain.checkpoint.writer import Snapshot, reporting_disk_errors, write_checkpoint
from megatrain.engine.contract import StepResult
from megatrain.errors import InputError
from megatrain.metrics.journal import Journal
from megatrain.training.callback import Callback
from megatrain.training.trainer import Trainer


@dataclass(frozen=True)
class Archive:
    """A run folder, and what goes into each of its checkpoints besides the trainer's state."""

    run: RunFolder
    identity: dict[str, Any]
    attachments: Mapping[str, bytes]
    in_base: Collection[str]  # the frozen tensors, which are left to the pretrained weights
    journal: Journal

    def save(self, trainer: Trainer, folder: Path, scores: dict[str, float] | None = None) -> None:
        """With `scores`, it is a best checkpoint, which holds no optimizer state."""
        started, engine = time.perf_counter(), trainer.engine
        with trainer.timers("saving", on_host=True):
            pieces = engine.owned_pieces(with_optimizer=scores is None, without=self.in_base)
            aliases = {alias: name for alias, name in engine.aliases().items() if name not in self.in_base}
            snapshot = Snapshot(self.identity, trainer.state_dict(), scores, pieces, aliases, self.attachments)
            write_checkpoint(folder, snapshot, trainer.ranks)
        duration = round(1000 * (time.perf_counter() - started), 3)
        iteration = trainer.progress.iteration
        self.journal.record(
            "checkpoint", iteration=iteration, name=folder.name, best=bool(scores), duration_ms=duration
        )

    def load_weights(self, trainer: Trainer, folder: Path) -> Checkpoint:
        """Put one of this run's own checkpoints into the engine."""
        checkpoint = Checkpoint(folder, trainer.ranks)
        trainer.engine.load_weights(checkpoint, without=self.in_base)
        return checkpoint

    def change(self, trainer: Trainer, action: Callable[[RunFolder], Any]) -> None:
        """Have the first rank act on the folder, while the others wait to hear how it went."""
        with trainer.ranks.together(), reporting_disk_errors(self.run.path):
            if trainer.ranks.is_first:
                action(self.run)


class Saving(Callback):
    """Comes after the callbacks that have state, so that a checkpoint holds what they made of its iteration."""

    def __init__(self, archive: Archive, interval: int | None, epochs: int, keep_last: int | None) -> None:
        self._archive, self._interval, self._epochs, self._keep_last = archive, interval, epochs, keep_last

    def on_train_begin(self, trainer: Trainer) -> None:
        try:
            json.dumps(trainer.state_dict())
        except (TypeError, ValueError) as error:
            raise InputError(
                f"a callback's state can't be saved ({error}); use numbers, text, lists and dicts"
            ) from None
        iteration = trainer.progress.iteration
        self._saved_at = iteration if trainer.ranks.share(self._archive.run.step(iteration).exists()) else 0
        if self._saved_at:  # a kill may have come between the save and the pointers
            self._archive.change(trainer, lambda run: run.point_latest(iteration))

    def on_iteration_end(self, trainer: Trainer, result: StepResult) -> None:
        if trainer.is_at(self._interval) and not trainer.at_epoch_end:  # an epoch is scored first
            self.save(trainer)

    def on_epoch_end(self, trainer: Trainer) -> None:
        if trainer.is_at(self._interval) or trainer.batches.epochs_done % self._epochs == 0:
            self.save(trainer)

    def on_train_end(self, trainer: Trainer) -> None:
        if trainer.progress.iteration != self._saved_at:
            self.save(trainer)

    def save(self, trainer: Trainer) -> None:
        iteration = self._saved_at = trainer.progress.iteration
        folder = self._archive.run.step(iteration)
        self._archive.save(trainer, folder)
        self._archive.change(trainer, lambda run: run.point_latest(iteration))
        if keep_last := self._keep_last:
            self._archive.change(trainer, lambda run: run.keep_last(keep_last))
        self._archive.journal.say(f"  successfully saved checkpoint at iteration {iteration:7d} to {folder}")
