"""Validation at an interval, with early stopping, and the closing test of the best weights."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from megatrain.distributed.ranks import is_shared
from megatrain.engine.contract import StepResult
from megatrain.training.callbacks.checkpoint_manager import CheckpointManager
from megatrain.training.trainer import Callback, Interval, Trainer
from megatrain.training.validation.best_model import BestModel
from megatrain.training.validation.best_weights import BestWeights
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
    save: Callable[[Trainer], None] | None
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
            if self.save and is_shared(error):
                self._is_owed = True
                self.save(trainer)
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
        is_withheld = self.evaluator.scorer and not (
            results.own or (self.best.selection.metric or "loss") in results.of_sets
        )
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
    """Tests the best weights of a complete run. With no folder, only a run of epochs holds on to those."""

    evaluator: Evaluator
    best: BestWeights
    checkpoints: CheckpointManager | None
    scores: dict[str, float] | None = None

    def on_validation_end(self, trainer: Trainer, scores: dict[str, float]) -> None:
        if self.evaluator.sets and trainer.epoch is not None:
            self.best.hold(trainer)

    def on_train_end(self, trainer: Trainer) -> None:
        if not (self.evaluator.sets and trainer.is_complete):
            return
        if not self.best.is_selected:
            self.evaluator.logger.say("note: no score selected a best, so the final weights are tested")
        with self.best.loaded(trainer) as (iteration, epoch):
            results = self.evaluator.evaluate(trainer, iteration, epoch)
        self.scores = results.scores
        if self.checkpoints:
            when = ({} if epoch is None else {"epoch": epoch}) | {"iteration": iteration}
            record = {**self.scores, "type": "test", **when} if self.scores else None
            self.checkpoints.change(trainer, lambda run: run.write_test(record, results.first_set.predictions))
