"""Resolves the settings in which the phases of a task may differ."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from megatrain.config.checks import check_schedules
from megatrain.config.keywords import read_keywords
from megatrain.config.options import Choices, options_of
from megatrain.config.resolve import Request, overridden
from megatrain.config.settings import (
    OPTIMIZER_SECTIONS,
    LossScaleSettings,
    OptimizerSettings,
    PhaseSettings,
    ScheduleSettings,
    Settings,
    TrainingSettings,
)
from megatrain.errors import InputError, suggestion

RATE_SCALES = ("embedding_lr_scale", "output_lr_scale", "lr_base_width")
_OF_THE_WHOLE_RUN = (*RATE_SCALES, "reset_lr_schedule", "lr_schedule_start", "stop_at_zero_lr", "gentle_start")
_OPTIONS = {
    name: option
    for name, option in options_of(OptimizerSettings, *OPTIMIZER_SECTIONS, ScheduleSettings, LossScaleSettings).items()
    if name not in _OF_THE_WHOLE_RUN
}


def resolve_phases(
    request: Request, resolver: Callable[[Request], Settings], phases: Mapping[str, Mapping[str, Any]], has_scores: bool
) -> list[PhaseSettings]:
    """Return each phase's settings: those of `--phase-settings`, else the task's, else the run's."""
    flagged = _flagged_choices(request.section(TrainingSettings).phase_settings, list(phases))
    resolved = []
    for name, own in phases.items():
        choices = overridden(overridden(request.choices, _tasks_choices(name, own)), flagged[name])
        settings = resolver(replace(request, choices=choices))
        has_an_end = settings.training.train_iters > 0 or "lr_decay_iters" in choices
        _check_can_follow(settings.schedule, has_an_end, has_scores)
        resolved.append(settings)
    check_schedules(resolved, request.choices)
    return [settings.of_a_phase() for settings in resolved]


def _check_can_follow(schedule: ScheduleSettings, has_an_end: bool, has_scores: bool) -> None:
    style = schedule.lr_decay_style
    if style in ("linear", "cosine", "wsd") and not has_an_end:
        raise InputError(f"a {style} decay needs the run's length, which a stream does not tell; add --lr-decay-iters")
    needs_epochs = style in ("exponential", "step") or (style == "cyclic" and not schedule.lr_cycle_iters)
    if needs_epochs and not schedule.lr_epoch_iters:
        raise InputError(f"{style} needs an epoch's length, which a stream does not tell; add --lr-epoch-iters")
    if style == "plateau" and not has_scores:
        raise InputError("plateau follows the validation score, and this run has none; give it data to validate on")


def _tasks_choices(phase: str, settings: Mapping[str, Any]) -> Choices:
    return read_keywords(settings, _OPTIONS, lambda name: f"phase {phase}'s {name}")


def _flagged_choices(words: Sequence[str], phases: Collection[str]) -> dict[str, Choices]:
    """Return the choices of `--phase-settings`, by phase."""
    values: dict[str, dict[str, str]] = {phase: {} for phase in phases}
    for word in words:
        key, equals, value = word.partition("=")
        phase, _, name = key.rpartition(".")
        if not (equals and phase):
            raise InputError(f"--phase-settings {word} must be PHASE.FLAG=VALUE, such as {next(iter(phases))}.lr=4e-4")
        if phase not in phases:
            hint = suggestion(phase, phases) or f"; the task has {', '.join(phases)}"
            raise InputError(f"--phase-settings {word} names no phase{hint}")
        values[phase][name] = value
    return {phase: _flagged(phase, own) for phase, own in values.items()}


def _flagged(phase: str, values: Mapping[str, str]) -> Choices:
    return read_keywords(values, _OPTIONS, lambda name: f"--phase-settings {phase}.{name}")
