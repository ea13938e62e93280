"""Settles and checks all that can be known before DeepSpeed starts."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

from megatrain.assembly.data import RunData, open_data
from megatrain.assembly.finetuning_data import open_files
from megatrain.assembly.growth import Growth
from megatrain.assembly.speed import settle_speed
from megatrain.assembly.start_point import StartPoint, find_start_point
from megatrain.assembly.user_code import UserCode
from megatrain.callbacks.best_model import Selection
from megatrain.config.combinations import refuse_any
from megatrain.config.compat.deepspeed_json import DeepSpeedJson
from megatrain.config.keywords import agree
from megatrain.config.options import Choice, options_of
from megatrain.config.resolve import Request, resolve, with_defaults
from megatrain.config.settings import (
    TABLE_TASKS,
    CheckpointSettings,
    EngineSettings,
    FinetuningSettings,
    ModelSettings,
    ScheduleSettings,
    Settings,
    TokenizerSettings,
    TrainingSettings,
)
from megatrain.contracts import ScoredTask
from megatrain.data.probes import probe
from megatrain.data.schedule import samples_in_run
from megatrain.data.tables.table import is_table
from megatrain.distributed.ranks import Ranks
from megatrain.errors import InputError
from megatrain.models.foreign import build_foreign
from megatrain.models.transformer import flops_per_token
from megatrain.monitor.scores import of_several_sets
from megatrain.tasks.lm import LanguageModelling

_MOST_TOKENS_IN_A_PASS = 8192


@dataclass(frozen=True)
class Plan:
    settings: Settings
    deepspeed: DeepSpeedJson
    by_epochs: bool
    own: UserCode
    start_point: StartPoint
    data: RunData
    flops_per_token: int | None  # known for the built-in model on token data
    request: Request
    resolver: Callable[[Request], Settings]  # for a request that differs from it

    @property
    def flops(self) -> int:
        """Of the whole run; 0 if they are not known."""
        return (self.flops_per_token or 0) * samples_in_run(self.settings.training) * self.data.tokens_per_sample

    @property
    def allows_bf16(self) -> bool:
        return "bf16" not in self.deepspeed.disabled_precisions

    def with_engine(self, engine: EngineSettings) -> "Plan":
        return replace(self, settings=replace(self.settings, engine=engine))


def make_plan(request: Request, own: UserCode, ranks: Ranks, say: Callable[[str], None]) -> Plan:
    plan = draft_plan(request, own, ranks, ranks.size, say)
    return plan.with_engine(settle_speed(plan.settings.engine, plan.flops / ranks.size, plan.allows_bf16, ranks, say))


def draft_plan(request: Request, own: UserCode, ranks: Ranks, size: int, say: Callable[[str], None]) -> Plan:
    """For `size` ranks, with the choices that depend on the hardware still open."""
    for notice in request.notices:
        say(notice)
    checkpoints = request.section(CheckpointSettings)
    start_point = find_start_point(checkpoints, ranks)
    with ranks.together():
        own = own.completed(request)
        request = _with_loaders_batches(request, own.datasets[0])
        resumed = start_point.checkpoint.settings if start_point.checkpoint else None
        # A run that began from pretrained weights keeps what it took from them, with or without the flag.
        base = resumed if resumed and resumed["load_pretrained"] else None
        if start_point.weights and checkpoints.load_pretrained:
            base = start_point.weights.settings
        resolver = partial(resolve, ranks=size, resumed=resumed, base=base)
        if start := start_point.schedule_start(request.section(ScheduleSettings).reset_lr_schedule, checkpoints.save):
            request = with_defaults(request, "the reset", lr_schedule_start=start)
        if resumed and request.section(TrainingSettings).task in TABLE_TASKS:  # the rows may have decided its length
            kept = {name: resumed.get(name) for name in ["seq_length", "fit_seq_length"]}
            request = with_defaults(request, "the run", **kept)
        settings = resolver(request)
        _check_task_is_named(request)
        data = _open(settings, request, own, start_point, say)
        if data.task and type(own.task) is LanguageModelling:
            own = replace(own, task=data.task)
        if own.model is None and start_point.transformers_config:
            fixed = [name for name in options_of(ModelSettings) if name != "vocab_size"]
            if start_point.weights and data.vocab_size != start_point.weights.settings["vocab_size"]:
                fixed.append("vocab_size")
            why = f"is for the built-in model, not for a {start_point.transformers_config['model_type']}; remove it"
            refuse_any(request.choices, [*fixed, "reset_attention_mask", "reset_position_ids"], why)
            own = replace(own, model=partial(build_foreign, start_point.transformers_config, data.labels))
        if settings.freezing.lora_rank and own.model is None and start_point.weights is None:
            raise InputError("LoRA updates a trained model; give one with --load-pretrained")
        start_point.check_freezing(settings.freezing)
        start_point.check_optimizer(settings.optimizer.optimizer, settings.training.phase_settings)
        start_point.check_recipe(own.recipe)
        _check_needs_built_in(settings, own, data)
        settings = resolver(request := _with_lengths(request, settings, data))
        if request.by_epochs:
            _check_selection(settings.finetuning, own, data)
        settings = replace(settings, tables=replace(settings.tables, **data.columns))
        if data.vocab_size:
            settings = replace(settings, model=replace(settings.model, vocab_size=data.vocab_size))
        elif own.model is None:
            raise InputError("the built-in model needs a vocabulary; pass vocab_size, or a model of your own")
        start_point.check_data(data.fingerprints, settings.flat(), request.by_epochs)
        if own.model is None:
            start_point.check_model(settings.model, checkpoints)
    if len(set(ranks.gather(tuple(source["fingerprint"] for source in data.fingerprints)))) > 1:
        raise InputError("the ranks see different data under the same name; give every host the same files")

    flops = None
    if own.model is None and data.tokens_per_sample:
        flops = flops_per_token(settings.model, data.tokens_per_sample)
    return Plan(settings, request.deepspeed, request.by_epochs, own, start_point, data, flops, request, resolver)


def _with_loaders_batches(request: Request, data: Any) -> Request:
    if not (isinstance(data, DataLoader) and data.batch_size):
        return request
    choices = dict(request.choices)
    agree(choices, "micro_batch_size", Choice(data.batch_size, f"train_data's batch_size of {data.batch_size}"))
    return replace(request, choices=choices)


def _with_lengths(request: Request, settings: Settings, data: RunData) -> Request:
    """Of the run and of an epoch, which the data decides."""
    per_epoch = data.iterations_in_an_epoch(settings.training.global_batch_size)
    if data.stream:
        why = "needs data that can seek, and train_data is a stream; remove it"
        refuse_any(request.choices, ["rampup_batch_size", "num_workers"], why)
        if layout := settings.parallel.describe():
            raise InputError(f"a model that is split as {layout} {why}")
    lengths: dict[str, Any] = {"lr_epoch_iters": per_epoch} if per_epoch else {}
    if data.seq_length:
        request = _with_length_of_rows(request, settings, data)
    if request.by_epochs:
        lengths["train_iters"] = settings.finetuning.epochs * per_epoch
        if not (per_epoch or request.choices.keys() & {"train_iters", "lr_decay_iters"}):
            lengths["lr_decay_style"] = "constant"
    return with_defaults(request, "the data", **lengths)


def _with_length_of_rows(request: Request, settings: Settings, data: RunData) -> Request:
    """Where the rows have made the length large, the same global batch takes more and smaller passes."""
    assert data.seq_length is not None
    fitted = Choice(data.seq_length, f"--seq-length {data.seq_length} (from the data)")
    request = replace(request, choices=request.choices | {"seq_length": fitted})
    if not data.columns.get("fit_seq_length", settings.tables.fit_seq_length):
        return request
    micro_batch = min(request.usual_micro_batch, max(1, _MOST_TOKENS_IN_A_PASS // data.seq_length))
    request = with_defaults(request, "the default", global_batch_size=settings.training.global_batch_size)
    return replace(request, usual_micro_batch=micro_batch)


def _check_task_is_named(request: Request) -> None:
    data = request.choices.get("train_data")
    if data and "task" not in request.choices and is_table(Path(data.value).expanduser()):
        raise InputError(f"{data} is a table; add --task classify, multiple-choice or sft, or lm for plain text")


def _check_needs_built_in(settings: Settings, own: UserCode, data: RunData) -> None:
    if settings.engine.recomputation == "selective" and own.model is not None:
        # torch does not notice every change in place to a product that it keeps, and the gradient is then wrong.
        raise InputError("selective recomputation is for the built-in model; use --recompute-granularity full")
    if own.model is not None and (layout := settings.parallel.describe()):
        raise InputError(
            f"only the built-in model can be split as {layout}; the nearest layout has --zero-stage 3 instead"
        )
    if settings.model.z_loss and (own.model is not None or data.labels):
        raise InputError("--z-loss is for the built-in model's loss on tokens; remove it, or set it to 0")


def _open(
    settings: Settings, request: Request, own: UserCode, start_point: StartPoint, say: Callable[[str], None]
) -> RunData:
    tokenizer = start_point.weights.tokenizer() if start_point.weights else None
    task = settings.training.task
    if (
        start_point.pretrained
        and tokenizer is None
        and task in TABLE_TASKS
        and settings.tokenizer == TokenizerSettings()
    ):
        raise InputError(f"{start_point.pretrained.name} has no tokenizer; name the one that it used, with --tokenizer")
    files, has_datasets = settings.finetuning, any(dataset is not None for dataset in own.datasets)
    if has_datasets and (files.train_data or settings.reports.valid_data or files.test_data):
        raise InputError("train_data, valid_data and test_data mix files with datasets; pass one kind")
    needs_head = task == "classify" and not settings.tables.pattern
    if task in TABLE_TASKS and (has_datasets or own.forward_step or own.collate_fn or (own.model and needs_head)):
        raise InputError(
            f"the {task} task trains a language model on files; for a model or data of your own, pass a forward_step"
        )
    if settings.model.block_lm and own.model:
        raise InputError("blank infilling is for the built-in model; leave out your own, or --block-lm")
    growth = Growth.of(settings, request.choices, start_point, is_own_model=own.model is not None)
    if request.by_epochs and not has_datasets:
        return open_files(settings, tokenizer, own.model is None and not start_point.transformers_config, growth, say)
    data = open_data(settings, own.datasets, tokenizer, growth, say)
    if has_datasets and not (data.stream or own.recipe):  # a recipe has a fingerprint of its own
        return replace(data, fingerprints=[data.fingerprints[0] | {"probe": probe(own.train_data)}])
    return data


def _check_selection(settings: FinetuningSettings, own: UserCode, data: RunData) -> None:
    """Now, where possible, what would otherwise be found only after an epoch."""
    selection = Selection(settings.validation_metric, settings.validation_mode)
    if own.end_of_epoch_callback is None:
        if data.held_out[0] is None and (selection.metric or settings.early_stopping_patience):
            raise InputError("there is nothing to select the best by; give --valid-data or --end-of-epoch-callback")
        if isinstance(own.task, ScoredTask):
            sets = data.held_out[0] if isinstance(data.held_out[0], dict) else [""]
            selection.name_in(of_several_sets(dict.fromkeys(sets, dict.fromkeys(own.task.score_names, 0.0))))
    if selection.metric:
        selection.sign_of(selection.metric)
