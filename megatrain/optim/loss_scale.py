"""fp16's loss scale. It is kept here, and not by DeepSpeed, whose rule and state differ between ZeRO stages."""

from typing import Any

from megatrain.config.settings import LossScaleSettings


class LossScale:
    """Megatron's rule: halve once `hysteresis` overflows have come, and double after a window with none."""

    def __init__(self, settings: LossScaleSettings) -> None:
        self._settings = settings
        self.value = settings.loss_scale or settings.initial_loss_scale
        self._good_steps = self._overflows = 0

    def update(self, overflowed: bool) -> None:
        settings = self._settings
        if settings.loss_scale:
            return
        if overflowed:
            self._good_steps = 0
            self._overflows = self._overflows + 1
            if self._overflows >= settings.hysteresis:
                self.value = max(self.value / 2, settings.min_loss_scale)
        else:
            self._good_steps += 1
            if self._good_steps >= settings.loss_scale_window:
                self._good_steps = self._overflows = 0
                self.value *= 2

    def state_dict(self) -> dict[str, Any]:
        return {"value": self.value, "good_steps": self._good_steps, "overflows": self._overflows}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if not self._settings.loss_scale:
            self.value = state["value"]
            self._good_steps = state["good_steps"]
            self._overflows = state["overflows"]
