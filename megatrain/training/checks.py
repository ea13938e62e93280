"""Refuses a run whose settings do not suit its code, its weights or its data."""

from collections.abc import Mapping
from typing import Any

from megatrain.config.options import Choices, refuse_any
from megatrain.config.settings import Settings
from megatrain.contracts import ScoredTask
from megatrain.data.tables.table import is_table
from megatrain.errors import InputError
from megatrain.models.model_source import ModelSource
from megatrain.monitor.scores import merge_set_scores
from megatrain.optim.schedule import learning_rate
from megatrain.tasks.lm import LanguageModelling
from megatrain.tasks.registry import TABLE_TASKS, check_architecture
from megatrain.training.distillation.teacher import check_teacher
from megatrain.training.resume import StartPoint
from megatrain.training.run_spec import RunSpec
from megatrain.training.user_code import UserCode
from megatrain.training.validation.best_model import Selection
from megatrain.training.validation.sets import BITS


def check_before_data(
    settings: Settings, asked: Choices, code: UserCode, source: ModelSource, start_point: StartPoint
) -> None:
    """Refuse what can be told without the data, which may take long to open."""
    task, weights = settings.training.task, start_point.weights
    if (file := asked.get("train_data")) and "task" not in asked and is_table(file.value):
        raise InputError(f"{file} is a table; add --task {' or '.join(TABLE_TASKS)}, or lm for plain text")
    if weights and type(code.task) is LanguageModelling:
        check_architecture(task, source.architecture, weights.name)
    if kind := TABLE_TASKS.get(task):
        if kind.has_reference and weights is None:
            raise InputError(f"{task} moves a trained model away from what it was; give one with --load-pretrained")
        if (pretrained := start_point.pretrained) and not (settings.tokenizer.names_one or pretrained.tokenizer()):
            raise InputError(f"{pretrained.name} has no tokenizer; name the one that it used, with --tokenizer")
        lacks_output_layer = kind.needs_output_layer(settings.tables.pattern) and not source.can_classify
        if code.has_datasets or code.forward_step or code.collate_fn or lacks_output_layer:
            raise InputError(
                f"the {task} task trains a language model on files; for a model or data of your own, pass a "
                "forward_step"
            )
    source.check(settings, asked, is_pretrained=weights is not None)
    start_point.check_freezing(settings.freezing)
    start_point.check_optimizer(settings.optimizer.optimizer, settings.training.phase_settings)
    start_point.check_recipe(code.recipe)


def check_with_data(run_spec: RunSpec, asked: Choices) -> None:
    settings, data, start_point = run_spec.settings, run_spec.data, run_spec.start_point
    if settings.engine.bitwise and data.stream:
        raise InputError("--bitwise needs data that can seek, and a stream's batches depend on the ranks; remove it")
    if settings.model.z_loss and (data.labels or not run_spec.model_source.has_fused_loss):
        raise InputError("--z-loss is for the built-in model's loss on tokens; remove it, or set it to 0")
    if not (settings.model.untie_embeddings_and_output_weights or data.labels):
        why = "is for an output layer with weights of its own; use --embedding-lr-scale, which sets both"
        refuse_any(asked, ["output_lr_scale"], why)
    _check_selection(run_spec)
    if settings.schedule.cools_down and start_point.resumed_settings:
        _check_cooldown(run_spec, start_point.resumed_settings)
    if run_spec.teacher:
        check_teacher(run_spec.teacher.model, settings, run_spec.task, data.tokenizer)
    start_point.check_data(data.fingerprints, settings.flat(), data.has_epochs, asked)
    start_point.check_model(run_spec.model_source, settings.model, settings.checkpoints, asked)


def _check_cooldown(run_spec: RunSpec, resumed: Mapping[str, Any]) -> None:
    """Refuse iterations that would all be at a cool-down's final rate, which is usually 0."""
    schedule = run_spec.settings.schedule
    if resumed.get("cooldown_iters"):
        if run_spec.settings.training.train_iters > resumed["train_iters"]:
            raise InputError(
                f"the run's cool-down ends at iteration {resumed['train_iters']}, at a rate of {schedule.cooled_lr:g}; "
                "to train on, add --reset-lr-schedule, or branch from a checkpoint before it"
            )
    elif not run_spec.request.deepspeed.scheduler:
        rate = learning_rate(schedule, max(1, schedule.cooldown_start - schedule.lr_schedule_start))
        if rate <= schedule.cooled_lr:
            raise InputError(
                f"a cool-down can't fall from the checkpoint's rate of {rate:g} to {schedule.cooled_lr:g}; "
                f"{'give a lower --min-lr, or ' if rate else ''}branch from an earlier checkpoint"
            )


def _check_selection(run_spec: RunSpec) -> None:
    """Refuse now a choice of the best that would otherwise fail only at a validation."""
    reports, data, task = run_spec.settings.reports, run_spec.data, run_spec.task
    selection = Selection(reports.validation_metric, reports.validation_mode)
    if not run_spec.has_scores and (selection.metric or reports.early_stopping_patience):
        raise InputError("there is nothing to select the best by; give --valid-data or --end-of-epoch-callback")
    if selection.metric and not run_spec.code.scorer and (isinstance(task, ScoredTask) or not data.validation):
        bits = [BITS] if run_spec.counts_bytes else []
        by_set = {
            name: dict.fromkeys([*(getattr(task, "score_names", ()) if each.is_whole else ["loss"]), *bits], 0.0)
            for name, each in data.validation.items()
        }
        of_benchmarks = run_spec.benchmarks.score_names if run_spec.benchmarks else []
        selection.name_in(merge_set_scores(by_set) | dict.fromkeys(of_benchmarks, 0.0))  # which raises if it is not
    elif run_spec.benchmarks and not (run_spec.code.scorer or data.validation):
        selection.sign_of(run_spec.benchmarks.score_names[0])
    if selection.metric:
        selection.sign_of(selection.metric)  # which raises if it is not known which way is better
