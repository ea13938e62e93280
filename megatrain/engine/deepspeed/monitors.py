"""Writes to the monitors of a DeepSpeed config, under DeepSpeed's names.

DeepSpeed's engine is not told of them: it knows neither the rate, the loss, the loss scale nor the samples.
"""

from typing import Any

from megatrain.config.compat.deepspeed_json import DeepSpeedJson
from megatrain.distributed.ranks import Ranks
from megatrain.engine.contract import StepResult
from megatrain.engine.deepspeed.startup import deepspeed
from megatrain.errors import InputError


class Monitors:
    """Those of one phase, whose name is the `prefix` if the task has several."""

    def __init__(self, users: DeepSpeedJson, prefix: str, global_batch_size: int, ranks: Ranks) -> None:
        self._prefix, self._global_batch_size, self._samples = prefix, global_batch_size, 0
        with ranks.together():
            try:
                config = deepspeed.monitor.config.get_monitor_config(users.monitors)
                self._writer = deepspeed.monitor.monitor.MonitorMaster(config)
            except (OSError, ImportError) as error:
                raise InputError(f"a monitor of {users.name} can't start ({error}); mend or remove it") from None

    def write(self, result: StepResult, samples: float, has_loss_scale: bool) -> None:
        """Every rank calls it after an iteration of so many `samples`, and the first writes."""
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
        """A run that had no monitor so far is taken to have had one batch size."""
        self._samples = state.get("monitored_samples", state["schedule_steps"] * self._global_batch_size)

    def close(self) -> None:
        if self._writer.tb_monitor:
            self._writer.tb_monitor.summary_writer.close()
