"""The learning rate as a function of the step and, on a plateau, of the falls so far."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from megatrain.config.settings import ScheduleSettings

_LEAST_GAIN = 1e-4  # of the best score, as in torch's ReduceLROnPlateau
# Each falls from 1 to 0 as its progress goes from 0 to 1.
_DECAYS: dict[str, Callable[[float], float]] = {
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "exponential": lambda progress: 2 ** (1 - progress) - 1,
    "minus_sqrt": lambda progress: 1 - math.sqrt(progress),
}


def learning_rate(settings: ScheduleSettings, step: int, falls: int = 0) -> float:
    """Return the rate of an optimizer step, counted from 1. Megatron logs the same number at that iteration."""
    style = settings.lr_decay_style
    warmup = settings.lr_warmup_iters
    end = settings.lr_decay_iters
    epoch = settings.lr_epoch_iters or 1
    if style in ("exponential", "step"):
        falls = (step - 1) // (epoch * (settings.lr_step_epochs if style == "step" else 1))
    peak = max(settings.min_lr, settings.lr * (settings.lr_gamma or (0.9 if style == "exponential" else 0.1)) ** falls)
    if step <= warmup:
        return peak * step / warmup
    if style == "cyclic":
        left = abs(1 - 2 * ((step - max(1, warmup)) / (settings.lr_cycle_iters or 2 * epoch) % 1))
    elif style not in ("linear", "cosine", "wsd"):
        return peak
    elif step >= end:
        return settings.min_lr
    else:
        start = max(warmup, end - settings.lr_wsd_decay_iters) if style == "wsd" else warmup
        progress = max(0, step - start) / (end - start)
        left = _DECAYS[settings.lr_wsd_decay_style if style == "wsd" else style](progress)
    return settings.min_lr + left * (settings.lr - settings.min_lr)


@dataclass
class _Plateau:
    start: int  # of the schedule that it belongs to
    best: float | None = None
    waited: int = 0
    falls: int = 0


class Schedule:
    """Gives each step's learning rate: from the settings, or from a `shape` in their place."""

    def __init__(self, settings: ScheduleSettings, shape: Callable[[int], float] | None = None) -> None:
        self.steps = 0
        self.settings = settings
        self._shape = shape
        self._plateau = _Plateau(settings.lr_schedule_start)

    def rate(self, ahead: int = 1) -> float:
        """Return the rate of the next step or, with `ahead` 0, of the last one."""
        settings, step = self.settings, self.steps + ahead
        start = settings.cooldown_start
        if not (settings.cooldown_iters and settings.cools_down) or step <= start:
            return self._scheduled(step)
        initial = self._scheduled(start)
        final = min(initial, settings.cooled_lr)
        left = _DECAYS[settings.lr_wsd_decay_style](min(1, (step - start) / settings.cooldown_iters))
        return final + left * (initial - final)

    def _scheduled(self, step: int) -> float:
        step = max(1, step - self.settings.lr_schedule_start)
        return self._shape(step) if self._shape else learning_rate(self.settings, step, self._plateau.falls)

    def observe(self, score: float, compares: bool = True) -> None:
        """Take note of a validation's score, of which more is better."""
        if self.settings.lr_decay_style != "plateau" or self.settings.cools_down:
            return
        plateau = self._plateau
        best = self._plateau.best if compares else None
        if math.isfinite(score) and (best is None or score > best + _LEAST_GAIN * abs(best)):
            plateau.best, plateau.waited = score, 0
        elif plateau.waited < self.settings.lr_patience:
            plateau.waited += 1
        else:
            plateau.falls = plateau.falls + 1
            plateau.waited = 0

    def state_dict(self) -> dict[str, Any]:
        is_on_plateau = self.settings.lr_decay_style == "plateau"
        return {"schedule_steps": self.steps} | ({"plateau": asdict(self._plateau)} if is_on_plateau else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps = state["schedule_steps"]
        start = self.settings.lr_schedule_start
        goes_on = self.settings.lr_decay_style == "plateau" and state.get("plateau", {}).get("start") == start
        self._plateau = _Plateau(**state["plateau"]) if goes_on else _Plateau(start)
