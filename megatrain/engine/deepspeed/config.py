"""The configuration that DeepSpeed itself is given."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from pydantic import ValidationError

from megatrain.config.compat.deepspeed_json import CPU_BUCKET, DeepSpeedJson
from megatrain.config.compat.deepspeed_keys import MONITORS
from megatrain.config.settings import EngineSettings, ScheduleSettings
from megatrain.engine.deepspeed import patches
from megatrain.engine.deepspeed.startup import deepspeed
from megatrain.errors import InputError
from megatrain.parallel.mesh import Mesh


def build_config(users: DeepSpeedJson, settings: EngineSettings, micro_batch: int, mesh: Mesh) -> dict:
    config = {key: copy.deepcopy(value) for key, value in users.rest.items() if key not in MONITORS}
    ranks = mesh.replicas
    zero = config.setdefault("zero_optimization", {})
    zero["stage"] = settings.zero_stage
    patches.configure(zero, settings.precision, ranks.device, ranks.size)
    if ranks.device.type == "cpu":
        zero.setdefault("reduce_bucket_size", CPU_BUCKET)
    elif ranks.size > 1 and settings.zero_stage:
        zero.setdefault("overlap_comm", True)
    if settings.zero_stage == 1:
        zero["overlap_comm"] = False  # the engine reduces once, after the last pass
    if mesh.expert.size > 1:
        zero |= {"contiguous_gradients": True, "reduce_scatter": True}  # its other paths do not know of experts
    if settings.recomputation == "selective":
        zero["memory_efficient_linear"] = False  # it adds the bias in place, to the product that is kept
    if settings.zero_stage and settings.precision != "fp32":  # stage 0 refuses it, so `accumulation.py` does it there
        config["data_types"] = {"grad_accum_dtype": "fp32"}
    config |= {
        "timers": {"throughput": {"enabled": False}},  # it synchronises the GPU at every pass
        "train_micro_batch_size_per_gpu": micro_batch,
        # The engine marks the last pass, scales the loss and clips. Left out, the clipping would default to 1.
        "gradient_accumulation_steps": 1,
        "managed_gradient_accumulation": True,
        "gradient_clipping": 0.0,
        "fp16": {"enabled": settings.precision == "fp16", "loss_scale": 1},
        "bf16": {"enabled": settings.precision == "bf16"},
        "steps_per_print": None,
        # DeepSpeed sees the guard, and not the rules inside it.
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    }
    _check(config | users.monitors, users.name)
    return config


def _check(config: dict[str, Any], name: str) -> None:
    try:
        deepspeed.DeepSpeedConfig(copy.deepcopy(config))
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"]))
        raise InputError(f'DeepSpeed refuses "{key}" in {name} ({problem["msg"]}); mend or remove it') from None
    except Exception as error:  # its other checks raise anything from assertions to bare exceptions
        raise InputError(f"DeepSpeed refuses {name} ({error}); mend or remove that key") from None


def scheduler_of(users: DeepSpeedJson, settings: ScheduleSettings) -> Callable[[int], float]:
    """The JSON's scheduler as a function of the step. What it leaves to "auto" comes from the settings."""
    assert users.scheduler is not None
    kind = users.scheduler["type"]
    arguments: dict[str, Any] = {"warmup_num_steps": max(1, settings.lr_warmup_iters)}
    if kind != "WarmupCosineLR":
        arguments["warmup_max_lr"] = settings.lr
    if kind != "WarmupLR":
        arguments["total_num_steps"] = settings.lr_decay_iters
    stand_in = torch.optim.SGD([torch.zeros(1)], lr=settings.lr)
    try:
        scheduler = getattr(deepspeed.runtime.lr_schedules, kind)(
            stand_in, **users.scheduler.get("params", {}) | arguments
        )
    except (TypeError, ValueError) as error:
        raise InputError(f'DeepSpeed refuses "scheduler" in {users.name} ({error}); mend or remove that key') from None

    def rate(step: int) -> float:
        scheduler.last_batch_iteration = step - 2  # DeepSpeed moves it from -1, after each step
        return float(scheduler.get_lr()[0])

    return rate
