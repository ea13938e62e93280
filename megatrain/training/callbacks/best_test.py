"""The closing test of a finetuning run, on its best weights."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from megatrain.checkpoint.reader import Checkpoint, HeldWeights, copied_to_host
from megatrain.contracts import Piece
from megatrain.monitor.run_logger import RunLogger, scores_line
from megatrain.training.callback import Callback
from megatrain.training.callbacks.best_model import BestModel
from megatrain.training.callbacks.checkpoint_manager import CheckpointManager
from megatrain.training.context import Context
from megatrain.training.trainer import Trainer


class BestTest(Callback):
    """Comes after the last save, from which the final weights are put back.

    A run with no folder holds its best weights in host memory, apart from the frozen ones `in_base`.
    """

    def __init__(
        self,
        context: Context,
        best: BestModel,
        checkpoints: CheckpointManager | None,
        in_base: Collection[str],
        logger: RunLogger,
    ) -> None:
        self._context, self._best, self._checkpoints, self._logger = context, best, checkpoints, logger
        self._in_base = in_base
        self._held: list[Piece] = []
        self.scores: dict[str, float] | None = None

    def on_validation_end(self, trainer: Trainer, scores: dict[str, float]) -> None:
        is_best = self._best.iteration == trainer.progress.iteration
        if is_best and self._checkpoints is None and self._context.test_data is not None:
            self._held.clear()
            if not trainer.is_complete:
                self._held = self._copy(trainer)

    def on_train_end(self, trainer: Trainer) -> None:
        if self._context.test_data is None or not trainer.is_complete:
            return
        with self._best_weights(trainer) as (iteration, epoch), trainer.engine.evaluating():
            evaluation = self._context.evaluate(self._context.test_data)
        self.scores = evaluation.scores
        self._logger.say(scores_line(f"test, with the weights of epoch: {epoch}", self.scores))
        self._logger.record("test", **self.scores | {"iteration": iteration, "epoch": epoch})
        self._logger.plot("test", iteration, self.scores)
        if self._checkpoints:
            results = {**self.scores, "type": "test", "epoch": epoch, "iteration": iteration} if self.scores else None
            self._checkpoints.change(trainer, lambda run: run.write_test(results, evaluation.predictions))

    @contextmanager
    def _best_weights(self, trainer: Trainer) -> Iterator[tuple[int, int | None]]:
        best, last = self._best, trainer.progress.iteration
        if best.iteration is None or best.iteration == last:
            if best.iteration is None:
                self._logger.say("note: no score selected a best, so the final weights are tested")
            yield last, trainer.epoch
        elif checkpoints := self._checkpoints:
            checkpoints.load_weights(trainer, Checkpoint(checkpoints.run.best_step(best.iteration), trainer.ranks))
            yield best.iteration, best.epoch
            checkpoints.load_weights(trainer, Checkpoint(checkpoints.run.step(last), trainer.ranks))
        else:
            final = self._copy(trainer)
            self._load(trainer, self._held)
            yield best.iteration, best.epoch
            self._load(trainer, final)

    def _copy(self, trainer: Trainer) -> list[Piece]:
        return copied_to_host(trainer.engine.owned_pieces(False, self._in_base))

    def _load(self, trainer: Trainer, pieces: list[Piece]) -> None:
        weights = HeldWeights(pieces, trainer.engine.aliases(), trainer.ranks)
        trainer.engine.load_weights(weights, without=self._in_base)
        trainer.engine.load_averages(weights, set(weights.pieces))
