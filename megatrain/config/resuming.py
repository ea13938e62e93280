"""Completes a resume's request with the flags that its run was given. What a resume does not name keeps its value.

A run stores what it was given, and not only the settings that came of it, so that a value which follows from others,
such as the end of the decay, goes on following them.
"""

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from megatrain.config import settings as sections
from megatrain.config.compat.megatron import LENGTHS
from megatrain.config.model import ModelSettings
from megatrain.config.options import Choice, Choices, flag_of, options_of
from megatrain.config.resolve import Request, layered, stored_model_settings, stored_values
from megatrain.config.values import split_name
from megatrain.errors import InputError, suggestion
from megatrain.storage.paths import is_url

# The curve does not depend on these, and the next start may have other hardware, folders and limits.
_OF_ONE_START = {
    *options_of(sections.ParallelSettings, sections.EngineSettings).keys() - {"fp8_format", "fp8_recipe"},
    *("micro_batch_size", "gradient_accumulation_steps", "num_workers", "data_cache_path", "data_cache_mb"),
    *("config", "deepspeed_config", "unset", "save", "load", "save_buffer_mb", "distributed_timeout_minutes"),
    *("exit_interval", "exit_duration_in_mins", "reset_lr_schedule", "load_optim"),
    *("tensorboard_dir", "wandb_save_dir", "profile_iterations", "profile_ranks", "profile_dir"),
}
# `resolve` and the run's checkpoint keep these, whether or not a flag gave them.
_SETTLED = {"global_batch_size", "load_pretrained", "lr_schedule_start"}
_KEPT = {*options_of(*sections.SECTIONS), *(name for names in LENGTHS for name in names)} - _OF_ONE_START - _SETTLED

_SHAPE_THE_CURVE = (
    *(sections.OptimizerSettings, *sections.OPTIMIZER_SECTIONS, sections.ScheduleSettings, sections.LossScaleSettings),
    *(sections.InfillingSettings, sections.DistillationSettings, sections.GuardSettings, sections.BenchmarkSettings),
    *sections.TASK_SECTIONS,
)


def to_keep(choices: Choices) -> dict[str, Any]:
    """Return the flags that a run stores for its resumes."""
    return {name: choice.value for name, choice in choices.items() if name in _KEPT}


def names_code(name: str, value: Any) -> bool:
    """Return whether this value of a setting names Python code, which is never run on a run folder's word."""
    is_always_code = name in ("eval_tasks_path", "attention_layer", "feed_forward_layer")
    return is_always_code or (name in ("model", "task", "end_of_epoch_callback") and ":" in value)


def resumed(request: Request, run: Mapping[str, Any], place: str, objects: Collection[str]) -> Request:
    """Return the request, with what it leaves out as the `run` that is stored at `place` had it.

    `objects` are the settings in whose place this start has a Python object.
    """
    by_epochs = run.get("by_epochs", False)
    if request.by_epochs not in (None, by_epochs):
        raise InputError(
            f"{place} is a {'finetuning' if by_epochs else 'pretraining'} run, which this command can't resume; start "
            "from its weights with --load-pretrained and another --save"
        )
    given = run["given"] if "given" in run else _inferred(run)
    kept: Choices = {}
    for name in given.keys() & _KEPT - _unset(request) - set(objects):
        value = tuple(given[name]) if isinstance(given[name], list) else given[name]
        shown = " ".join(map(str, value)) if isinstance(value, tuple) else value
        kept[name] = Choice(value, f"{flag_of(name)} {shown} (kept from the run)", "kept")
    if code := sorted(name for name in kept.keys() - request.choices.keys() if names_code(name, kept[name].value)):
        flags = " ".join(f"{flag_of(name)} {kept[name].value}" for name in code)
        is_optional = options_of(ModelSettings).keys().isdisjoint(code)
        other_way = f", or go on without it with --unset {' '.join(code).replace('_', '-')}" if is_optional else ""
        raise InputError(
            f"the run had {flags}, and megatrain runs no code that a run folder names; give that again{other_way}"
        )
    kept |= _from_their_folder(kept, run.get("given_in"))
    named = {name: choice for name, choice in request.choices.items() if choice.kind != "implied"}
    deepspeed = request.deepspeed
    if not (deepspeed.scheduler or "lr_decay_style" in named.keys() | _unset(request)):
        deepspeed = replace(deepspeed, scheduler=run.get("deepspeed", {}).get("scheduler"))
    choices = layered(request.choices, kept, named)
    return replace(request, choices=choices, deepspeed=deepspeed, by_epochs=by_epochs, is_whole=True)


def _from_their_folder(kept: Choices, folder: str | None) -> Choices:
    """Return the kept data flags with paths that mean what they meant in the `folder` where they were given."""
    if folder in (None, os.getcwd()):
        return {}

    def there(word: str) -> str:
        title, path = split_name(word)
        first = Path(re.split(r"[*?[#]", path)[0] or ".").parts[:1]
        if is_url(path) or not Path(folder, *first).exists():  # as for a weight, or a folder that has moved
            return word
        return (f"{title}=" if title else "") + os.path.join(folder, path)

    return {
        name: replace(each, value=tuple(map(there, each.value)) if isinstance(each.value, tuple) else there(each.value))
        for name, each in kept.items()
        if name in ("data_path", "train_data", "valid_data", "test_data")
    }


def _unset(request: Request) -> set[str]:
    names = {word.replace("-", "_") for word in request.section(sections.SourceSettings).unset}
    if unknown := names - _KEPT:
        hint = suggestion(min(unknown), _KEPT) or "; leave it out"
        raise InputError(f"--unset {min(unknown)} is no flag that a resume can drop{hint}")
    if both := sorted(name for name in names & request.choices.keys() if request.choices[name].kind != "implied"):
        raise InputError(f"--unset {both[0].replace('_', '-')} contradicts {request.choices[both[0]]}; remove one")
    return names


def _inferred(run: Mapping[str, Any]) -> dict[str, Any]:
    """Return flags that give the settings of a run from before checkpoint version 4, which stored only those."""
    stored = run["settings"]
    values = {name: value for section in _SHAPE_THE_CURVE for name, value in stored_values(section, stored).items()}
    names = options_of(ModelSettings).keys() - stored_model_settings(stored).architecture().keys()
    names |= {"preset", "task", "phase_settings", "rampup_batch_size", "end_of_epoch_callback", "eval_iters"}
    names |= {"reset_attention_mask", "reset_position_ids", "eod_mask_loss", "validation_metric", "validation_mode"}
    values |= {name: stored.get(name) for name in names}

    epoch_iters = stored.get("lr_epoch_iters") or 0
    is_in_epochs = run.get("by_epochs") and stored["train_iters"] == stored["epochs"] * epoch_iters
    values |= {"epochs": stored["epochs"]} if is_in_epochs else {"train_iters": stored["train_iters"]}
    length = max(1, stored["train_iters"] - stored.get("lr_schedule_start", 0))
    follows_others = {
        "lr_decay_iters": stored["lr_decay_iters"] == length,
        "lr_wsd_decay_iters": stored.get("lr_wsd_decay_iters") == max(1, stored["lr_decay_iters"] // 5),
        "min_lr": stored["lr_decay_ratio"] is not None,
        "lr_warmup_iters": stored["lr_warmup_fraction"] is not None,
        "lr_epoch_iters": True,
    }
    return {name: value for name, value in values.items() if value is not None and not follows_others.get(name)}
