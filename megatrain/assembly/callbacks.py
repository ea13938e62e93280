"""A run's callbacks in their order. Pretraining and finetuning differ in how they score."""

from collections.abc import Iterator

from torch import nn

from megatrain.assembly.engine import ModelBundle
from megatrain.assembly.job import Job
from megatrain.assembly.plan import Plan
from megatrain.callbacks.best_model import BestModel, Selection
from megatrain.callbacks.best_test import BestTest
from megatrain.callbacks.checkpoint_manager import CheckpointManager
from megatrain.callbacks.epoch_scores import EpochScores
from megatrain.callbacks.exit_conditions import ExitConditions
from megatrain.callbacks.interval_log import IntervalLog
from megatrain.callbacks.learning_curve import LearningCurve
from megatrain.callbacks.memory_report import MemoryReport
from megatrain.callbacks.profiling import Profiling
from megatrain.callbacks.progress_bar import ProgressBar
from megatrain.callbacks.rates import Plateau, StopAtZeroRate
from megatrain.callbacks.records import Records
from megatrain.callbacks.rollback import Rollback
from megatrain.callbacks.sampling import Sampler, Sampling, continuing, own_sampler
from megatrain.callbacks.saving import Saving
from megatrain.callbacks.skip_streak import SkipStreak
from megatrain.callbacks.validation import ClosingTest, Validation
from megatrain.contracts import Task
from megatrain.data.batches import BatchSharder, EvaluationBatches
from megatrain.data.blend import Blend
from megatrain.data.streams import Stream, StreamEvaluation
from megatrain.errors import InputError
from megatrain.monitor.cards import peak_tflops
from megatrain.monitor.scores import of_several_sets
from megatrain.training.callback import Callback
from megatrain.training.context import Context
from megatrain.utils import hardware


class Callbacks:
    best: BestModel
    test: ClosingTest | BestTest

    def __init__(
        self, plan: Plan, bundle: ModelBundle, sharder: BatchSharder, checkpoints: CheckpointManager | None, job: Job
    ) -> None:
        settings, epochs = plan.settings, plan.settings.finetuning.save_epoch
        self._plan, self._sharder, self._checkpoints, self._logger = plan, sharder, checkpoints, job.logger
        self._in_base = bundle.base.stored_names if bundle.base else set()
        self._bar, self._streak = ProgressBar(), SkipStreak(settings.guards)
        self._profiling = Profiling(settings.reports, settings.checkpoints.save, job.logger)
        self._exits = ExitConditions(settings.training, checkpoints, job.started, job.launchers)
        self._rollback = (
            Rollback(checkpoints, settings.guards) if checkpoints and settings.guards.max_rollbacks else None
        )
        known_good = self._rollback.known_good if self._rollback else None
        self._saving = Saving(checkpoints, settings.checkpoints, epochs, known_good) if checkpoints else None
        assert plan.own.task is not None
        validation, test = plan.data.held_out
        context = Context(plan.data.tokenizer, validation, test, bundle.model, plan.own.task, bundle.engine, sharder)
        self._scoring = self._score_by_epochs(context) if plan.by_epochs else self._score_by_iterations()
        self._sampling = self._sample(context, plan.own.task)

    def __iter__(self) -> Iterator[Callback]:
        plan, interval = self._plan, self._plan.settings.reports.log_interval
        engine = plan.settings.engine
        peak = peak_tflops(hardware.describe(self._sharder.ranks.device), engine.precision, engine.tf32)
        if plan.settings.schedule.stop_at_zero_lr:
            yield StopAtZeroRate(self._logger)
        yield self._bar
        yield IntervalLog(self._logger, interval, plan.flops_per_token, peak)
        yield MemoryReport(self._logger, interval)
        if plan.settings.reports.profile_iterations:
            yield self._profiling
        plateau = Plateau(self.best, plan.settings.reports.eval_interval, plan.settings.finetuning.eval_epoch)
        yield from filter(None, [self.best, plateau, self._scoring, self._sampling])
        if plan.by_epochs and self._checkpoints:
            yield LearningCurve(self._checkpoints.run.path, self._logger)
        yield from plan.own.callbacks
        yield from filter(None, [self._streak, self._exits, self._rollback, self._saving])
        yield self.test
        if self._checkpoints:
            yield Records(self._checkpoints, lambda: self.test.scores is not None)

    def check(self) -> None:
        """Raises what stopped the run, now that it has saved."""
        self._streak.check()
        if self._sampling:
            self._sampling.check()

    def close(self) -> None:
        """Even after an error."""
        self._bar.close()
        self._profiling.close()

    def _score_by_iterations(self) -> Callback | None:
        plan, checkpoints = self._plan, self._checkpoints
        sets = {name: batches for name, each in plan.data.validation.items() if (batches := self._some_of(each))}
        fingerprint = next(iter(sets.values())).fingerprint if sets else None
        self.best = BestModel(checkpoints, plan.start_point.resumed_run, fingerprint, Selection())
        self.test = ClosingTest(self._logger, self._some_of(plan.data.test), checkpoints.run if checkpoints else None)
        return Validation(self._logger, sets, plan.settings.reports.eval_interval) if sets else None

    def _some_of(self, data: Blend | Stream | None) -> EvaluationBatches | StreamEvaluation | None:
        samples = self._plan.settings.reports.eval_iters * self._plan.settings.training.global_batch_size
        if not (data and samples):
            return None
        if isinstance(data, Stream):
            return StreamEvaluation(data, self._sharder, samples)
        return EvaluationBatches(data, self._sharder, samples)

    def _sample(self, context: Context, task: Task) -> Sampling | None:
        settings = self._plan.settings
        samplers: list[Sampler] = [each for each in (own_sampler(task), self._plan.own.samples) if each]
        if prompts := settings.reports.sample_prompts:
            if self._plan.data.labels or context.tokenizer is None:
                raise InputError("--sample-prompts needs a language model with a tokenizer; remove it")
            for prompt in prompts:
                context.tokenizer.encode(prompt)  # which refuses a character that it lacks
            samplers.append(continuing(prompts))
        if settings.reports.sample_interval and not samplers:
            raise InputError("--sample-interval has nothing to sample; add --sample-prompts, or give the task samples")
        run, epochs = self._checkpoints.run.path if self._checkpoints else None, settings.finetuning.eval_epoch
        if not samplers:
            return None
        return Sampling(samplers, context, settings.reports, epochs, settings.training.seed, run, self._logger)

    def _score_by_epochs(self, context: Context) -> Callback | None:
        own, data, settings = self._plan.own, self._plan.data, self._plan.settings.finetuning
        selection = Selection(settings.validation_metric, settings.validation_mode)
        self.best = BestModel(
            self._checkpoints, self._plan.start_point.resumed_run, data.validation_fingerprint, selection
        )
        self.test = BestTest(context, self.best, self._checkpoints, self._in_base, self._logger)
        if own.end_of_epoch_callback is None and context.valid_data is None:
            return None
        scorer, patience = own.end_of_epoch_callback or _tasks_scores, settings.early_stopping_patience
        iterations = (
            self._plan.settings.reports.eval_interval if "eval_interval" in self._plan.request.choices else None
        )
        return EpochScores(
            scorer, context, self.best, self._logger, settings.eval_epoch, patience, self._saving, iterations
        )


def _tasks_scores(model: nn.Module, epoch: int, context: Context) -> dict[str, float]:
    """The default end-of-epoch callback."""
    sets = context.valid_data if isinstance(context.valid_data, dict) else {"": context.valid_data}
    return of_several_sets({name: context.evaluate(data).scores for name, data in sets.items()})
