"""What ties the rate schedules to the rest of the run."""

from typing import Any

from megatrain.engine.contract import StepResult
from megatrain.monitor.run_logger import RunLogger
from megatrain.training.callback import Callback
from megatrain.training.callbacks.best_model import BestModel
from megatrain.training.trainer import Trainer


class Plateau(Callback):
    """Tells the schedules of the score that selects the best, and so comes after `BestModel`."""

    def __init__(self, best: BestModel, iterations: int, epochs: int) -> None:
        self._best, self._iterations, self._epochs = best, iterations, epochs
        self._basis: list[Any] | None = None  # what the last score measured, and on which samples

    def on_validation_end(self, trainer: Trainer, scores: dict[str, float]) -> None:
        name = self._best.selection.name_in(scores)
        sign, batches = self._best.selection.sign_of(name), trainer.batches
        ends_epochs = batches.by_epochs and batches.at_epoch_end and batches.epochs_done % self._epochs == 0
        if trainer.is_complete and trainer.progress.iteration % self._iterations and not ends_epochs:
            return  # a longer run has no validation here
        basis = [name, sign, self._best.samples]
        trainer.engine.observe(sign * scores[name], compares=self._basis in (None, basis))
        self._basis = basis

    def state_dict(self) -> dict[str, Any]:
        return {"basis": self._basis}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._basis = state["basis"]


class StopAtZeroRate(Callback):
    """Comes first, so that the others treat this iteration as the last."""

    def __init__(self, logger: RunLogger) -> None:
        self._logger = logger

    def on_train_begin(self, trainer: Trainer) -> None:
        if trainer.progress.iteration and not trainer.is_complete and not any(trainer.engine.last_rates()):
            self._logger.say("ending the run: the rate has reached 0")
            trainer.end_here()

    def on_iteration_end(self, trainer: Trainer, result: StepResult) -> None:
        self.on_train_begin(trainer)
