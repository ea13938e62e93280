"""`StoredModel`: the interface through which runs, `generate` and `load_model` read weights in any format."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from megatrain.contracts import WEIGHTS
from megatrain.data.tokenizers.kinds import Tokenizer
from megatrain.errors import InputError

Shapes = Mapping[str, tuple[int, ...]]

_PROBE = 256


@dataclass(frozen=True)
class Reading:
    """How to read a Hugging Face model. A stored run has its base read as it was when the run began."""

    revision: str | None = None
    as_is: bool = False  # under its own names, even if a family converts it
    # If False: from every shard in the folder, with the tensors that config.json implies, and as the built-in model
    # wherever a family reads its config. Checkpoints from before version 3 read their base so.
    is_strict: bool = True


USUAL_READING = Reading()


class StoredModel(ABC):
    name: str  # for messages
    location: str  # an absolute path, or a name on the hub, that opens these very weights again
    revision: str | None = None  # the commit of a name on the hub
    settings: dict[str, Any]  # by name: the model's and the sequence length, or none if they are unknown
    is_built_in: bool = False
    transformers_config: dict[str, Any] | None = None  # of a model that trains as `transformers` builds it
    generation: dict[str, Any] | None = None  # the content of the original model's generation_config.json
    labels: list[str] | None = None  # the classes of a classifier
    recipe: dict[str, Any] | None = None  # its name, settings and facts

    @abstractmethod
    def shapes(self) -> Shapes:
        """Return the shapes of the model's tensors, by their names in its `state_dict`."""

    @abstractmethod
    def read(self, name: str, start: int, stop: int) -> Tensor: ...

    @abstractmethod
    def tokenizer(self) -> Tokenizer | None: ...

    @abstractmethod
    def close(self) -> None:
        """Unmap the files. A later read opens them again."""

    def describe(self) -> str:
        return self.name

    def files(self) -> dict[str, Path]:
        """Return the model's local files, keyed by the names that they would need in another folder."""
        return {}

    def fingerprint(self, names: Collection[str]) -> str | None:
        """Return a digest of both ends of each of these tensors, or None if one is absent."""
        digest = hashlib.sha256()
        shapes = self.shapes()
        for name in sorted(names):
            if name not in shapes:
                return None
            size = math.prod(shapes[name])
            for start, stop in [(0, min(size, _PROBE)), (max(0, size - _PROBE), size)]:
                digest.update(self.read(WEIGHTS + name, start, stop).float().numpy().tobytes())
        return digest.hexdigest()

    def check_fits(self, shapes: Shapes, way_out: str) -> None:
        """Refuse a model, given as its tensors' names and shapes, that is not the one stored."""
        stored = self.shapes()
        for name in [*shapes, *stored]:
            if shapes.get(name) != stored.get(name):
                raise self.misfit(name, shapes, way_out)

    def misfit(self, name: str, shapes: Shapes, way_out: str) -> InputError:
        there, here = _shape_words(self.shapes().get(name)), _shape_words(shapes.get(name))
        return InputError(f"{self.name} holds another model: {name} {there} there, but {here} here; {way_out}")


def _shape_words(shape: tuple[int, ...] | None) -> str:
    return "is absent" if shape is None else f"has shape {list(shape)}"


class Overlay(StoredModel):
    """A wrapper of a stored model, whose subclasses read some of its tensors differently."""

    def __init__(self, inner: StoredModel) -> None:
        self.inner = inner
        for name in StoredModel.__annotations__:
            setattr(self, name, getattr(inner, name))

    def tokenizer(self) -> Tokenizer | None:
        return self.inner.tokenizer()

    def close(self) -> None:
        self.inner.close()

    def describe(self) -> str:
        return self.inner.describe()


def innermost(model: StoredModel) -> StoredModel:
    return innermost(model.inner) if isinstance(model, Overlay) else model
