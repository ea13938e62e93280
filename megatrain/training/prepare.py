"""Takes a request down to a `RunSpec`: the stored state, then the data, then the final settings.

It validates everything that does not need DeepSpeed. The settings are resolved before the data is opened,
so that a wrong flag does not wait for a corpus to be tokenised, and once more with what the data has decided.
"""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from megatrain.checkpoint.reader import Checkpoint
from megatrain.checkpoint.stored_model import StoredModel
from megatrain.config.compat.deepspeed_json import DeepSpeedJson
from megatrain.config.model import ModelSettings
from megatrain.config.options import Choice, Choices, agree, options_of, refuse_any
from megatrain.config.phases import RATE_SCALES, resolve_phases
from megatrain.config.resolve import Request, resolve, with_defaults
from megatrain.config.resuming import to_keep
from megatrain.config.settings import (
    CheckpointSettings,
    DistillationSettings,
    PhaseSettings,
    ScheduleSettings,
    Settings,
    TokenizerSettings,
    TrainingSettings,
)
from megatrain.contracts import Phase, ScoredTask
from megatrain.convert.sources import Source
from megatrain.data.checksums import checksums_of
from megatrain.data.samples import probe
from megatrain.data.schedule import Position, samples_in_run
from megatrain.data.tables.table import is_table
from megatrain.distributed.ranks import Ranks
from megatrain.errors import InputError
from megatrain.models.foreign import architecture_of, build_foreign
from megatrain.models.transformer import flops_per_token
from megatrain.monitor.scores import merge_set_scores
from megatrain.storage.paths import exists, path_of
from megatrain.tasks.datasets import Growth, RunData, open_data
from megatrain.tasks.finetuning_data import ModelKind, open_files
from megatrain.tasks.harness.benchmarks import Benchmarks
from megatrain.tasks.harness.reader import Reader
from megatrain.tasks.lm import LanguageModelling
from megatrain.tasks.registry import TABLE_TASKS, check_architecture
from megatrain.tasks.sft.task import SFTTask
from megatrain.training.callbacks.best_model import Selection
from megatrain.training.distillation.teacher import check_teacher
from megatrain.training.past_samples import in_the_runs_order
from megatrain.training.resume import StartPoint, find_start_point
from megatrain.training.sources import open_teacher
from megatrain.training.user_code import UserCode
from megatrain.utils import hardware

_MOST_TOKENS_IN_A_PASS = {"cpu": 2048, "cuda": 8192}  # beyond which a device gains little speed
_LONGEST_FOR_A_NEW_MODEL = 8192


@dataclass(frozen=True)
class RunSpec:
    """What a run is built from. The loop and the callbacks never see it."""

    settings: Settings
    deepspeed: DeepSpeedJson
    by_epochs: bool
    code: UserCode
    start_point: StartPoint
    data: RunData
    validates_inside_epochs: bool  # as a finetuning run does if it is given `--eval-interval`
    settings_of_phases: Callable[[Sequence[Phase]], list[PhaseSettings]]  # phases exist only once the model is built
    given: dict[str, Any]  # the flags that a resume keeps
    teacher: Source | None = None
    benchmarks: Benchmarks | None = None
    choices: Choices | None = None  # all that was asked for, unless some of it came as Python objects

    @property
    def has_fixed_shapes(self) -> bool:
        training = self.settings.training
        has_short_passes = any(size % training.micro_batch_size for size in training.rampup_batch_size[:2])
        return self.data.tokens_per_sample > 0 and not self.settings.model.block_lm and not has_short_passes

    @property
    def flops_per_token(self) -> int | None:
        """The FLOPs for each token, which are known only for the built-in model on token data."""
        if self.code.model is None and self.data.tokens_per_sample:
            return flops_per_token(self.settings.model, self.data.tokens_per_sample)
        return None

    @property
    def flops(self) -> int:
        """The FLOPs of the whole run, or 0 if they are not known."""
        length = self.data.tokens_per_sample or self.data.tokens_per_row
        per_token = flops_per_token(self.settings.model, length) if length and self.code.model is None else 0
        return per_token * samples_in_run(self.settings.training) * length

    @property
    def samples_by_source(self) -> list[float]:
        """The samples that the whole run takes from each source, with those of its earlier blends and batch sizes."""
        schedule = self.data.data_schedule(self.settings.training, self.by_epochs)
        manifest = self.start_point.checkpoint.manifest if self.start_point.checkpoint else None
        position = Position(manifest.iteration, manifest.state["data"]["cursors"]) if manifest else Position(0, [])
        return schedule.samples_by_the_end(position, self.settings.training.train_iters)

    @property
    def passes(self) -> list[float]:
        """How often the whole run passes over each source."""
        pairs = zip(self.samples_by_source, self.data.training.sources, strict=True)
        return [samples / len(source) for samples, source in pairs]


def prepare_run(
    request: Request,
    code: UserCode,
    ranks: Ranks,
    world_size: int,
    say: Callable[[str], None],
    start_point: StartPoint | None = None,
    teacher: Source | None = None,
) -> RunSpec:
    """Return the run, with its precision and compiling still open: `speed.py` settles those.

    `megatrain plan` prepares a run for a `world_size` of ranks that do not exist, and may give a `start_point` or a
    `teacher` whose weights are only described.
    """
    for notice in request.notices:
        say(notice)
    start_point = start_point or find_start_point(request.section(CheckpointSettings), ranks)
    request = start_point.completed(request, code.replaced_flags)
    choices, given = None if code.has_objects else request.choices, to_keep(request.choices)
    if not teacher and (name := request.section(DistillationSettings).teacher):
        teacher = open_teacher(name, start_point.checkpoint, ranks)

    with ranks.together():
        code = code.completed(request.choices)
        request = _with_stored_state(_with_dataloader_batch_size(request, code.train_data), start_point)
        resolver = partial(
            resolve, ranks=world_size, resumed=start_point.resumed_settings, base=start_point.base_settings
        )

        settings = resolver(request)
        _check_task_is_named(request)
        _check_architecture(settings, code, start_point)
        open_it = partial(_open_data, settings, request, code, start_point, teacher.model if teacher else None, say)
        data = in_the_runs_order(open_it, start_point.checkpoint.manifest.run["data"] if start_point.checkpoint else [])
        code = _with_implied_code(code, data, start_point, request.choices)
        _check_can_start(settings, code, data, start_point)
        _check_rates(settings, code, data, request.choices)

        request = _with_lengths(request, settings, data, hardware.kind_of(ranks.device))
        settings = resolver(request, found=data.found_settings)
        benchmarks = _benchmarks(settings, code, data, start_point) if settings.benchmarks.eval_tasks else None
        _check_selection(settings, code, data, benchmarks, request.by_epochs)
        if teacher:
            _check_distillation(teacher.model, settings, code, data)
        if code.model is None and not data.vocab_size:
            raise InputError("the built-in model needs a vocabulary; pass vocab_size, or a model of your own")
        start_point.check_data(data.fingerprints, settings.flat(), request.by_epochs)
        if code.model is None:
            start_point.check_model(settings.model, settings.checkpoints)
    if len(set(ranks.gather(tuple(source["fingerprint"] for source in data.fingerprints)))) > 1:
        raise InputError("the ranks see different data under the same name; give every host the same files")

    has_scores = benchmarks is not None or _has_scores(settings, code, data, request.by_epochs)

    def settings_of_phases(phases: Sequence[Phase]) -> list[PhaseSettings]:
        own_settings = {phase.name: phase.settings for phase in phases}
        return resolve_phases(request, resolver, own_settings, has_scores)

    validates = "eval_interval" in request.choices
    return RunSpec(
        settings,
        request.deepspeed,
        request.by_epochs,
        code,
        start_point,
        data,
        validates,
        settings_of_phases,
        given,
        teacher,
        benchmarks,
        choices,
    )


def _with_dataloader_batch_size(request: Request, data: Any) -> Request:
    if not (isinstance(data, DataLoader) and data.batch_size):
        return request
    choices = dict(request.choices)
    agree(choices, "micro_batch_size", Choice(data.batch_size, f"train_data's batch_size of {data.batch_size}"))
    return replace(request, choices=choices)


def _with_stored_state(request: Request, start_point: StartPoint) -> Request:
    resets = request.section(ScheduleSettings).reset_lr_schedule
    if start := start_point.schedule_start(resets, request.section(CheckpointSettings).save):
        request = with_defaults(request, "the reset", lr_schedule_start=start)
    resumed = start_point.resumed_settings
    if resumed and request.section(TrainingSettings).task in TABLE_TASKS:  # the rows may have decided its length
        kept = {name: resumed.get(name) for name in ["seq_length", "fit_seq_length"]}
        request = with_defaults(request, "the run", **kept)
    return request


def _open_data(
    settings: Settings,
    request: Request,
    code: UserCode,
    start_point: StartPoint,
    teacher: StoredModel | None,
    say: Callable[[str], None],
) -> RunData:
    tokenizer = start_point.weights.tokenizer() if start_point.weights else None
    if start_point.checkpoint and tokenizer:
        settings = replace(settings, tokenizer=_still_to_read(settings.tokenizer, request, start_point.checkpoint))
    if teacher and start_point.weights is None and (theirs := teacher.tokenizer()):
        is_asked_for = not settings.tokenizer.names_one or settings.tokenizer.tokenizer == theirs.kind
        tokenizer = theirs if is_asked_for else None
    has_datasets = any(dataset is not None for dataset in code.datasets)
    if has_datasets and (
        settings.finetuning.train_data or settings.reports.valid_data or settings.finetuning.test_data
    ):
        raise InputError("train_data, valid_data and test_data mix files with datasets; pass one kind")
    if kind := TABLE_TASKS.get(settings.training.task):
        if (pretrained := start_point.pretrained) and tokenizer is None and not settings.tokenizer.names_one:
            raise InputError(f"{pretrained.name} has no tokenizer; name the one that it used, with --tokenizer")
        lacks_output_layer = code.model and kind.needs_output_layer(settings.tables.pattern)
        if has_datasets or code.forward_step or code.collate_fn or lacks_output_layer:
            raise InputError(
                f"the {settings.training.task} task trains a language model on files; for a model or data of your "
                "own, pass a forward_step"
            )
    if settings.model.block_lm and code.model:
        raise InputError("blank infilling is for the built-in model; leave out your own, or --block-lm")

    growth = _allowed_growth(settings, request.choices, start_point, is_own_model=code.model is not None)
    if request.by_epochs and not has_datasets:
        config = start_point.transformers_config
        is_built_in = code.model is None and not config and (teacher is None or teacher.is_built_in)
        return open_files(settings, tokenizer, ModelKind(architecture_of(config), is_built_in), growth, say)
    data = open_data(settings, code.datasets, tokenizer, growth, say)
    if has_datasets and not (data.stream or code.recipe):  # a recipe has a fingerprint of its own
        return replace(data, fingerprints=[data.fingerprints[0] | _checks_of(code.train_data, start_point)])
    return data


def _checks_of(examples: Any, start_point: StartPoint) -> dict[str, Any]:
    """Return the checksums of a user's examples, and also the probe that an earlier release took, if it did."""
    before = start_point.checkpoint.manifest.run["data"][0] if start_point.checkpoint else {}
    earlier = {"probe": probe(examples)} if "probe" in before else {}
    return earlier | {"checksums": checksums_of(examples.__getitem__, len(examples), before.get("checksums"))}


def _still_to_read(named: TokenizerSettings, request: Request, resumed: Checkpoint) -> TokenizerSettings:
    """Leave out the tokenizer's files that a resume can do without, since its checkpoint holds what they gave.

    Those that are named and still there are read again, so that a change to them is refused and not ignored.
    """
    files = {name: value for name, value in asdict(named).items() if value and value == resumed.settings.get(name)}
    is_kept = {name: name not in request.choices or request.choices[name].kind == "kept" for name in files}
    unread = {name for name, value in files.items() if is_kept[name] or not exists(path_of(value))}
    if unread & {"vocab_file", "merge_file"}:
        unread |= {"vocab_file", "merge_file"}
    return replace(named, **dict.fromkeys(unread))


def _allowed_growth(settings: Settings, asked: Choices, start_point: StartPoint, is_own_model: bool) -> Growth:
    if start_point.checkpoint:
        return Growth()
    has_context = start_point.weights is not None or bool(asked.keys() & {"max_position_embeddings", "preset"})
    context = settings.model.max_position_embeddings if has_context else _LONGEST_FOR_A_NEW_MODEL
    fits = settings.tables.fit_seq_length
    if fits is None:
        fits = "seq_length" not in asked and not is_own_model  # the context of a user's model is not known
    is_resizable = start_point.weights is None or (start_point.weights.is_built_in and not is_own_model)
    return Growth(
        longest=context if fits else None, adds_characters=is_resizable and not settings.tables.drop_unknown_characters
    )


def _with_implied_code(code: UserCode, data: RunData, start_point: StartPoint, asked: Choices) -> UserCode:
    """Add the task that the data brings, and the builder of a pretrained model that only `transformers` has."""
    if data.task and type(code.task) is LanguageModelling:
        code = replace(code, task=data.task)
    if code.model is not None or not (config := start_point.transformers_config):
        return code
    fixed = [name for name in options_of(ModelSettings) if name != "vocab_size"]
    if start_point.weights and data.vocab_size != start_point.weights.settings["vocab_size"]:
        fixed.append("vocab_size")
    why = f"is for the built-in model, not for a {config['model_type']}; remove it"
    refuse_any(asked, [*fixed, "reset_attention_mask", "reset_position_ids"], why)
    return replace(code, model=partial(build_foreign, config, data.labels))


def _with_lengths(request: Request, settings: Settings, data: RunData, device: str) -> Request:
    """Add the lengths that the data decides: of a sample, of an epoch and of the run."""
    per_epoch = data.iterations_in_an_epoch(settings.training.global_batch_size)
    if data.stream:
        why = "needs data that can seek, and train_data is a stream; remove it"
        refuse_any(request.choices, ["rampup_batch_size", "num_workers"], why)
        if layout := settings.parallel.describe():
            raise InputError(f"a model that is split as {layout} {why}")
    lengths: dict[str, Any] = {"lr_epoch_iters": per_epoch} if per_epoch else {}
    if data.seq_length:
        request = _with_length_of_rows(request, settings, data, device)
    if request.by_epochs:
        lengths["train_iters"] = settings.finetuning.epochs * per_epoch
        if not (per_epoch or request.choices.keys() & {"train_iters", "lr_decay_iters"}):
            lengths["lr_decay_style"] = "constant"
    return with_defaults(request, "the data", **lengths)


def _with_length_of_rows(request: Request, settings: Settings, data: RunData, device: str) -> Request:
    """Where the rows have made the length large, the same global batch takes more and smaller micro-batches."""
    assert data.seq_length is not None
    fitted = Choice(data.seq_length, f"--seq-length {data.seq_length} (from the data)")
    request = replace(request, choices=request.choices | {"seq_length": fitted})
    if not data.columns.get("fit_seq_length", settings.tables.fit_seq_length):
        return request
    micro_batch = min(request.usual_micro_batch, max(1, _MOST_TOKENS_IN_A_PASS[device] // data.seq_length))
    request = with_defaults(request, "the default", global_batch_size=settings.training.global_batch_size)
    return replace(request, usual_micro_batch=micro_batch)


def _has_scores(settings: Settings, code: UserCode, data: RunData, by_epochs: bool) -> bool:
    if by_epochs:
        return data.valid_data is not None or code.end_of_epoch_callback is not None
    return bool(data.validation and settings.reports.eval_iters != 0)


def _check_task_is_named(request: Request) -> None:
    data = request.choices.get("train_data")
    if data and "task" not in request.choices and is_table(data.value):
        raise InputError(f"{data} is a table; add --task {' or '.join(TABLE_TASKS)}, or lm for plain text")


def _check_architecture(settings: Settings, code: UserCode, start_point: StartPoint) -> None:
    task = settings.training.task
    if start_point.weights and type(code.task) is LanguageModelling:
        check_architecture(task, architecture_of(start_point.transformers_config), start_point.weights.name)
    if task == "dpo" and start_point.weights is None:
        raise InputError("dpo moves a trained model away from what it was; give one with --load-pretrained")


def _check_distillation(teacher: StoredModel, settings: Settings, code: UserCode, data: RunData) -> None:
    if type(code.task) not in (LanguageModelling, SFTTask):
        raise InputError("--teacher is for a decoder that trains on the lm or sft task; remove it")
    check_teacher(teacher, settings, data.tokenizer)


def _benchmarks(settings: Settings, code: UserCode, data: RunData, start_point: StartPoint) -> Benchmarks:
    if data.labels or settings.model.block_lm or architecture_of(start_point.transformers_config) != "decoder":
        raise InputError("--eval-tasks needs a model that predicts each next token; remove it")
    length = settings.model.max_position_embeddings
    generation = start_point.weights.generation if start_point.weights else None
    reader = Reader(data.tokenizer, length, max(8, settings.training.micro_batch_size), generation or {})
    return Benchmarks(settings.benchmarks, reader)


def _check_can_start(settings: Settings, code: UserCode, data: RunData, start_point: StartPoint) -> None:
    is_built_in = code.model is None
    if settings.freezing.lora_rank and is_built_in and start_point.weights is None:
        raise InputError("LoRA updates a trained model; give one with --load-pretrained")
    start_point.check_freezing(settings.freezing)
    start_point.check_optimizer(settings.optimizer.optimizer, settings.training.phase_settings)
    start_point.check_recipe(code.recipe)
    if settings.engine.recomputation == "selective" and not is_built_in:
        # torch does not notice every change in place to a product that it keeps, and the gradient is then wrong.
        raise InputError("selective recomputation is for the built-in model; use --recompute-granularity full")
    if not is_built_in and (layout := settings.parallel.describe()):
        raise InputError(
            f"only the built-in model can be split as {layout}; the nearest layout has --zero-stage 3 instead"
        )
    if settings.engine.bitwise and data.stream:
        raise InputError("--bitwise needs data that can seek, and a stream's batches depend on the ranks; remove it")
    if settings.model.z_loss and (data.labels or not is_built_in):
        raise InputError("--z-loss is for the built-in model's loss on tokens; remove it, or set it to 0")


def _check_rates(settings: Settings, code: UserCode, data: RunData, asked: Choices) -> None:
    if code.model is not None:
        refuse_any(asked, RATE_SCALES, "is for the built-in model; remove it")
    if not (settings.model.untie_embeddings_and_output_weights or data.labels):
        why = "is for an output layer with weights of its own; use --embedding-lr-scale, which sets both"
        refuse_any(asked, ["output_lr_scale"], why)


def _check_selection(
    settings: Settings, code: UserCode, data: RunData, benchmarks: Benchmarks | None, by_epochs: bool
) -> None:
    """Refuse now a choice of the best that would otherwise fail only at a validation."""
    selection = Selection(settings.reports.validation_metric, settings.reports.validation_mode)
    if code.end_of_epoch_callback is None:
        has_own = _has_scores(settings, code, data, by_epochs)
        if not (has_own or benchmarks) and (selection.metric or settings.finetuning.early_stopping_patience):
            raise InputError("there is nothing to select the best by; give --valid-data or --end-of-epoch-callback")
        names = benchmarks.score_names if benchmarks else []
        if has_own and isinstance(code.task, ScoredTask):
            sets = data.valid_data if isinstance(data.valid_data, dict) else [""] if by_epochs else data.validation
            own = dict.fromkeys(code.task.score_names if by_epochs else ["loss"], 0.0)
            names = [*merge_set_scores(dict.fromkeys(sets, own)), *names]
        if names and (isinstance(code.task, ScoredTask) or not has_own):
            selection.settled(dict.fromkeys(names, 0.0))  # which raises if there is no score of that name
    if selection.metric:
        selection.sign_of(selection.metric)  # which raises if it is not known which way is better
