"""Ends a run that no longer takes any step."""

import math
from typing import Any

from megatrain.config.settings import GuardSettings
from megatrain.engine.contract import StepResult
from megatrain.errors import MegatrainError
from megatrain.training.callback import Callback
from megatrain.training.trainer import Trainer


class SkipStreak(Callback):
    """Overflows that fp16's loss scale is still answering by falling make no streak, and nor does a skipped range."""

    def __init__(self, settings: GuardSettings) -> None:
        self._settings = settings
        self._length, self._loss_scale = 0, math.inf
        self._failure: str | None = None

    def on_iteration_end(self, trainer: Trainer, result: StepResult) -> None:
        is_adapting = math.isfinite(result.loss) and result.loss_scale < self._loss_scale < math.inf
        self._length = self._length + 1 if result.skipped and not (result.left_out or is_adapting) else 0
        self._loss_scale = result.loss_scale
        if not 0 < self._settings.max_skipped_in_a_row <= self._length:
            return
        cause = "a loss or gradient that was not finite; lower the rate"
        if result.is_too_steep:
            cause = f"a gradient norm of {result.grad_norm:.3g}; raise --ignore-grad-norm"
        last = trainer.progress.iteration
        self._failure = (
            f"iterations {last - self._length + 1} to {last} were all skipped and moved no weight, the last for "
            f"{cause}, or look at the data with `megatrain samples RUN --iteration {last}`"
        )
        self._length = 0  # a resume gets a fresh allowance
        trainer.stop("too many skipped iterations")

    def check(self) -> None:
        """Once the run has stopped and saved."""
        if self._failure:
            raise MegatrainError(self._failure)

    def on_rollback(self, trainer: Trainer, repeated_to: int) -> None:
        self._loss_scale = math.inf

    def state_dict(self) -> dict[str, Any]:
        return {"length": self._length}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._length = state["length"]
