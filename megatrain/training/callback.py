"""Everything that is not the step itself, from logging to saving, is a callback."""

from typing import TYPE_CHECKING, Any

from megatrain.engine.contract import StepResult

if TYPE_CHECKING:
    from megatrain.training.trainer import Trainer


class Callback:
    """Override the hooks that you need. Every rank calls them, with the same numbers.

    The state must be something that JSON holds. The first rank's is saved with the run, and restored on every rank.
    """

    def on_train_begin(self, trainer: "Trainer") -> None:
        """Called before the first iteration of this process, and after any state has been restored."""

    def on_iteration_begin(self, trainer: "Trainer") -> None:
        """Called before each iteration."""

    def on_iteration_end(self, trainer: "Trainer", result: StepResult) -> None:
        """Called after each iteration, skipped or not."""

    def on_epoch_end(self, trainer: "Trainer") -> None:
        """When finetuning, after the last iteration of each epoch and of the run."""

    def on_validation_end(self, trainer: "Trainer", scores: dict[str, float]) -> None:
        """Called after each validation, and before that iteration's save."""

    def on_rollback(self, trainer: "Trainer", repeated_to: int) -> None:
        """Called after the run, with each callback's state, has gone back to a checkpoint.

        The iterations up to `repeated_to` will come again as they were, and the later ones will differ.
        """

    def on_train_end(self, trainer: "Trainer") -> None:
        """Called after the last iteration of this process, whether the run is complete or was asked to stop."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass
