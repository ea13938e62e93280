"""A bar with the time left, on a terminal only."""

from tqdm import tqdm

from megatrain.engine.contract import StepResult
from megatrain.training.callback import Callback
from megatrain.training.trainer import Trainer

_BAR = "{percentage:3.0f}% |{bar}| {n_fmt}/{total_fmt}, {remaining} left{postfix}"


class ProgressBar(Callback):
    _bar: tqdm | None = None

    def on_train_begin(self, trainer: Trainer) -> None:
        self._bar = tqdm(
            total=trainer.train_iters or None,
            initial=trainer.progress.iteration,
            disable=None if trainer.ranks.is_first else True,  # None asks whether standard error is a terminal
            leave=False,
            dynamic_ncols=True,
            smoothing=0.05,
            bar_format=_BAR if trainer.train_iters else "{n_fmt} iterations{postfix}",
        )

    def on_iteration_end(self, trainer: Trainer, result: StepResult) -> None:
        assert self._bar is not None
        self._bar.set_postfix_str(f"loss {result.loss:.3f}", refresh=False)
        self._bar.update()

    def on_rollback(self, trainer: Trainer, repeated_to: int) -> None:
        self.close()
        self.on_train_begin(trainer)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
