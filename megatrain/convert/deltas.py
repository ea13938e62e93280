"""Checkpoints that hold only what changed: their frozen tensors stay in a base, and LoRA's updates lie beside them."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from megatrain.checkpoint.reader import Checkpoint
from megatrain.checkpoint.stored_model import Overlay, Shapes, StoredModel
from megatrain.config.resolve import stored_values
from megatrain.config.settings import FreezingSettings
from megatrain.contracts import AVERAGES, WEIGHTS
from megatrain.models.lora import LEFT, RIGHT


@dataclass(frozen=True)
class Base:
    model: StoredModel
    tensors: Collection[str]  # those that a checkpoint leaves to it

    def record(self, run: Path) -> dict[str, Any]:
        """For the manifest. The relative path finds the base when both have been moved together."""
        location = self.model.location
        relative = os.path.relpath(location, run.resolve()) if os.path.isabs(location) else None
        return {
            "name": location,
            "relative": relative,
            "revision": self.model.revision,
            "fingerprint": self.model.fingerprint(self.tensors),
            "tensors": sorted(self.tensors),
        }

    @property
    def stored_names(self) -> set[str]:
        return {WEIGHTS + name for name in self.tensors}


class OverBase(Overlay):
    def __init__(self, checkpoint: Checkpoint, base: Base) -> None:
        super().__init__(checkpoint)
        self.base = base

    def shapes(self) -> Shapes:
        theirs = self.base.model.shapes()
        return {**{name: theirs[name] for name in self.base.tensors}, **self.inner.shapes()}

    def read(self, name: str, start: int, stop: int) -> Tensor:
        return (self.base.model if name.removeprefix(WEIGHTS) in self.base.tensors else self.inner).read(
            name, start, stop
        )

    def close(self) -> None:
        super().close()
        self.base.model.close()

    def describe(self) -> str:
        return f"{super().describe()} over {self.base.model.name}"


class Merged(Overlay):
    """The plain model, with LoRA's updates added to its weights."""

    def __init__(self, inner: StoredModel) -> None:
        super().__init__(inner)
        self._all = inner.shapes()
        self._scale = FreezingSettings(**stored_values(FreezingSettings, inner.settings)).lora_scale

    def shapes(self) -> Shapes:
        return {name: shape for name, shape in self._all.items() if not name.endswith((LEFT, RIGHT))}

    def read(self, name: str, start: int, stop: int) -> Tensor:
        values, layer = self.inner.read(name, start, stop), name.removesuffix(".weight")
        if (shape := self._all.get(layer.removeprefix(WEIGHTS) + RIGHT)) is None:
            return values
        rank, width = shape
        first, last = start // width, -(-stop // width)
        left = self.inner.read(layer + LEFT, first * rank, last * rank).view(-1, rank)
        # In fp64, so that the result does not depend on how many rows are read at once.
        update = left.double() @ self.inner.read(layer + RIGHT, 0, rank * width).view(shape).double()
        return (values + self._scale * update.flatten()[start - first * width : stop - first * width]).float()


class Averaged(Overlay):
    """With the moving averages that a checkpoint holds in place of their weights."""

    def __init__(self, inner: StoredModel, checkpoint: Checkpoint) -> None:
        super().__init__(inner)
        self._checkpoint = checkpoint

    def shapes(self) -> Shapes:
        return self.inner.shapes()

    def read(self, name: str, start: int, stop: int) -> Tensor:
        manifest = self._checkpoint.manifest
        average = AVERAGES + manifest.aliases.get(name, name).removeprefix(WEIGHTS)
        return (
            self._checkpoint.read(average, start, stop)
            if average in manifest.tensors
            else self.inner.read(name, start, stop)
        )

    def describe(self) -> str:
        return f"{super().describe()}, averaged"
