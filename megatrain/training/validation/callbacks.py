"""Validation at an interval, with early stopping, and the closing test of the best weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megatrain.checkpoint.reader import Checkpoint, HeldWeights, copied_to_host
from megatrain.contracts import Piece
from megatrain.distributed.ranks import is_shared
from megatrain.engine.contract import StepResult
from megatrain.training.callbacks.saving import Saving
from megatrain.training.trainer import Callback, Interval, Trainer
from megatrain.training.validation.best_model import BestModel
from megatrain.training.validation.evaluator import BEFORE_THE_FIRST, Evaluator


@dataclass
class Validation(Callback):
    """Scores the model at each `interval`, and ends a run that has ceased to improve.

    If scoring fails, the run is saved before the error is raised, and a resume scores those weights first.
    """

    stored_name = "EpochScores"

    evaluator: Evaluator
    interval: Interval
    best: BestModel
    patience: int | None
    saving: Saving | None
    scores_start: bool  # the pretrained weights, whose scores are only logged
    _since_best: int = 0
    _is_owed: bool = False

    def on_train_begin(self, trainer: Trainer) -> None:
        if self.scores_start:
            self._measure(trainer, None if trainer.epoch is None else BEFORE_THE_FIRST)
        if self._is_owed:
            self._validate(trainer)
        self._check_patience(trainer)

    def on_iteration_end(self, trainer: Trainer, result: StepResult) -> None:
        if not trainer.at_epoch_end:  # where it waits until every callback has seen the iteration
            self.on_epoch_end(trainer)

    def on_epoch_end(self, trainer: Trainer) -> None:
        if not self.interval.ends_at(trainer):
            return
        try:
            self._validate(trainer)
        except Exception as error:
            if self.saving and is_shared(error):
                self._is_owed = True
                self.saving.save(trainer)
            raise
        self._check_patience(trainer)

    def _validate(self, trainer: Trainer) -> None:
        self._is_owed = False
        if scores := self._measure(trainer, trainer.epoch):
            trainer.notify("on_validation_end", scores)
            self._since_best = 0 if self.best.iteration == trainer.progress.iteration else self._since_best + 1

    def _measure(self, trainer: Trainer, epoch: int | None) -> dict[str, float]:
        """Return the scores that compete for the best. There are none if the scorer withholds the one that selects."""
        results = self.evaluator.evaluate(trainer, trainer.progress.iteration, epoch)
        metric = self.best.selection.metric or "loss"
        is_withheld = self.evaluator.scorer and not (results.own or metric in results.of_sets)
        if is_withheld or not results.scores:
            return {}
        with trainer.ranks.together():
            self.best.selection.settled(results.scores)  # which raises if they can't select it
        return results.scores

    def _check_patience(self, trainer: Trainer) -> None:
        if self.patience and self._since_best >= self.patience and not trainer.is_complete:
            self.evaluator.logger.say(f"stopping early: no new best within --early-stopping-patience {self.patience}")
            trainer.end_here()

    def state_dict(self) -> dict[str, Any]:
        return {"since_best": self._since_best, "is_owed": self._is_owed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._since_best = state["since_best"]
        self._is_owed = state["is_owed"]


@dataclass
class ClosingTest(Callback):
    """Tests the best weights of a complete run, and then puts the final ones into the engine again.

    With no folder, only a run of epochs holds on to its best weights: in host memory, apart from the frozen ones.
    """

    evaluator: Evaluator
    best: BestModel
    scores: dict[str, float] | None = None
    _held: list[Piece] = field(default_factory=list)

    def on_validation_end(self, trainer: Trainer, scores: dict[str, float]) -> None:
        """Keep the weights in memory, if they are the best so far and no folder keeps them."""
        must_hold = self.evaluator.sets and trainer.epoch is not None and self.best.checkpoints is None
        if must_hold and self.best.iteration == trainer.progress.iteration:
            self._held.clear()
            if not trainer.is_complete:
                self._held = _copy(trainer)

    def on_train_end(self, trainer: Trainer) -> None:
        if not (self.evaluator.sets and trainer.is_complete):
            return
        if self.best.iteration is None:
            self.evaluator.logger.say("note: no score selected a best, so the final weights are tested")
        with self._best_weights(trainer) as (iteration, epoch):
            results = self.evaluator.evaluate(trainer, iteration, epoch)
        self.scores = results.scores
        if checkpoints := self.best.checkpoints:
            when = ({} if epoch is None else {"epoch": epoch}) | {"iteration": iteration}
            record = {**self.scores, "type": "test", **when} if self.scores else None
            checkpoints.change(trainer, lambda run: run.write_test(record, results.first_set.predictions))

    @contextmanager
    def _best_weights(self, trainer: Trainer) -> Iterator[tuple[int, int | None]]:
        """Load the best weights that the run still has, and yield their iteration and their epoch."""
        best = self.best
        last = trainer.progress.iteration
        if best.iteration is None or best.iteration == last or not (best.checkpoints or self._held):
            yield last, trainer.epoch
        elif checkpoints := best.checkpoints:
            _load_saved(trainer, checkpoints.run.best_step(best.iteration))
            yield best.iteration, best.epoch
            _load_saved(trainer, checkpoints.run.step(last))
        else:
            final = _copy(trainer)
            _load_held(trainer, self._held)
            yield best.iteration, best.epoch
            _load_held(trainer, final)


def _copy(trainer: Trainer) -> list[Piece]:
    return copied_to_host(trainer.engine.owned_pieces(False, trainer.names_in_base))


def _load_saved(trainer: Trainer, folder: Path) -> None:
    checkpoint = Checkpoint(folder, trainer.ranks)
    trainer.load_weights(checkpoint, checkpoint.manifest.tensors)


def _load_held(trainer: Trainer, pieces: list[Piece]) -> None:
    weights = HeldWeights(pieces, trainer.engine.aliases(), trainer.ranks)
    trainer.load_weights(weights, set(weights.pieces))
