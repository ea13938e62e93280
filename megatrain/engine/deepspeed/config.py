"""What megatrain takes from a DeepSpeed config: the part for DeepSpeed's engine, the scheduler and the monitors."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from pydantic import ValidationError

from megatrain.config.compat.deepspeed_json import DeepSpeedJson
from megatrain.config.compat.deepspeed_keys import MONITORS
from megatrain.config.settings import EngineSettings, ScheduleSettings
from megatrain.config.zero_defaults import zero_section
from megatrain.distributed.ranks import Ranks
from megatrain.engine.contract import StepResult
from megatrain.engine.deepspeed import deepspeed
from megatrain.errors import InputError
from megatrain.parallel.mesh import Mesh


def build_config(users: DeepSpeedJson, settings: EngineSettings, micro_batch: int, mesh: Mesh) -> dict:
    """Return the config for DeepSpeed's engine, made from the user's and the run's settings."""
    config = {key: copy.deepcopy(value) for key, value in users.rest.items() if key not in MONITORS}
    ranks = mesh.replicas
    zero = copy.deepcopy(zero_section(users, settings, ranks.device.type == "cpu", ranks.size))
    config["zero_optimization"] = zero
    if settings.zero_stage == 1:
        zero["overlap_comm"] = False  # the engine reduces once, after the last pass
    if mesh.expert.size > 1:
        zero |= {"contiguous_gradients": True, "reduce_scatter": True}  # its other paths do not know of experts
    if settings.bitwise:
        zero["memory_efficient_linear"] = False  # `weights.py` has the same effect
    if settings.recomputation == "selective":
        zero["memory_efficient_linear"] = False  # it adds the bias in place, to the product that is kept
    if settings.zero_stage and settings.precision != "fp32":  # stage 0 refuses it, so `zero.py` does it there
        config["data_types"] = {"grad_accum_dtype": "fp32"}
    if ranks.size > 1 or settings.zero_stage < 2:  # DeepSpeed would round each partial sum to the weights' type
        config.setdefault("communication_data_type", "fp32")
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
        # DeepSpeed sees `GuardedOptimizer`, and not the optimizers inside it.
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
    """Return the JSON's scheduler as a function of the step. What it leaves to "auto" comes from the settings."""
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


class Monitors:
    """Writes one phase's numbers to the config's monitors, under DeepSpeed's names.

    DeepSpeed's engine is not told of the monitors: it knows neither the learning rate, the loss, the loss scale nor the
    samples. `prefix` is the phase's name, if the task has several.
    """

    def __init__(self, users: DeepSpeedJson, prefix: str, global_batch_size: int, ranks: Ranks) -> None:
        self._prefix = prefix
        self._global_batch_size = global_batch_size
        self._samples = 0
        with ranks.together():
            try:
                config = deepspeed.monitor.config.get_monitor_config(users.monitors)
                self._writer = deepspeed.monitor.monitor.MonitorMaster(config)
            except (OSError, ImportError) as error:
                raise InputError(f"a monitor of {users.name} can't start ({error}); mend or remove it") from None

    def write(self, result: StepResult, samples: float, has_loss_scale: bool) -> None:
        """Record an iteration of this many `samples`. Every rank calls it, and the first writes."""
        self._samples += round(samples)
        values = {"train_loss": result.loss, "lr": result.lr}
        if has_loss_scale:
            values["loss_scale"] = result.loss_scale
        self._writer.write_events(
            [(f"Train/Samples/{self._prefix}{name}", value, self._samples) for name, value in values.items()]
        )

    def state_dict(self) -> dict[str, Any]:
        return {"monitored_samples": self._samples}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the count of samples. A run that had no monitor is taken to have had one batch size."""
        self._samples = state.get("monitored_samples", state["schedule_steps"] * self._global_batch_size)

    def close(self) -> None:
        if self._writer.tb_monitor:
            self._writer.tb_monitor.summary_writer.close()
