"""Keeps config.json and the test's files true to what a run has done."""

from collections.abc import Callable

from megatrain.checkpoint.run_folder import RunFolder
from megatrain.training.callback import Callback
from megatrain.training.callbacks.checkpoint_manager import CheckpointManager
from megatrain.training.trainer import Trainer

_TEST_SETTINGS = ["test_data", "eval_iters", "generated_rows", "max_new_tokens"]


class Records(Callback):
    """A start's settings are recorded once it trains. If it only tests a finished run, those of the test are."""

    def __init__(self, checkpoints: CheckpointManager, has_tested: Callable[[], bool]) -> None:
        self._checkpoints, self._has_tested = checkpoints, has_tested
        self._has_trained = False

    def on_iteration_begin(self, trainer: Trainer) -> None:
        if not self._has_trained:
            self._has_trained = True
            self._checkpoints.change(trainer, self._record_training)

    def on_train_end(self, trainer: Trainer) -> None:
        if not self._has_trained and self._has_tested():
            self._checkpoints.change(trainer, self._record_test)

    def _record_training(self, run: RunFolder) -> None:
        run.set_test_aside()
        run.write_config(self._checkpoints.identity)

    def _record_test(self, run: RunFolder) -> None:
        config = run.read_config() or self._checkpoints.identity
        settings = config["settings"] | {name: self._checkpoints.identity["settings"][name] for name in _TEST_SETTINGS}
        if settings != config["settings"]:
            run.write_config(config | {"settings": settings})
