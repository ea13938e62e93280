"""Scores the model at the end of an epoch, and stops a run that has ceased to improve."""

import inspect
import time
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from megatrain.distributed.ranks import is_shared
from megatrain.engine.contract import StepResult
from megatrain.errors import InputError
from megatrain.monitor.run_logger import RunLogger, scores_line
from megatrain.training.callbacks.best_model import BestModel
from megatrain.training.callbacks.saving import Saving
from megatrain.training.callbacks.scored_data import Scored
from megatrain.training.callbacks.validation import MoreScores
from megatrain.training.context import Context
from megatrain.training.trainer import Callback, Trainer

Scorer = Callable[..., Mapping[str, Any] | None]

_BEFORE_THE_FIRST = -1  # the epoch of the pretrained weights


def scorer_keywords(scorer: Scorer) -> set[str]:
    """Return the optional arguments that an end-of-epoch callback takes, and refuse one that can't be called."""
    try:
        signature = inspect.signature(scorer)
        names = {"summary_writer", "context"} & signature.parameters.keys()
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
            names.add("summary_writer")
        signature.bind("model", "epoch", **dict.fromkeys(names))
    except (TypeError, ValueError) as error:
        raise InputError(
            f"the end-of-epoch callback can't be called ({error}); define it as "
            "f(model, epoch, summary_writer=None, context=None)"
        ) from None
    return names


class EpochScores(Callback):
    """Every rank calls the scorer, and the first rank's scores decide.

    If it fails, the epoch is saved before the error is raised, and a resume scores it first.
    """

    def __init__(
        self,
        scorer: Scorer | None,
        describe: Callable[[], dict[str, Scored]],
        benchmarks: MoreScores | None,
        context: Context,
        best: BestModel,
        logger: RunLogger,
        interval: int,
        patience: int | None,
        saving: Saving | None,
        iterations: int | None,
        scores_start: bool,
    ) -> None:
        self._scorer = scorer
        self._describe = cache(describe)  # the scorer's sets
        self._benchmarks = benchmarks
        self._scores_start = scores_start  # the pretrained weights, whose scores are only logged
        self._context = context
        self._best = best
        self._logger = logger
        self._interval = interval
        self._patience = patience
        self._saving = saving
        self._iterations = iterations  # between further scores, inside the epochs
        self._since_best = 0
        self._is_owed = False

    def on_train_begin(self, trainer: Trainer) -> None:
        if self._scores_start:
            self._measure(trainer, _BEFORE_THE_FIRST)
        if self._is_owed:
            self._score(trainer)
        self._check_patience(trainer)

    def on_iteration_end(self, trainer: Trainer, result: StepResult) -> None:
        if trainer.is_at(self._iterations) and not trainer.at_epoch_end:
            self._score_or_save(trainer)

    def on_epoch_end(self, trainer: Trainer) -> None:
        if trainer.batches.epochs_done % self._interval == 0 or trainer.is_at(self._iterations):
            self._score_or_save(trainer)

    def _score_or_save(self, trainer: Trainer) -> None:
        try:
            self._score(trainer)
        except Exception as error:
            if self._saving and is_shared(error):
                self._is_owed = True
                self._saving.save(trainer)
            raise
        self._check_patience(trainer)

    def _score(self, trainer: Trainer) -> None:
        self._is_owed = False
        if scores := self._measure(trainer, trainer.epoch):
            trainer.notify("on_validation_end", scores)
            self._since_best = 0 if self._best.iteration == trainer.progress.iteration else self._since_best + 1

    def _measure(self, trainer: Trainer, epoch: int | None) -> dict[str, float]:
        """Log the scores, and return them, unless the scorer has withheld its own."""
        iteration = trainer.progress.iteration
        started = time.perf_counter()
        with trainer.timers("evaluation", on_host=True), trainer.engine.evaluating(), trainer.ranks.around_users_code():
            own = self._call_scorer(trainer, epoch)
            scores = own | (self._benchmarks.measure() if self._benchmarks else {})
            competes = bool(own) or self._scorer is None
            if competes:
                self._best.selection.settled(scores)
        scores, competes = trainer.ranks.share((scores, competes))
        if scores:
            with trainer.timers("evaluation", on_host=True):
                scored = self._describe() | (self._benchmarks.scored if self._benchmarks else {})
            duration = round(1000 * (time.perf_counter() - started), 3)
            self._logger.say(
                scores_line("before training" if epoch == _BEFORE_THE_FIRST else f"epoch: {epoch}", scores)
            )
            self._logger.record(
                "epoch", iteration=iteration, epoch=epoch, scores=scores, scored=scored, duration_ms=duration
            )
            self._logger.plot("validation", iteration, scores)
        return scores if competes else {}

    def _call_scorer(self, trainer: Trainer, epoch: int | None) -> dict[str, float]:
        if self._scorer is None:
            return {}
        offered = {"summary_writer": self._logger.summaries, "context": self._context}
        returned = self._scorer(trainer.model, epoch, **{name: offered[name] for name in scorer_keywords(self._scorer)})
        return (_as_scores(returned) if trainer.ranks.is_first else None) or {}

    def _check_patience(self, trainer: Trainer) -> None:
        if self._patience and self._since_best >= self._patience and not trainer.is_complete:
            self._logger.say(f"stopping early: no new best within --early-stopping-patience {self._patience}")
            trainer.end_here()

    def state_dict(self) -> dict[str, Any]:
        return {"since_best": self._since_best, "is_owed": self._is_owed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._since_best = state["since_best"]
        self._is_owed = state["is_owed"]


def _as_scores(returned: Any) -> dict[str, float] | None:
    try:
        return None if returned is None else {str(name): float(value) for name, value in returned.items()}
    except (AttributeError, TypeError, ValueError, RuntimeError):
        raise InputError(
            f"the end-of-epoch callback returned {returned!r:.200}; return None, or numbers by name, "
            'such as {"accuracy": 0.9}'
        ) from None
