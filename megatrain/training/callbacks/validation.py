"""Validation at an interval, and the closing test of the best weights."""

import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from megatrain.engine.contract import StepResult
from megatrain.monitor.run_logger import RunLogger, named_line, scores_line, validation_lines
from megatrain.monitor.scores import merge_set_scores
from megatrain.training.callbacks.best_weights import BestWeights
from megatrain.training.callbacks.checkpoint_manager import CheckpointManager
from megatrain.training.callbacks.scored_data import Describer, Scored
from megatrain.training.callbacks.set_scores import ScoredSet
from megatrain.training.context import Context
from megatrain.training.trainer import Callback, Trainer

Sets = Mapping[str, ScoredSet]


class MoreScores(NamedTuple):
    """The benchmarks."""

    measure: Callable[[], dict[str, float]]
    scored: dict[str, Scored]  # by task


class Validation(Callback):
    """`benchmarks` gives further scores. Those of the pretrained weights, if it `scores_start`, are only logged."""

    def __init__(
        self, logger: RunLogger, sets: Sets, benchmarks: MoreScores | None, interval: int, scores_start: bool
    ) -> None:
        self._logger = logger
        self._sets = sets
        self._benchmarks = benchmarks
        self._interval = interval
        self._scores_start = scores_start

    def on_train_begin(self, trainer: Trainer) -> None:
        if self._scores_start:
            _score(trainer, trainer.progress.iteration, self._sets, self._logger, "validation", self._benchmarks)

    def on_iteration_end(self, trainer: Trainer, result: StepResult) -> None:
        if trainer.is_at(self._interval):
            trainer.notify(
                "on_validation_end",
                _score(trainer, trainer.progress.iteration, self._sets, self._logger, "validation", self._benchmarks),
            )


class ClosingTest(Callback):
    """Tests what a complete pretraining run leaves: the best weights in its folder, or else the final ones."""

    def __init__(
        self, batches: ScoredSet | None, best: BestWeights, checkpoints: CheckpointManager | None, logger: RunLogger
    ) -> None:
        self._batches = batches
        self._best = best
        self._checkpoints = checkpoints
        self._logger = logger
        self.scores: dict[str, float] | None = None

    def on_train_end(self, trainer: Trainer) -> None:
        if self._batches is None or not trainer.is_complete:
            return
        with self._best.loaded(trainer) as (iteration, _):
            self.scores = _score(trainer, iteration, {"test": self._batches}, self._logger, "test")
        if self._checkpoints:
            results = {**self.scores, "type": "test", "iteration": iteration}
            self._checkpoints.change(trainer, lambda run: run.write_test(results))


def _score(
    trainer: Trainer, iteration: int, sets: Sets, logger: RunLogger, split: str, benchmarks: MoreScores | None = None
) -> dict[str, float]:
    started = time.perf_counter()
    results = {name: each.score(trainer) for name, each in sets.items()}
    scores = merge_set_scores({name: each.scores for name, each in results.items()})
    bits = merge_set_scores({name: each.bits for name, each in results.items()})
    corpora = next((each.corpora for each in results.values()), {})
    when = f"iteration {iteration} on test set" if split == "test" else f"iteration {iteration}"
    if sets:
        logger.say(*validation_lines(when, scores["loss"]))
    if len(scores | bits) > 1:
        logger.say(named_line("scores", scores | bits))
    if benchmarks:
        with trainer.timers("evaluation", on_host=True), trainer.engine.evaluating(), trainer.ranks.around_users_code():
            measured = benchmarks.measure()
        logger.say(named_line(f"benchmarks at {when}", measured := trainer.ranks.share(measured)))
        scores |= measured
    for name, own in corpora.items():
        logger.say(named_line(f"corpus {name}", own))
        logger.plot(f"{split}/{name}", iteration, own)
    duration = round(1000 * (time.perf_counter() - started), 3)
    scored = {name: each.scored for name, each in results.items()} | (benchmarks.scored if benchmarks else {})
    details = bits | ({"corpora": corpora} if corpora else {}) | {"scored": scored}
    logger.record(split, **scores | details | {"iteration": iteration, "duration_ms": duration})
    logger.plot(split, iteration, scores | bits)
    return scores


class BestTest(Callback):
    """Tests the best weights of a finetuning run."""

    def __init__(
        self,
        context: Context,
        describer: Describer,
        best: BestWeights,
        checkpoints: CheckpointManager | None,
        logger: RunLogger,
    ) -> None:
        self._context = context
        self._describer = describer
        self._best = best
        self._checkpoints = checkpoints
        self._logger = logger
        self.scores: dict[str, float] | None = None

    def on_validation_end(self, trainer: Trainer, scores: dict[str, float]) -> None:
        if self._context.test_data is not None:
            self._best.hold(trainer)

    def on_train_end(self, trainer: Trainer) -> None:
        if self._context.test_data is None or not trainer.is_complete:
            return
        if not self._best.is_selected:
            self._logger.say("note: no score selected a best, so the final weights are tested")
        with self._best.loaded(trainer) as (iteration, epoch), trainer.engine.evaluating():
            evaluation = self._context.evaluate(self._context.test_data)
        self.scores = evaluation.scores
        self._logger.say(scores_line(f"test, with the weights of epoch: {epoch}", self.scores))
        scored = {"test": self._describer.dataset(self._context.test_data)}
        self._logger.record("test", **self.scores | {"iteration": iteration, "epoch": epoch, "scored": scored})
        self._logger.plot("test", iteration, self.scores)
        if self._checkpoints:
            results = {**self.scores, "type": "test", "epoch": epoch, "iteration": iteration} if self.scores else None
            self._checkpoints.change(trainer, lambda run: run.write_test(results, evaluation.predictions))
