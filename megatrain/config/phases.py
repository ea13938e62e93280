"""The settings that one phase of a task has of its own."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from megatrain.config.keywords import read_keywords
from megatrain.config.options import Choices, options_of
from megatrain.config.settings import LossScaleSettings, OptimizerSettings, ScheduleSettings
from megatrain.errors import InputError, suggestion

_OF_THE_WHOLE_RUN = ("reset_lr_schedule", "lr_schedule_start", "stop_at_zero_lr", "gentle_start")
_OPTIONS = {
    name: option
    for name, option in options_of(OptimizerSettings, ScheduleSettings, LossScaleSettings).items()
    if name not in _OF_THE_WHOLE_RUN
}


def tasks_choices(phase: str, settings: Mapping[str, Any]) -> Choices:
    return read_keywords(settings, _OPTIONS, lambda name: f"phase {phase}'s {name}")


def flagged_choices(words: Sequence[str], phases: Collection[str]) -> dict[str, Choices]:
    """`--phase-settings`, by phase."""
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
