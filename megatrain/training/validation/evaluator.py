"""One validation or test: the scores of its sets, of the user's scorer and of the benchmarks."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

from megatrain.contracts import Evaluation
from megatrain.monitor.run_logger import RunLogger, named_line, scores_line, validation_lines
from megatrain.monitor.scores import merge_set_scores
from megatrain.tasks.harness.benchmarks import Benchmarks
from megatrain.training.context import Context
from megatrain.training.trainer import Trainer
from megatrain.training.validation.describing import Scored
from megatrain.training.validation.scorer import Scorer
from megatrain.training.validation.sets import ScoredSet

BEFORE_THE_FIRST = -1  # the epoch of pretrained weights


@dataclass(frozen=True)
class Results:
    own: dict[str, float]  # the user's scores
    of_sets: dict[str, float]
    of_benchmarks: dict[str, float]
    first_set: Evaluation
    duration_ms: float

    @property
    def scores(self) -> dict[str, float]:
        """All of them. The user's come first, since by default the first selects the best."""
        return self.own | self.of_sets | self.own | self.of_benchmarks


@dataclass(frozen=True)
class Evaluator:
    """Measures the scores, and logs them. Every rank must make the same calls, and gets the same results."""

    split: str  # validation or test
    sets: Mapping[str, ScoredSet]
    describe: Callable[[], dict[str, Scored]]  # what the scores are measured on
    context: Context
    logger: RunLogger
    scorer: Scorer | None = None
    benchmarks: Benchmarks | None = None

    def evaluate(self, trainer: Trainer, iteration: int, epoch: int | None) -> Results:
        """Score the weights that the engine holds, which are those of this iteration and epoch."""
        with trainer.timers("evaluation", on_host=True):
            results = self._measure(trainer, epoch)
            scored = self._scored
        if epoch is None:
            self._log_iteration(results, iteration, scored)
        else:
            self._log_epoch(results, iteration, epoch, scored)
        self.logger.plot(self.split, iteration, results.scores)
        return results

    @cached_property
    def _scored(self) -> dict[str, Scored]:
        return self.describe()

    def _measure(self, trainer: Trainer, epoch: int | None) -> Results:
        started = time.perf_counter()
        with trainer.engine.evaluating():
            by_set = {name: each.score() for name, each in self.sets.items()}
            with trainer.ranks.around_users_code():
                writer = self.logger.summaries
                own = self.scorer.scores(trainer.model, epoch, writer, self.context) if self.scorer else {}
                of_benchmarks = self.benchmarks.scores(self.context, self.logger.say) if self.benchmarks else {}
        of_sets = merge_set_scores({name: each.scores for name, each in by_set.items()})
        own, of_sets, of_benchmarks = trainer.ranks.share((own, of_sets, of_benchmarks))
        duration = round(1000 * (time.perf_counter() - started), 3)
        return Results(own, of_sets, of_benchmarks, next(iter(by_set.values()), Evaluation({})), duration)

    def _log_iteration(self, results: Results, iteration: int, scored: dict[str, Scored]) -> None:
        """Write Megatron's lines, and a record with each score as a key."""
        logger, corpora = self.logger, results.first_set.corpora
        when = f"iteration {iteration}" + (" on test set" if self.split == "test" else "")
        if results.of_sets:
            logger.say(*validation_lines(when, results.of_sets["loss"]))
        if results.own or len(results.of_sets) > 1:
            logger.say(named_line("scores", results.own | results.of_sets | results.own))
        if results.of_benchmarks:
            logger.say(named_line(f"benchmarks at {when}", results.of_benchmarks))
        for name, own in corpora.items():
            logger.say(named_line(f"corpus {name}", own))
            logger.plot(f"{self.split}/{name}", iteration, own)
        if results.scores:
            details = {"scored": scored, "iteration": iteration, "duration_ms": results.duration_ms}
            logger.record(self.split, **results.scores | ({"corpora": corpora} if corpora else {}) | details)

    def _log_epoch(self, results: Results, iteration: int, epoch: int, scored: dict[str, Scored]) -> None:
        """Write GLM's line, and a record of the epoch or of its test."""
        logger, scores = self.logger, results.scores
        if self.split == "test":
            logger.say(scores_line(f"test, with the weights of epoch: {epoch}", scores))
            logger.record("test", **scores | {"iteration": iteration, "epoch": epoch, "scored": scored})
        elif scores:
            logger.say(scores_line("before training" if epoch == BEFORE_THE_FIRST else f"epoch: {epoch}", scores))
            logger.record(
                "epoch", iteration=iteration, epoch=epoch, scores=scores, scored=scored, duration_ms=results.duration_ms
            )
