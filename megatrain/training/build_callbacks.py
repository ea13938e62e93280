"""A run's callbacks in their order. Pretraining and finetuning differ in how they score."""

from collections.abc import Iterator

from torch import nn

from megatrain.contracts import Task
from megatrain.data.batches import BatchSharder, EvaluationBatches
from megatrain.data.schedule import Blend
from megatrain.data.streams import Stream, StreamEvaluation
from megatrain.errors import InputError
from megatrain.monitor.scores import merge_set_scores
from megatrain.training.build_model import ModelBundle
from megatrain.training.callback import Callback
from megatrain.training.callbacks.best_model import BestModel, Plateau, Selection
from megatrain.training.callbacks.checkpoint_manager import CheckpointManager
from megatrain.training.callbacks.epoch_scores import EpochScores
from megatrain.training.callbacks.interval_log import IntervalLog
from megatrain.training.callbacks.profiling import Profiling
from megatrain.training.callbacks.progress_reports import LearningCurve, MemoryReport, ProgressBar
from megatrain.training.callbacks.rollback import Rollback
from megatrain.training.callbacks.sampling import Sampler, Sampling, continuing, own_sampler
from megatrain.training.callbacks.saving import Records, Saving
from megatrain.training.callbacks.stopping import ExitConditions, SkipStreak, StopAtZeroRate
from megatrain.training.callbacks.validation import BestTest, ClosingTest, Validation
from megatrain.training.context import Context
from megatrain.training.job import Job
from megatrain.training.prepare import RunSpec
from megatrain.utils import hardware
from megatrain.utils.hardware import peak_tflops


class Callbacks:
    best: BestModel
    test: ClosingTest | BestTest

    def __init__(
        self,
        run_spec: RunSpec,
        bundle: ModelBundle,
        sharder: BatchSharder,
        checkpoints: CheckpointManager | None,
        job: Job,
    ) -> None:
        settings = run_spec.settings
        epochs = run_spec.settings.finetuning.save_epoch
        self._run_spec = run_spec
        self._sharder = sharder
        self._checkpoints = checkpoints
        self._logger = job.logger
        self._in_base = bundle.base.stored_names if bundle.base else set()
        self._bar = ProgressBar()
        self._streak = SkipStreak(settings.guards)
        self._profiling = Profiling(settings.reports, settings.checkpoints.save, job.logger)
        self._exits = ExitConditions(settings.training, checkpoints, job.started, job.launchers)
        self._rollback = (
            Rollback(checkpoints, settings.guards) if checkpoints and settings.guards.max_rollbacks else None
        )
        known_good = self._rollback.known_good if self._rollback else None
        self._saving = Saving(checkpoints, settings.checkpoints, epochs, known_good) if checkpoints else None
        assert run_spec.code.task is not None
        validation, test = run_spec.data.held_out
        context = Context(
            run_spec.data.tokenizer, validation, test, bundle.model, run_spec.code.task, bundle.engine, sharder
        )
        self._scoring = self._score_by_epochs(context) if run_spec.by_epochs else self._score_by_iterations()
        self._sampling = self._sample(context, run_spec.code.task)

    def __iter__(self) -> Iterator[Callback]:
        run_spec = self._run_spec
        interval = self._run_spec.settings.reports.log_interval
        engine = run_spec.settings.engine
        peak = peak_tflops(hardware.describe(self._sharder.ranks.device), engine.precision, engine.tf32)
        if run_spec.settings.schedule.stop_at_zero_lr:
            yield StopAtZeroRate(self._logger)
        yield self._bar
        yield IntervalLog(self._logger, interval, run_spec.flops_per_token, peak)
        yield MemoryReport(self._logger, interval)
        if run_spec.settings.reports.profile_iterations:
            yield self._profiling
        plateau = Plateau(self.best, run_spec.settings.reports.eval_interval, run_spec.settings.finetuning.eval_epoch)
        yield from filter(None, [self.best, plateau, self._scoring, self._sampling])
        if run_spec.by_epochs and self._checkpoints:
            yield LearningCurve(self._checkpoints.run.path, self._logger)
        yield from run_spec.code.callbacks
        yield from filter(None, [self._streak, self._exits, self._rollback, self._saving])
        yield self.test
        if self._checkpoints:
            yield Records(self._checkpoints, lambda: self.test.scores is not None)

    def check(self) -> None:
        """Raise what stopped the run, now that it has saved."""
        self._streak.check()
        if self._sampling:
            self._sampling.check()

    def close(self) -> None:
        """Close the progress bar and the profiler, also after an error."""
        self._bar.close()
        self._profiling.close()

    def _score_by_iterations(self) -> Callback | None:
        run_spec = self._run_spec
        checkpoints = self._checkpoints
        sets = {name: batches for name, each in run_spec.data.validation.items() if (batches := self._some_of(each))}
        fingerprint = next(iter(sets.values())).fingerprint if sets else None
        self.best = BestModel(checkpoints, run_spec.start_point.resumed_run, fingerprint, Selection())
        self.test = ClosingTest(
            self._logger, self._some_of(run_spec.data.test), checkpoints.run if checkpoints else None
        )
        return Validation(self._logger, sets, run_spec.settings.reports.eval_interval) if sets else None

    def _some_of(self, data: Blend | Stream | None) -> EvaluationBatches | StreamEvaluation | None:
        samples = self._run_spec.settings.reports.eval_iters * self._run_spec.settings.training.global_batch_size
        if not (data and samples):
            return None
        if isinstance(data, Stream):
            return StreamEvaluation(data, self._sharder, samples)
        return EvaluationBatches(data, self._sharder, samples)

    def _sample(self, context: Context, task: Task) -> Sampling | None:
        settings = self._run_spec.settings
        samplers: list[Sampler] = [each for each in (own_sampler(task), self._run_spec.code.samples) if each]
        if prompts := settings.reports.sample_prompts:
            if self._run_spec.data.labels or context.tokenizer is None:
                raise InputError("--sample-prompts needs a language model with a tokenizer; remove it")
            for prompt in prompts:
                context.tokenizer.encode(prompt)  # which refuses a character that it lacks
            samplers.append(continuing(prompts))
        if settings.reports.sample_interval and not samplers:
            raise InputError("--sample-interval has nothing to sample; add --sample-prompts, or give the task samples")
        run = self._checkpoints.run.path if self._checkpoints else None
        epochs = settings.finetuning.eval_epoch
        if not samplers:
            return None
        return Sampling(samplers, context, settings.reports, epochs, settings.training.seed, run, self._logger)

    def _score_by_epochs(self, context: Context) -> Callback | None:
        code = self._run_spec.code
        data = self._run_spec.data
        settings = self._run_spec.settings.finetuning
        selection = Selection(settings.validation_metric, settings.validation_mode)
        self.best = BestModel(
            self._checkpoints, self._run_spec.start_point.resumed_run, data.validation_fingerprint, selection
        )
        self.test = BestTest(context, self.best, self._checkpoints, self._in_base, self._logger)
        if code.end_of_epoch_callback is None and context.valid_data is None:
            return None
        scorer = code.end_of_epoch_callback or _tasks_scores
        patience = settings.early_stopping_patience
        iterations = self._run_spec.settings.reports.eval_interval if self._run_spec.validates_inside_epochs else None
        return EpochScores(
            scorer, context, self.best, self._logger, settings.eval_epoch, patience, self._saving, iterations
        )


def _tasks_scores(model: nn.Module, epoch: int, context: Context) -> dict[str, float]:
    """Score the validation sets with the task. This is the default end-of-epoch callback."""
    sets = context.valid_data if isinstance(context.valid_data, dict) else {"": context.valid_data}
    return merge_set_scores({name: context.evaluate(data).scores for name, data in sets.items()})
