"""Reads names and values, from Python keywords, parsed flags or a run file, into choices."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import yaml

from megatrain.config.options import Choice, Choices, Option
from megatrain.errors import InputError, suggestion

SHORT_FORMS = {"bf16": ("precision", "bf16"), "fp16": ("precision", "fp16")}


def read_keywords(values: Mapping[str, Any], options: Mapping[str, Option], label: Callable[[str], str]) -> Choices:
    """Check each value against its option. `label` gives the words by which messages call a name."""
    names = {alias: option.name for option in options.values() for alias in [option.name, *option.aliases]}
    choices: Choices = {}
    for spelling, given in values.items():
        key = str(spelling).strip().lstrip("-").replace("-", "_").lower()
        if given is None or key == "deepspeed" or (key in SHORT_FORMS and given is False):
            continue
        if key in SHORT_FORMS and given is True:
            name, choice = SHORT_FORMS[key][0], Choice(SHORT_FORMS[key][1], label(key))
        elif key in names:
            name = names[key]
            value = options[name].read(given, label(key))
            choice = Choice(value, f"{label(key)} {' '.join(map(str, value)) if isinstance(value, tuple) else value}")
        else:
            raise InputError(f"{label(key)} is not a setting{suggestion(key, names)}")
        agree(choices, name, choice)
    return choices


def agree(choices: Choices, name: str, choice: Choice) -> None:
    """Add a choice, unless it contradicts one that is there."""
    earlier = choices.setdefault(name, choice)
    if earlier.value != choice.value:
        raise InputError(f"{earlier} contradicts {choice}; remove one, or make them agree")


def read_run_file(path: str, options: Mapping[str, Option]) -> Choices:
    try:
        values = yaml.safe_load(read_settings_file(path, "--config"))
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(values, dict | None):
        raise InputError(f"{path} must hold one `flag: value` on each line")
    return read_keywords(values or {}, options, lambda key: f"{path}'s {key}")


def read_settings_file(path: str, flag: str) -> bytes:
    try:
        return Path(path).expanduser().read_bytes()
    except OSError as error:
        raise InputError(f"{flag} {path}: {error.strerror}; check the path") from None
