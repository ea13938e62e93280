"""The base of a LoRA or partly frozen run, whose checkpoints hold only the tensors that changed."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from megatrain.checkpoint.fingerprints import fingerprint_of
from megatrain.checkpoint.reader import Checkpoint
from megatrain.checkpoint.stored_model import Overlay, Shapes, StoredModel
from megatrain.contracts import WEIGHTS
from megatrain.convert.sources import Source
from megatrain.distributed.ranks import Ranks


@dataclass(frozen=True)
class Base:
    """The stored model that holds a run's frozen tensors."""

    source: Source
    tensors: Collection[str]  # those that a checkpoint leaves to it

    @property
    def model(self) -> StoredModel:
        return self.source.model

    def record(self, run: Path, ranks: Ranks) -> dict[str, Any]:
        return self.source.record(run, ranks) | {"tensors": sorted(self.tensors)}


class OverBase(Overlay):
    """A checkpoint, completed with the frozen tensors of its base.

    `ties` maps a name that the base lacks, as a classifier lacks an output layer for tokens, to the frozen tensor that
    the run has tied it to.
    """

    def __init__(self, checkpoint: Checkpoint, base: Base, ties: Mapping[str, str]) -> None:
        super().__init__(checkpoint)
        self.base = base
        self._frozen = {name: name for name in base.tensors} | dict(ties)

    def shapes(self) -> Shapes:
        theirs = self.base.model.shapes()
        return {**{name: theirs[stored] for name, stored in self._frozen.items()}, **self.inner.shapes()}

    def read(self, name: str, start: int, stop: int) -> Tensor:
        if stored := self._frozen.get(name.removeprefix(WEIGHTS)):
            return self.base.model.read(WEIGHTS + stored, start, stop)
        return self.inner.read(name, start, stop)

    def close(self) -> None:
        super().close()
        self.base.model.close()

    def describe(self) -> str:
        return f"{super().describe()} over {self.base.model.name}"

    def take_fingerprint(self, ranks: Ranks) -> str:
        return fingerprint_of(self.inner.fingerprint(ranks), self.base.model.fingerprint(ranks))
