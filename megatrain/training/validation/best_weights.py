"""Loads a run's best weights for its closing test."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from megatrain.checkpoint.reader import Checkpoint, HeldWeights, copied_to_host
from megatrain.contracts import Piece
from megatrain.training.trainer import Trainer
from megatrain.training.validation.best_model import BestModel


class BestWeights:
    """Puts a run's best weights into the engine for a while, and then the final ones again from the last save.

    A run with no folder may `hold` its best weights in host memory, apart from the frozen ones.
    """

    def __init__(self, best: BestModel) -> None:
        self._best = best
        self._checkpoints = best.checkpoints
        self._held: list[Piece] = []

    def hold(self, trainer: Trainer) -> None:
        """Keep the weights in memory, if they are the best so far and no folder keeps them."""
        if self._best.iteration == trainer.progress.iteration and self._checkpoints is None:
            self._held.clear()
            if not trainer.is_complete:
                self._held = _copy(trainer)

    @contextmanager
    def loaded(self, trainer: Trainer) -> Iterator[tuple[int, int | None]]:
        """Yield the iteration and the epoch of the best weights that the run still has."""
        best = self._best
        last = trainer.progress.iteration
        if best.iteration is None or best.iteration == last or not (self._checkpoints or self._held):
            yield last, trainer.epoch
        elif checkpoints := self._checkpoints:
            _load_saved(trainer, checkpoints.run.best_step(best.iteration))
            yield best.iteration, best.epoch
            _load_saved(trainer, checkpoints.run.step(last))
        else:
            final = _copy(trainer)
            _load_held(trainer, self._held)
            yield best.iteration, best.epoch
            _load_held(trainer, final)

    @property
    def is_selected(self) -> bool:
        return self._best.iteration is not None


def _copy(trainer: Trainer) -> list[Piece]:
    return copied_to_host(trainer.engine.owned_pieces(False, trainer.names_in_base))


def _load_saved(trainer: Trainer, folder: Path) -> None:
    checkpoint = Checkpoint(folder, trainer.ranks)
    trainer.load_weights(checkpoint, checkpoint.manifest.tensors)


def _load_held(trainer: Trainer, pieces: list[Piece]) -> None:
    weights = HeldWeights(pieces, trainer.engine.aliases(), trainer.ranks)
    trainer.load_weights(weights, set(weights.pieces))
