"""The base of a LoRA or partly frozen run, whose checkpoints hold only the tensors that changed."""

from collections.abc import Collection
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

    @property
    def stored_names(self) -> set[str]:
        return {WEIGHTS + name for name in self.tensors}


class OverBase(Overlay):
    """A checkpoint, completed with the frozen tensors of its base."""

    def __init__(self, checkpoint: Checkpoint, base: Base) -> None:
        super().__init__(checkpoint)
        self.base = base

    def shapes(self) -> Shapes:
        theirs = self.base.model.shapes()
        return {**{name: theirs[name] for name in self.base.tensors}, **self.inner.shapes()}

    def read(self, name: str, start: int, stop: int) -> Tensor:
        source = self.base.model if name.removeprefix(WEIGHTS) in self.base.tensors else self.inner
        return source.read(name, start, stop)

    def close(self) -> None:
        super().close()
        self.base.model.close()

    def describe(self) -> str:
        return f"{super().describe()} over {self.base.model.name}"

    def take_fingerprint(self, ranks: Ranks) -> str:
        return fingerprint_of(self.inner.fingerprint(ranks), self.base.model.fingerprint(ranks))
