"""Tags the checkpoint with the best validation score, and tells the plateau schedule of that score."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from megatrain.checkpoint.finding import open_best
from megatrain.checkpoint.manifest import DamagedCheckpoint, Manifest
from megatrain.checkpoint.run_folder import RunFolder
from megatrain.data.checksums import Checksums, checksums_differ
from megatrain.errors import InputError
from megatrain.logs.directions import direction_of
from megatrain.training.callbacks.checkpoint_manager import CheckpointManager
from megatrain.training.trainer import Callback, Interval, Trainer
from megatrain.utils.files import finite

Content = Callable[[Checksums | None], Checksums]  # reads a validation set, as far as it was read before


@dataclass(frozen=True)
class Selection:
    """Which score selects the best, and which way. By default the first, the way that its name implies."""

    metric: str | None = None
    mode: str | None = None

    def name_in(self, scores: Mapping[str, float]) -> str:
        name = self.metric or next(iter(scores))
        if name not in scores:
            raise InputError(
                f"{name} is not among the scores returned: {', '.join(scores)}; choose one with --validation-metric"
            )
        return name

    def sign_of(self, name: str) -> int:
        if (mode := self.mode or direction_of(name)) is None:
            raise InputError(f"it is not known whether a higher {name} is better; give --validation-mode max or min")
        return 1 if mode == "max" else -1

    def settled(self, scores: Mapping[str, float]) -> "Selection":
        """Return this selection with its name fixed, so that later scores can't change what "the first" is."""
        name = self.name_in(scores)
        self.sign_of(name)
        return Selection(name, self.mode)

    def beats(self, scores: Mapping[str, float], best: Mapping[str, float] | None) -> bool:
        name = self.name_in(scores)
        sign = self.sign_of(name)
        return sign * scores[name] > (sign * best[name] if best else -math.inf)


@dataclass
class BestModel(Callback):
    """Tags the best checkpoint. NaN never wins, and a tie keeps the earlier one.

    The best folder holds its own score, and a resume reads it from there: that stays true if the run was killed between
    tagging a best and its next save.
    """

    checkpoints: CheckpointManager | None
    resumed_from: RunFolder | None  # which holds the checkpoint that this run goes on from
    samples: int | str | None  # what a validation scores, by size or content: scores over others can't be compared
    content: Content | None  # where that is only a size, tells whether the samples are still the same
    selection: Selection
    iteration: int | None = None
    epoch: int | None = None
    scores: dict[str, float] | None = None
    has_other_content: bool = False  # than when the run last saved
    _checksums: Checksums | None = None
    _outdated: str | None = None  # why the scores to come can't be compared with the best's

    def on_train_begin(self, trainer: Trainer) -> None:
        if self.checkpoints is None:
            return
        before = self._checksums
        self._checksums = self._read_content(trainer, before)
        self.has_other_content = checksums_differ(before, self._checksums)
        own = self.checkpoints.run
        source = self.resumed_from
        is_own = source is not None and source.path.resolve() == own.path.resolve()
        if not is_own and trainer.ranks.share(own.find_best()):
            self._drop(trainer, "superseded", "belongs to an attempt that saved no checkpoint")
        folder = trainer.ranks.share(source.find_best()) if source else None
        if source is None or folder is None:
            return
        try:
            best = open_best(source, folder, trainer.ranks)
        except DamagedCheckpoint as damage:
            if is_own:
                self._drop(trainer, "damaged", f"is damaged ({damage})")
            else:
                self.checkpoints.logger.say(f"warning: {folder} is damaged ({damage}), so this run starts with no best")
            return
        folder, manifest = best.folder, best.manifest
        stored = manifest.state["callbacks"]["megatrain.BestModel#0"]
        metric = self.selection.metric or stored.get("metric") or "loss"
        compares = self.samples in (None, stored["samples"]) and metric in (manifest.scores or {})
        compares &= not checksums_differ(stored.get("checksums"), self._checksums)
        if not is_own and (not compares or manifest.iteration > trainer.progress.iteration):
            return
        if compares:
            self.selection = Selection(metric, self.selection.mode)
        else:
            self._outdated = f"has no {metric} on the samples that are now scored"
        self.iteration = manifest.iteration
        self.epoch = stored.get("epoch")
        self.scores = manifest.scores
        self.checkpoints.change(trainer, lambda run: _adopt(run, folder, manifest, self.epoch))

    def on_iteration_begin(self, trainer: Trainer) -> None:
        self._drop_if_outdated(trainer)

    def on_validation_end(self, trainer: Trainer, scores: dict[str, float]) -> None:
        self._drop_if_outdated(trainer)
        iteration = trainer.progress.iteration
        self.selection = self.selection.settled(scores)
        # After a kill, the best's own iteration may come round again, on a layout that rounds differently.
        if iteration == self.iteration or not self.selection.beats(scores, self.scores):
            return
        self.iteration = iteration
        self.epoch = trainer.epoch
        self.scores = scores
        if self.checkpoints:
            tag = partial(RunFolder.point_best, iteration=iteration, epoch=self.epoch, scores=finite(scores))
            self.checkpoints.save(trainer, tag, scores)

    def on_rollback(self, trainer: Trainer, repeated_to: int) -> None:
        if self.iteration is not None and self.iteration > repeated_to:
            self._drop(trainer, "rolled-back", f"is from iteration {self.iteration}, which is undone")

    def state_dict(self) -> dict[str, Any]:
        return {
            "samples": self.samples,
            "epoch": self.epoch,
            "metric": self.selection.metric,
            "checksums": self._checksums,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._checksums = state.get("checksums") if state["samples"] == self.samples else None

    def _read_content(self, trainer: Trainer, before: Checksums | None) -> Checksums | None:
        with trainer.ranks.together():
            own = self.content(before) if self.content and trainer.ranks.is_first else None
        return trainer.ranks.share(own)

    def _drop_if_outdated(self, trainer: Trainer) -> None:
        """Set aside a best that can't be compared, but only once the run goes on: a finished run keeps its own."""
        if self._outdated:
            self._drop(trainer, "superseded", self._outdated)
            self._outdated = None

    def _drop(self, trainer: Trainer, suffix: str, why: str) -> None:
        assert self.checkpoints is not None
        self.checkpoints.logger.say(f"warning: {self.checkpoints.run.best} {why}; it is set aside as *.{suffix}")
        self.checkpoints.change(trainer, lambda run: run.drop_best(suffix))
        self.iteration = self.epoch = self.scores = None


def _adopt(run: RunFolder, best: Path, manifest: Manifest, epoch: int | None) -> None:
    assert manifest.scores is not None
    folder = run.best_step(manifest.iteration)
    if best.resolve() != folder.resolve():  # another run's, or a copy of this run that followed the link
        run.remove(folder)
        run.atomic.copy(best, folder)
    run.point_best(manifest.iteration, epoch, finite(manifest.scores))


class Plateau(Callback):
    """Tells the schedules of the score that selects the best, and so comes after `BestModel`."""

    def __init__(self, best: BestModel, interval: Interval) -> None:
        self._best = best
        self._interval = interval
        self._basis: list[Any] | None = None  # what the last score measured, and on which samples

    def on_validation_end(self, trainer: Trainer, scores: dict[str, float]) -> None:
        name = self._best.selection.name_in(scores)
        sign = self._best.selection.sign_of(name)
        if not self._interval.recurs_at(trainer):
            return  # a longer run has no validation here
        basis = [name, sign, self._best.samples]
        is_comparable = self._basis in (None, basis) and not self._best.has_other_content
        trainer.engine.observe(sign * scores[name], compares=is_comparable)
        self._basis, self._best.has_other_content = basis, False

    def state_dict(self) -> dict[str, Any]:
        return {"basis": self._basis}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._basis = state["basis"]
