"""Splits a DeepSpeed config into the settings that it chooses and the keys that go to DeepSpeed as they are."""

import copy
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import hjson

from megatrain.config.compat.deepspeed_keys import (
    MONITORS,
    PASSED_ON,
    STYLE_OF_SCHEDULER,
    find,
    idle_keys,
    modernise,
    passed_on,
    refuse_unsupported,
)
from megatrain.config.compat.deepspeed_spelling import check_spelling
from megatrain.config.keywords import read_settings_file
from megatrain.config.options import Choice, Choices, agree, options_of
from megatrain.config.settings import SECTIONS
from megatrain.errors import InputError
from megatrain.utils.reading import DEEPEST_NESTING, check_nesting

_SETTING_OF_KEY = {
    "train_batch_size": "global_batch_size",
    "train_micro_batch_size_per_gpu": "micro_batch_size",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "clip_grad",
    "zero_optimization.stage": "zero_stage",
    "fp16.loss_scale": "loss_scale",
    "fp16.min_loss_scale": "min_loss_scale",
    "fp16.loss_scale_window": "loss_scale_window",
    "fp16.hysteresis": "hysteresis",
    "optimizer.params.max_grad_norm": "clip_grad",
    "optimizer.params.eps": "adam_eps",
    "optimizer.params.weight_decay": "weight_decay",
    "scheduler.params.warmup_max_lr": "lr",
    "scheduler.params.warmup_num_steps": "lr_warmup_iters",
    "scheduler.params.total_num_steps": "lr_decay_iters",
}
_PRECISION_OF_KEY = {"fp16": "fp16", "bf16": "bf16", "bfloat16": "bf16"}
_READ_HERE = [
    *_SETTING_OF_KEY,
    *(f"{key}.enabled" for key in _PRECISION_OF_KEY),
    *("optimizer.type", "optimizer.params.lr", "optimizer.params.betas", "optimizer.params.adam_w_mode", "scheduler"),
    *("fp16.initial_scale_power", "data_types.grad_accum_dtype", "compile.enabled", "compile.disable"),
    *("wandb.enabled", "wandb.project", "wandb.team"),
]


@dataclass(frozen=True)
class DeepSpeedJson:
    name: str = "the DeepSpeed config"
    choices: Choices = field(default_factory=dict)
    disabled_precisions: Mapping[str, str] = field(default_factory=dict)  # each with the key that turned it off
    scheduler: Mapping[str, Any] | None = None
    rest: Mapping[str, Any] = field(default_factory=dict)
    notices: Sequence[str] = ()

    def offloads(self, what: str) -> bool:
        """Return whether "optimizer" or "param" is kept in host memory."""
        return find(self.rest, f"zero_optimization.offload_{what}.device") == "cpu"

    @property
    def monitors(self) -> dict[str, Any]:
        """The sections of the monitors that are on."""
        return {name: self.rest[name] for name in MONITORS if find(self.rest, f"{name}.enabled")}


def read_deepspeed_json(source: str | Mapping[str, Any]) -> DeepSpeedJson:
    """Read a file, or the dictionary that a Python caller gives in its place."""
    name = source if isinstance(source, str) else "deepspeed_config"
    written = _parse(source) if isinstance(source, str) else copy.deepcopy(dict(source))
    config = _without_auto(written)
    modernise(config, name)
    refuse_unsupported(config, name)  # first, since another optimizer has other keys
    check_spelling(written, name)
    for section in ["optimizer", "scheduler"]:
        if config.get(section) and "type" not in config[section]:
            raise InputError(f'"{section}" in {name} has no "type"; add it, or remove the section')

    choices: Choices = {}

    def choose(setting: str, key: str, given: Any, value: Any = None) -> None:
        checked = options_of(*SECTIONS)[setting].read(given if value is None else value, f'"{key}" in {name}')
        agree(choices, setting, Choice(checked, f'"{key}": {json.dumps(given)} in {name}'))

    for key, setting in _SETTING_OF_KEY.items():
        if (given := find(config, key)) is not None:
            choose(setting, key, given)
    # DeepSpeed's scheduler overwrites the optimizer's rate, so the two may differ.
    if "lr" not in choices and (rate := find(config, "optimizer.params.lr")) is not None:
        choose("lr", "optimizer.params.lr", rate)
    if (betas := find(config, "optimizer.params.betas")) is not None:
        if not isinstance(betas, list | tuple) or len(betas) != 2:
            raise InputError(f'"optimizer.params.betas" in {name} must be two numbers, such as [0.9, 0.999]')
        for setting, beta in zip(["adam_beta1", "adam_beta2"], betas, strict=True):
            if beta != "auto":
                choose(setting, "optimizer.params.betas", betas, beta)
    if config.get("optimizer"):
        choose("optimizer", "optimizer.type", config["optimizer"]["type"], "adam")
    if str(find(config, "optimizer.type")).lower() == "adamw":
        choose("decoupled_weight_decay", "optimizer.type", config["optimizer"]["type"], True)
    elif (mode := find(config, "optimizer.params.adam_w_mode")) is not None:
        choose("decoupled_weight_decay", "optimizer.params.adam_w_mode", mode)
    if (power := find(config, "fp16.initial_scale_power")) is not None:
        if power not in range(128):
            raise InputError(f'"fp16.initial_scale_power" in {name} must be a whole number from 0 to 127')
        choose("initial_loss_scale", "fp16.initial_scale_power", power, 2.0**power)
    for key, means_on in [("compile.enabled", True), ("compile.disable", False)]:  # as DeepSpeed 0.14 had them
        if isinstance(given := find(config, key), bool):
            choose("compile", key, given, given == means_on)
    if scheduler := config.get("scheduler") or None:
        choose("lr_decay_style", "scheduler.type", scheduler["type"], STYLE_OF_SCHEDULER[scheduler["type"]])
    if find(config, "wandb.enabled"):
        choose("wandb_project", "wandb.project", config["wandb"].get("project", "deepspeed"))
        if "team" in config["wandb"]:
            choose("wandb_entity", "wandb.team", config["wandb"]["team"])

    disabled = {}
    for key, precision in _PRECISION_OF_KEY.items():
        enabled = find(config, f"{key}.enabled")
        if not isinstance(enabled, bool | None):
            raise InputError(f'"{key}.enabled" in {name} must be true, false or "auto", not {json.dumps(enabled)}')
        if enabled:
            choose("precision", f"{key}.enabled", enabled, precision)
        elif enabled is False:
            disabled[precision] = f'"{key}.enabled": false in {name}'

    idle = sorted(idle_keys(config, [*_READ_HERE, *PASSED_ON]))
    notices = [f"note: these keys of {name} have no effect here: {', '.join(idle)}"] if idle else []
    return DeepSpeedJson(name, choices, disabled, scheduler, passed_on(config), notices)


def _parse(path: str) -> dict[str, Any]:
    """Parse a config as DeepSpeed does, with comments and trailing commas."""
    text = read_settings_file(path, "--deepspeed_config", "ds_configs")
    if path.endswith((".yml", ".yaml")):
        raise InputError(
            f"{path} is YAML, in which GPT-NeoX mixes its flags with DeepSpeed's keys; put the flags in a run file for "
            "--config, and the keys in a JSON file"
        )
    try:
        config = hjson.loads(text, object_pairs_hook=partial(_with_each_key_once, path))
    except hjson.HjsonDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}); mend that line") from None
    except (RecursionError, IndexError):
        raise InputError(f"{path} is cut, or is nested more than {DEEPEST_NESTING} deep; mend it") from None
    if not isinstance(config, dict) or not text.strip():
        raise InputError(f"{path} must hold one JSON object; start from a file in ds_configs/")
    check_nesting(config, path)
    return config


def _with_each_key_once(path: str, pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    section: dict[str, Any] = {}
    for key, value in pairs:
        if section.setdefault(key, value) is not value and section[key] != value:
            raise InputError(f'"{key}" stands twice in one section of {path}; remove one')
    return section


def _without_auto(config: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the keys that are "auto", which leaves them to the run's settings."""
    return {
        key: _without_auto(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if value not in ("auto", "Auto", "AUTO", ["auto", "auto"], None)
    }
