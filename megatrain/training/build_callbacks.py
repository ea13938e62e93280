"""Builds a run's callbacks, in the order in which they are called."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from megatrain.contracts import Task
from megatrain.data.batches import BatchSharder, EvaluationBatches
from megatrain.data.schedule import Blend
from megatrain.data.streams import Stream, StreamEvaluation
from megatrain.errors import InputError
from megatrain.logs.scored import BENCHMARK, BENCHMARK_SETTINGS, TASK_SETTINGS
from megatrain.monitor.run_logger import RunLogger
from megatrain.monitor.scores import merge_set_scores, selecting_set
from megatrain.tasks.dpo.task import DPOTask
from megatrain.tasks.lm import LanguageModelling
from megatrain.training.build_model import ModelBundle
from megatrain.training.callbacks.best_model import BestModel, Content, Plateau, Selection
from megatrain.training.callbacks.best_weights import BestWeights
from megatrain.training.callbacks.checkpoint_manager import CheckpointManager
from megatrain.training.callbacks.epoch_scores import EpochScores
from megatrain.training.callbacks.interval_log import IntervalLog
from megatrain.training.callbacks.profiling import Profiling
from megatrain.training.callbacks.progress_reports import LearningCurve, MemoryReport, ProgressBar
from megatrain.training.callbacks.reference_scores import ReferenceScores
from megatrain.training.callbacks.rollback import Rollback
from megatrain.training.callbacks.sampling import Sampler, Sampling, continuing, own_sampler
from megatrain.training.callbacks.saving import Records, Saving
from megatrain.training.callbacks.scored_data import Describer, Scored
from megatrain.training.callbacks.set_scores import ScoredSet
from megatrain.training.callbacks.stopping import ExitConditions, SkipStreak, StopAtZeroRate
from megatrain.training.callbacks.validation import BestTest, ClosingTest, MoreScores, Validation
from megatrain.training.context import Context
from megatrain.training.job import Job
from megatrain.training.prepare import RunSpec
from megatrain.training.trainer import Callback
from megatrain.utils import hardware

_TOKENS_TO_SCORE, _EXAMPLES_TO_SCORE = 2**19, 1024


@dataclass(frozen=True)
class Callbacks:
    in_order: list[Callback]
    best: BestModel
    test: ClosingTest | BestTest


class _Scoring(NamedTuple):
    """The callbacks in which pretraining and finetuning differ."""

    best: BestModel
    validation: Validation | EpochScores | None
    test: ClosingTest | BestTest


def build_callbacks(
    run_spec: RunSpec, bundle: ModelBundle, sharder: BatchSharder, checkpoints: CheckpointManager | None, job: Job
) -> Callbacks:
    """At each iteration they log, validate, tag the best, sample, decide whether to stop, and then save."""
    settings = run_spec.settings
    reports = settings.reports
    logger = job.logger
    task = run_spec.code.task
    assert task is not None
    valid_data, test_data = run_spec.data.held_out
    context = Context(run_spec.data.tokenizer, valid_data, test_data, bundle.model, task, bundle.engine, sharder)

    rollback = saving = None
    if checkpoints:
        rollback = Rollback(checkpoints, settings.guards) if settings.guards.max_rollbacks else None
        known_good = rollback.known_good if rollback else None
        saving = Saving(checkpoints, settings.checkpoints, settings.finetuning.save_epoch, known_good)
    describer = _describer(run_spec, sharder, job)
    if run_spec.by_epochs:
        scoring = _scoring_by_epochs(run_spec, context, describer, checkpoints, saving, bundle.names_in_base, logger)
    else:
        scoring = _scoring_by_iterations(run_spec, context, describer, checkpoints, bundle.names_in_base, logger)
    peak = hardware.peak_tflops(hardware.describe(job.ranks.device), settings.engine.precision, settings.engine.tf32)

    in_order = [
        StopAtZeroRate(logger) if settings.schedule.stop_at_zero_lr else None,
        ProgressBar(),
        IntervalLog(logger, reports.log_interval, run_spec.flops_per_token, peak, settings.engine.bitwise),
        MemoryReport(logger, reports.log_interval),
        Profiling(reports, job.outputs, logger) if reports.profile_iterations else None,
        _reference_scores(run_spec, task, describer.settings["reference"], context, checkpoints, logger)
        if isinstance(task, DPOTask)
        else None,
        scoring.best,
        Plateau(scoring.best, reports.eval_interval, settings.finetuning.eval_epoch),
        scoring.validation,
        _sampling(run_spec, task, context, job.outputs, logger),
        LearningCurve(job.outputs, logger) if job.outputs and run_spec.by_epochs else None,
        *run_spec.code.callbacks,
        SkipStreak(settings.guards),
        ExitConditions(settings.training, checkpoints, job.started, job.launchers),
        rollback,
        saving,
        scoring.test,
        Records(checkpoints, lambda: scoring.test.scores is not None) if checkpoints else None,
    ]
    return Callbacks([callback for callback in in_order if callback is not None], scoring.best, scoring.test)


def _scoring_by_iterations(
    run_spec: RunSpec,
    context: Context,
    describer: Describer,
    checkpoints: CheckpointManager | None,
    names_in_base: set[str],
    logger: RunLogger,
) -> _Scoring:
    reports, sharder = run_spec.settings.reports, describer.sharder
    samples = _samples_to_score(run_spec)

    def first_samples(data: Blend | Stream | None) -> EvaluationBatches | StreamEvaluation | None:
        if not (data and samples):
            return None
        if isinstance(data, Stream):
            return StreamEvaluation(data, sharder, samples)
        return EvaluationBatches(data, sharder, samples)

    sets = {name: batches for name, data in run_spec.data.validation.items() if (batches := first_samples(data))}
    selecting = [*sets.values(), None][selecting_set(sets, reports.validation_metric)]
    is_of_text = run_spec.data.tokens_per_sample and type(run_spec.code.task) is LanguageModelling
    scored = partial(ScoredSet, tokenizer=run_spec.data.tokenizer if is_of_text else None, describer=describer)
    test = first_samples(run_spec.data.test)
    validation = None
    if sets or run_spec.benchmarks:
        scored_sets = {name: scored(each) for name, each in sets.items()}
        benchmarks = _benchmarks(run_spec, context, logger)
        validation = Validation(logger, scored_sets, benchmarks, reports.eval_interval, _scores_start(run_spec))
    content = selecting.checksums if isinstance(selecting, EvaluationBatches) else None
    best = _best(run_spec, checkpoints, None if selecting is None else selecting.fingerprint, content)
    weights = BestWeights(best, checkpoints, names_in_base)
    return _Scoring(best, validation, ClosingTest(None if test is None else scored(test), weights, checkpoints, logger))


def _samples_to_score(run_spec: RunSpec) -> int:
    """Return the most samples of a validation or test. By default, the batch size has no say in it."""
    if (batches := run_spec.settings.reports.eval_iters) is not None:
        return batches * run_spec.settings.training.global_batch_size
    length = run_spec.data.tokens_per_sample
    return -(-_TOKENS_TO_SCORE // length) if length else _EXAMPLES_TO_SCORE


def _scoring_by_epochs(
    run_spec: RunSpec,
    context: Context,
    describer: Describer,
    checkpoints: CheckpointManager | None,
    saving: Saving | None,
    names_in_base: set[str],
    logger: RunLogger,
) -> _Scoring:
    settings = run_spec.settings.finetuning
    best = _best(run_spec, checkpoints, run_spec.data.validation_fingerprint, run_spec.data.validation_content)
    scorer = run_spec.code.end_of_epoch_callback or (None if context.valid_data is None else _tasks_scores)
    validation = None
    if scorer or run_spec.benchmarks:
        validation = EpochScores(
            scorer=scorer,
            describe=partial(_describe_sets, run_spec, describer),
            benchmarks=_benchmarks(run_spec, context, logger),
            context=context,
            best=best,
            logger=logger,
            interval=settings.eval_epoch,
            patience=settings.early_stopping_patience,
            saving=saving,
            iterations=run_spec.settings.reports.eval_interval if run_spec.validates_inside_epochs else None,
            scores_start=_scores_start(run_spec),
        )
    return _Scoring(
        best,
        validation,
        BestTest(context, describer, BestWeights(best, checkpoints, names_in_base), checkpoints, logger),
    )


def _best(
    run_spec: RunSpec, checkpoints: CheckpointManager | None, samples: int | str | None, content: Content | None
) -> BestModel:
    """`samples` and `content` identify the validation set that selects the best, unless a benchmark does."""
    reports, benchmarks = run_spec.settings.reports, run_spec.benchmarks
    if benchmarks and (samples is None or reports.validation_metric in benchmarks.score_names):
        samples, content = benchmarks.fingerprint, None
    selection = Selection(reports.validation_metric, reports.validation_mode)
    return BestModel(checkpoints, run_spec.start_point.resumed_run, samples, content, selection)


def _benchmarks(run_spec: RunSpec, context: Context, logger: RunLogger) -> MoreScores | None:
    if not (benchmarks := run_spec.benchmarks):
        return None
    flat = run_spec.settings.flat()
    settings = {name: flat[name] for name in BENCHMARK_SETTINGS}
    tasks = (name.rpartition("/")[0] for name in benchmarks.score_names)
    scored = {task: {"task": BENCHMARK, "text": task, "settings": settings} for task in tasks}
    return MoreScores(partial(benchmarks.scores, context, logger.say), scored)


def _describer(run_spec: RunSpec, sharder: BatchSharder, job: Job) -> Describer:
    flat, data = run_spec.settings.flat(), run_spec.data
    settings: dict[str, Any] = {name: flat[name] for name in TASK_SETTINGS.get(flat["task"], ())}
    if isinstance(run_spec.code.task, DPOTask):
        start = run_spec.start_point.lineage(run_spec.settings.checkpoints, job.ranks)["started_from"]
        settings["reference"] = start["load_pretrained"]["fingerprint"]
    own = run_spec.code.forward_step or type(run_spec.code.task)
    if not (getattr(own, "__module__", None) or "").startswith("megatrain."):
        settings["scorer"] = getattr(own, "__name__", "")
    columns = {name: value for name, value in data.columns.items() if "column" in name}
    context = 0 if run_spec.settings.model.block_lm else data.tokens_per_sample
    return Describer(flat["task"], settings, columns, context, sharder)


def _describe_sets(run_spec: RunSpec, describer: Describer) -> dict[str, Scored]:
    """Describe the validation sets of a finetuning run, under the names that their scores have."""
    if (valid := run_spec.data.valid_data) is None:
        return {}
    sets = valid if isinstance(valid, dict) else {"validation": valid}
    if scorer := run_spec.code.end_of_epoch_callback:
        own = replace(describer, settings={**describer.settings, "scorer": getattr(scorer, "__name__", "")})
        return {"validation": own.for_own_scorer(list(sets.values()))}
    return {str(name): describer.dataset(data) for name, data in sets.items()}


def _scores_start(run_spec: RunSpec) -> bool:
    return run_spec.settings.reports.eval_on_start and run_spec.start_point.pretrained is not None


def _reference_scores(
    run_spec: RunSpec,
    task: DPOTask,
    fingerprint: str,
    context: Context,
    checkpoints: CheckpointManager | None,
    logger: RunLogger,
) -> ReferenceScores:
    settings, start_point = run_spec.settings, run_spec.start_point
    valid = context.valid_data.values() if isinstance(context.valid_data, dict) else [context.valid_data]
    sets = list(filter(None, [*valid, context.test_data, run_spec.data.rows]))
    return ReferenceScores(task, sets, fingerprint, start_point, context, checkpoints, logger, settings)


def _sampling(
    run_spec: RunSpec, task: Task, context: Context, folder: Path | None, logger: RunLogger
) -> Sampling | None:
    settings = run_spec.settings
    samplers: list[Sampler] = [sampler for sampler in (own_sampler(task), run_spec.code.samples) if sampler]
    if prompts := settings.reports.sample_prompts:
        if run_spec.data.labels or context.tokenizer is None:
            raise InputError("--sample-prompts needs a language model with a tokenizer; remove it")
        for prompt in prompts:
            context.tokenizer.encode(prompt)  # which refuses a character that it lacks
        samplers.append(continuing(prompts))
    if not samplers:
        if settings.reports.sample_interval:
            raise InputError("--sample-interval has nothing to sample; add --sample-prompts, or give the task samples")
        return None
    epochs = settings.finetuning.eval_epoch
    return Sampling(samplers, context, settings.reports, epochs, settings.training.seed, folder, logger)


def _tasks_scores(model: nn.Module, epoch: int, context: Context) -> dict[str, float]:
    """Score the validation sets with the task. This is the default end-of-epoch callback."""
    sets = context.valid_data if isinstance(context.valid_data, dict) else {"": context.valid_data}
    return merge_set_scores({name: context.evaluate(data).scores for name, data in sets.items()})
