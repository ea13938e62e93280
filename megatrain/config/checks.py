"""Refuses settings that are each valid, but do not go together or would have no effect."""

from collections.abc import Sequence
from importlib.util import find_spec

from megatrain.config.compat.deepspeed_json import DeepSpeedJson
from megatrain.config.compat.deepspeed_keys import find
from megatrain.config.model_checks import check_model
from megatrain.config.options import Choices, options_of, refuse_any
from megatrain.config.settings import (
    TASK_SECTIONS,
    BenchmarkSettings,
    DistillationSettings,
    FinetuningSettings,
    InfillingSettings,
    Settings,
    TableSettings,
)
from megatrain.config.values import parse_ranges
from megatrain.errors import InputError
from megatrain.optim.registry import OPTIMIZERS
from megatrain.tasks.registry import TABLE_TASKS
from megatrain.utils.torchao_import import reveal_torchao

_PRETRAINING_ONLY = {
    "data_path": "--train-data",
    "split": "--valid-data and --test-data",
    "stages": "a run for each, with --load-pretrained",
    "rampup_batch_size": "one --global-batch-size",
}
_LEAST_EPS_FOR_FP16 = 1e-8  # a smaller one would not hide the rounding of the smallest moments
BETWEEN_DOCUMENTS = ["reset_attention_mask", "reset_position_ids", "eod_mask_loss"]


def check_pretraining(choices: Choices) -> None:
    asked = [choices[name] for name in options_of(FinetuningSettings, TableSettings, *TASK_SECTIONS) if name in choices]
    asked += [task for task in [choices.get("task")] if task and task.value in TABLE_TASKS]
    if asked:
        raise InputError(f"{asked[0]} is for finetuning; use `finetune`, or give pretraining its data with --data-path")


def check_finetuning(choices: Choices) -> None:
    for name, instead in _PRETRAINING_ONLY.items():
        if name in choices:
            raise InputError(f"{choices[name]} is for pretraining; finetuning takes {instead}")
    for name in ["train_iters", "train_samples", "train_tokens"]:
        if name in choices and "epochs" in choices:
            raise InputError(f"{choices['epochs']} and {choices[name]} set the same thing; remove one")


def check_combinations(settings: Settings, asked: Choices, deepspeed: DeepSpeedJson, ranks: int) -> None:
    for what, needed in [("optimizer", 1), ("param", 3)]:
        if deepspeed.offloads(what) and settings.engine.zero_stage < needed:
            raise InputError(
                f'"offload_{what}" in {deepspeed.name} has no effect at ZeRO stage {settings.engine.zero_stage}; '
                f"raise the stage to {needed}, or remove it"
            )
    if deepspeed.scheduler:
        why = f'contradicts "scheduler" in {deepspeed.name}, which sets its own final rate; remove one'
        refuse_any(asked, ["min_lr", "lr_decay_ratio"], why)
    if not settings.freezing.lora_rank:
        refuse_any(asked, ["lora_alpha", "lora_dropout", "lora_targets"], "needs LoRA; add --lora-rank 8")
        if not settings.freezing.freeze:
            refuse_any(asked, ["unfreeze"], "makes exceptions to --freeze or --lora-rank; add one of them")
    optimizer = settings.optimizer
    if "fp16" in (optimizer.exp_avg_dtype, optimizer.exp_avg_sq_dtype) and optimizer.adam_eps < _LEAST_EPS_FOR_FP16:
        raise InputError(
            f"moments in fp16 are too coarse for {asked['adam_eps']}; hold them in bf16, or raise it to "
            f"{_LEAST_EPS_FOR_FP16:g}"
        )
    check_table_flags(settings.training.task, asked)
    _check_infilling(settings, asked)
    _check_guards(settings, asked)
    _check_recipe(settings, asked)
    check_model(settings.model, asked)
    _check_engine(settings, asked, deepspeed)
    _check_bitwise(settings, asked, deepspeed)
    _check_fp8(settings, asked, deepspeed)
    _check_communication(settings, deepspeed, ranks)
    _check_reports(settings, asked, ranks)
    check_benchmark_flags(asked)
    _check_distillation(settings, asked)


def check_benchmark_flags(asked: Choices) -> None:
    if "eval_tasks" not in asked:
        refuse_any(asked, options_of(BenchmarkSettings), "is for benchmarks; name some with --eval-tasks")


def _check_distillation(settings: Settings, asked: Choices) -> None:
    if not settings.distillation.teacher:
        refuse_any(asked, options_of(DistillationSettings), "needs a teacher; add --teacher")
    elif settings.training.task not in ("lm", "sft"):
        raise InputError(f"{asked['teacher']} is for the lm and sft tasks; remove it")
    elif settings.model.block_lm:
        raise InputError(f"{asked['teacher']} is not for a GLM; remove it")
    if settings.distillation.distill_weight > 1:
        raise InputError(f"{asked['distill_weight']} is a share of the loss; give at most 1")


def check_table_flags(task: str, asked: Choices) -> None:
    for name in options_of(TableSettings, *TASK_SECTIONS):
        users = [user for user, kind in TABLE_TASKS.items() if kind.takes(name)]
        if task not in users:
            refuse_any(asked, [name], f"has no effect on the {task} task; add --task {' or '.join(users)}")


def _check_infilling(settings: Settings, asked: Choices) -> None:
    infilling = settings.infilling
    task = settings.training.task
    if not settings.model.block_lm:
        refuse_any(asked, ["task_mask", *options_of(InfillingSettings)], "is for a GLM; add --model glm, or remove it")
        return
    refuse_any(asked, [*BETWEEN_DOCUMENTS, "window_size"], "is not for a GLM, which sees its whole text; remove it")
    if infilling.bert_prob + infilling.gap_sentence_prob > 1 + 1e-9:
        raise InputError("--bert-prob and --gap-sentence-prob add up to more than 1; lower one")
    if not infilling.mem_length:
        refuse_any(asked, ["segment_length"], "needs a memory; add --mem-length")
    elif (infilling.segment_length or 1) >= settings.data.seq_length:
        raise InputError(f"--seq-length {settings.data.seq_length} holds only one segment; lower --segment-length")
    if task != "lm":
        refuse_any(asked, ["mem_length"], "is for running text, which the lm task reads; remove it")
    if task not in TABLE_TASKS or TABLE_TASKS[task].needs_output_layer(settings.tables.pattern):
        why = "is for finetuning with sft, multiple-choice, or classify with a --pattern; remove it"
        refuse_any(asked, ["block_lm_ratio"], why)


def _check_guards(settings: Settings, asked: Choices) -> None:
    if "max_rollbacks" not in asked:
        refuse_any(asked, ["spike_threshold", "spike_patience"], "is for rolling back; add --max-rollbacks 3")
    if not settings.checkpoints.save:
        refuse_any(asked, ["max_rollbacks"], "needs checkpoints to go back to; add --save and --save-interval")
    parse_ranges(settings.guards.skip_iterations)


def _check_recipe(settings: Settings, asked: Choices) -> None:
    for name, optimizer in OPTIMIZERS.items():
        if optimizer.settings and name != settings.optimizer.optimizer:
            why = f"is for {optimizer.settings.__doc__}; add --optimizer {name}"
            refuse_any(asked, options_of(optimizer.settings), why)
    if settings.engine.recompute_granularity == "selective":
        refuse_any(asked, ["checkpoint_activations"], "recomputes all, and contradicts selective; remove one")
    if ramp := settings.training.rampup_batch_size:
        given = asked["rampup_batch_size"]
        total = settings.training.global_batch_size
        if len(ramp) != 3:
            raise InputError(f"{given} must be three numbers, START INCREMENT SAMPLES, such as 8 8 10000")
        if ramp[0] > total or (total - ramp[0]) % ramp[1]:
            raise InputError(
                f"{given}: increments of {ramp[1]} do not lead from {ramp[0]} to the global batch of {total}"
            )


def check_schedules(phases: Sequence[Settings], asked: Choices) -> None:
    """Refuse a flag of the schedule or the moving average that has no effect on any phase."""
    styles_used = {settings.schedule.lr_decay_style for settings in phases}
    users = {
        "lr_cycle_iters": ["cyclic"],
        "lr_wsd_decay_style": ["wsd"],
        "lr_gamma": ["exponential", "step", "plateau"],
        "lr_step_epochs": ["step"],
        "lr_patience": ["plateau"],
    }
    for name, styles in users.items():
        if styles_used.isdisjoint(styles):
            refuse_any(asked, [name], f"is for another schedule; add --lr-decay-style {' or '.join(styles)}")
    if styles_used - {"linear", "cosine", "wsd"} or any(settings.schedule.min_lr for settings in phases):
        refuse_any(asked, ["stop_at_zero_lr"], "needs a linear, cosine or wsd decay to --min-lr 0; remove it")
    if not any(settings.optimizer.ema_decay for settings in phases):
        refuse_any(asked, ["ema_warmup"], "needs a moving average; add --ema-decay 0.999")


def _check_engine(settings: Settings, asked: Choices, deepspeed: DeepSpeedJson) -> None:
    if settings.engine.engine != "ddp":
        return
    sharding = ["zero_stage", *(name for name, size in settings.parallel.sizes.items() if size > 1)]
    refuse_any(asked, sharding, "needs DeepSpeed; remove either it or --engine ddp")
    if deepspeed.scheduler:
        raise InputError(f'"scheduler" in {deepspeed.name} needs DeepSpeed; use --lr-decay-style, or no --engine ddp')
    for monitor in deepspeed.monitors:
        raise InputError(f'"{monitor}" in {deepspeed.name} needs DeepSpeed; use --tensorboard-dir, or no --engine ddp')


def _check_bitwise(settings: Settings, asked: Choices, deepspeed: DeepSpeedJson) -> None:
    if not settings.engine.bitwise:
        refuse_any(asked, ["bitwise_threads"], "is for a bitwise run; add --bitwise")
    elif settings.engine.precision == "fp16":
        raise InputError("--bitwise holds in fp32 and bf16, and not in fp16; use --bf16, or --no-bitwise")
    elif what := next(filter(deepspeed.offloads, ["optimizer", "param"]), None):
        raise InputError(
            f'--bitwise keeps the weights and their step on one device, and {deepspeed.name} has "offload_{what}"; '
            "remove that, or use --no-bitwise"
        )


def _check_fp8(settings: Settings, asked: Choices, deepspeed: DeepSpeedJson) -> None:
    if not settings.engine.fp8_format:
        refuse_any(asked, ["fp8_recipe"], "is for FP8; add --fp8-format hybrid")
        return
    given, precision = asked["fp8_format"], settings.engine.precision
    without = "add --unset fp8-format" if given.kind == "kept" else "remove --fp8-format"
    if disabled := deepspeed.disabled_precisions.get("bf16"):
        raise InputError(f'{given} needs bf16, and contradicts {disabled}; set that key to "auto", or {without}')
    if precision != "bf16":
        other = asked.get("precision", f"the resumed run's {precision}")
        raise InputError(f"{given} needs bf16, and contradicts {other}; use --bf16, or {without}")
    reveal_torchao()
    if find_spec("torchao") is None:
        raise InputError(f"{given} needs the torchao package; install the fp8 extra: pip install '.[fp8]'")


def _check_communication(settings: Settings, deepspeed: DeepSpeedJson, ranks: int) -> None:
    engine = settings.engine
    if settings.parallel.tp_comm_overlap and not settings.parallel.sequence_parallel:
        raise InputError("--tp-comm-overlap needs --sequence-parallel, and only built-in layers; remove it")
    kind = deepspeed.rest.get("communication_data_type", "fp32")
    if kind != "fp32" and (kind != engine.precision or engine.engine == "ddp"):
        raise InputError(
            f'"communication_data_type": "{kind}" in {deepspeed.name} would round the gradients by the layout; it is '
            f"for --{kind} on DeepSpeed, so remove it"
        )
    size = find(deepspeed.rest, "zero_optimization.zero_hpz_partition_size")
    if engine.zero_stage < 3 or not isinstance(size, int | float) or size <= 1:
        return
    key = f'"zero_hpz_partition_size": {size} in {deepspeed.name}'
    if layout := settings.parallel.describe():
        raise InputError(f"{key} does not combine with a model that is split as {layout}; remove one")
    if ranks % min(size, ranks):
        raise InputError(f"{key} does not divide the {ranks} ranks; give the ranks of one host, or remove it")


def _check_reports(settings: Settings, asked: Choices, ranks: int) -> None:
    reports = settings.reports
    if not settings.guards.qk_clip:
        refuse_any(asked, ["qk_clip_threshold"], "has no effect without --qk-clip; add that")
    if not reports.wandb_project:
        refuse_any(asked, ["wandb_exp_name", "wandb_entity", "wandb_save_dir"], "needs a project; add --wandb-project")
    elif find_spec("wandb") is None:
        raise InputError("--wandb-project needs the wandb package; install the wandb extra: pip install '.[wandb]'")
    if not parse_ranges(reports.profile_iterations, "--profile-iterations"):
        refuse_any(asked, ["profile_ranks", "profile_dir"], "is for a trace; add --profile-iterations 10-12")
    elif not (reports.profile_dir or settings.checkpoints.save):
        raise InputError("--profile-iterations needs a place for its traces; add --save or --profile-dir")
    if max(reports.profile_ranks, default=0) >= ranks:
        raise InputError(f"{asked['profile_ranks']} names a rank that the run lacks; its last is {ranks - 1}")
