"""A run's stages: the settings that change after given iterations.

The setting `stages` holds each as JSON, so that it is given, stored and kept by a resume as any other is.
"""

import json
from dataclasses import replace
from typing import Any, NamedTuple

from megatrain.config import settings as sections
from megatrain.config.compat.megatron import LENGTHS
from megatrain.config.keywords import read_keywords
from megatrain.config.model import ModelSettings
from megatrain.config.options import Choice, Choices, Option, options_of
from megatrain.errors import InputError

ROTARY = [name for name in options_of(ModelSettings) if name.startswith(("rope_", "yarn_", "window_rope_"))]
MAY_CHANGE = {
    *("data_path", "seq_length", "reset_attention_mask", "reset_position_ids", "eod_mask_loss"),
    *("global_batch_size", "micro_batch_size", "gradient_accumulation_steps"),
    *(*ROTARY, "max_position_embeddings", "hidden_dropout", "attention_dropout", "z_loss", "moe_loss_coeff"),
    *options_of(sections.ScheduleSettings).keys() - {"gentle_start", *sections.OF_A_COOLDOWN},
    *("weight_decay", "clip_grad", "adam_beta1", "adam_beta2"),
    *(*options_of(sections.ParallelSettings), "zero_stage", "recompute_granularity"),
    *("log_interval", "eval_interval", "eval_iters", "save_interval"),
}
_ITERATION = Option("iteration", int, many=False, default=None, help="", least=0)


class Stage(NamedTuple):
    iteration: int  # the last before it
    choices: Choices


class Span(NamedTuple):
    """The iterations over which no stage begins."""

    after: int = 0
    last: int | None = None  # or else the run's


def stages_of(choices: Choices) -> list[Stage]:
    """Return the stages that the choices name, in order."""
    stages = [_read(text) for text in choices["stages"].value] if "stages" in choices else []
    if (iterations := [stage.iteration for stage in stages]) != sorted(iterations):
        raise InputError(f"the stages begin after iterations {', '.join(map(str, iterations))}; put them in order")
    for in_iterations, *others in LENGTHS if stages else []:
        if given := next((choices[name] for name in others if name in choices), None):
            raise InputError(f"{given} would mean another length in each stage; give {in_iterations} instead")
    return stages


def stages_in(training: sections.TrainingSettings) -> list[Stage]:
    return [_read(text) for text in training.stages]


def span_after(stages: list[Stage], iteration: int) -> Span:
    """Return the span that the next iteration lies in."""
    starts = [stage.iteration for stage in stages]
    after = max((start for start in starts if start <= iteration), default=0)
    return Span(after, min((start for start in starts if start > iteration), default=None))


def as_choice(stages: list[Stage]) -> Choice:
    values = (
        {"iteration": each.iteration} | {name: own.value for name, own in each.choices.items()} for each in stages
    )
    return Choice(tuple(map(json.dumps, values)), "the run's stages", "kept")


def _read(text: str) -> Stage:
    try:
        values: Any = json.loads(text)
    except (ValueError, RecursionError):
        values = None
    if not isinstance(values, dict) or "iteration" not in values:
        raise InputError(
            f"the stage {text[:80]} has no iteration; write each in a run file's `stages:` as "
            "`- {iteration: 1000, seq_length: 4096}`"
        )
    iteration = _ITERATION.read(values.pop("iteration"), "a stage's iteration")
    choices = read_keywords(values, options_of(*sections.SECTIONS), lambda key: f"stages[iteration {iteration}].{key}")
    if fixed := sorted(choices.keys() - MAY_CHANGE):
        raise InputError(
            f"{choices[fixed[0]]} can't change; give it outside `stages`. A stage may change the blend, the sequence "
            "length, the batch, the rotary positions, the schedule and the layout"
        )
    if (reset := choices.pop("reset_lr_schedule", None)) and reset.value:
        choices["lr_schedule_start"] = replace(reset, value=iteration)
    return Stage(iteration, choices)
