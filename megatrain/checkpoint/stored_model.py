"""`StoredModel`: the interface through which runs, `generate` and `load_model` read weights in any format."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megatrain.checkpoint.fingerprints import WHOLE, Shapes, fingerprint_of, in_chunks, spot_check, tensor_digests
from megatrain.config.model import ModelSettings
from megatrain.config.named_class import NamedClass, class_of, digests_of, file_of
from megatrain.config.options import flag_of
from megatrain.config.resolve import stored_model_settings
from megatrain.contracts import WEIGHTS
from megatrain.data.tokenizers.kinds import Tokenizer
from megatrain.distributed.ranks import Ranks
from megatrain.errors import InputError
from megatrain.models.model_source import ModelSource, UsersSource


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
    model_source: ModelSource = UsersSource()  # which builds the model that these weights are for
    generation: dict[str, Any] | None = None  # the content of the original model's generation_config.json
    published: dict[str, Any] | None = None  # that of its config.json and its processors' configs, by file name
    labels: list[str] | None = None  # the classes of a classifier
    recipe: dict[str, Any] | None = None  # its name, settings and facts
    layer_digests: dict[str, str] | None = None  # of the files of the user's layers, as they were in training

    @abstractmethod
    def shapes(self) -> Shapes:
        """Return the shapes of the model's tensors, by their names in its `state_dict`."""

    @abstractmethod
    def read(self, name: str, start: int, stop: int) -> Tensor: ...

    @abstractmethod
    def tokenizer(self) -> Tokenizer | None: ...

    def close(self) -> None:  # noqa: B027 (some keep no file open between reads)
        """Unmap the files. A later read opens them again."""

    @property
    def model_settings(self) -> ModelSettings:
        return stored_model_settings(self.settings)

    @property
    def is_unconverted(self) -> bool:
        """Whether the tensors have the names that `transformers` gives them."""
        return self.model_source.transformers_config is not None

    @property
    def predicts_next_tokens(self) -> bool:
        return self.model_source.architecture == "decoder" and not (self.labels or self.settings.get("block_lm"))

    def take_layers(self, named: dict[str, str]) -> None:
        """Have the model built with the layers that the user has `named` again, by their names in a block."""
        stored = self.model_settings.named_layers
        given = {place: named[place] for place in stored if isinstance(named.get(place), NamedClass)}
        given = {place: each for place, each in given.items() if class_of(each) == class_of(stored[place])}
        if flags := [f"{flag_of(f'{place}_layer')} {stored[place]}" for place in stored if place not in given]:
            raise InputError(
                f"{self.name} has a layer of your own, and megatrain runs no code that a run folder names; give "
                f"{' '.join(flags)}, with the file's path from here"
            )
        self.settings = self.settings | {f"{place}_layer": each for place, each in given.items()}

    def changed_layers(self, named: dict[str, str]) -> list[str]:
        """Return a warning for each file of the `named` layers that is not as it was in training."""
        before = self.layer_digests or {}
        changed = [place for place, digest in digests_of(named).items() if before.get(place, digest) != digest]
        files = dict.fromkeys(file_of(named[place]) for place in changed)
        return [f"{file} has changed since {self.name} was saved, so its layer may compute otherwise" for file in files]

    def describe(self) -> str:
        return self.name

    def fingerprint(self, ranks: Ranks) -> str:
        """Return a digest of all the weights. All ranks must make the first call together, which reads them."""
        if "_fingerprint" not in vars(self):
            self._fingerprint = self.take_fingerprint(ranks)
        return self._fingerprint

    def take_fingerprint(self, ranks: Ranks) -> str:
        """Digest what is stored. A model whose values are computed digests their inputs, which round alike anywhere."""
        return fingerprint_of(tensor_digests(self.shapes(), self._chunks, ranks))

    def has_fingerprint(self, recorded: str, ranks: Ranks, names: Collection[str] | None = None) -> bool:
        """Return whether these are the weights that a run recorded. An earlier release spot-checked the `names`."""
        if recorded.startswith(WHOLE):
            return self.fingerprint(ranks) == recorded
        shapes = self.shapes()
        if not set(names or ()) <= shapes.keys():
            return False
        with ranks.together():
            return spot_check(self.read, {WEIGHTS + name: shapes[name] for name in names or shapes}) == recorded

    def differ(self, first: str, second: str, dtype: torch.dtype = torch.float32) -> bool:
        """Return whether two of the tensors have different values, in this type."""
        pairs = zip(self._chunks(first), self._chunks(second), strict=True)
        same = (torch.allclose(one.to(dtype), other.to(dtype), rtol=0, atol=0, equal_nan=True) for one, other in pairs)
        return self.shapes()[first] != self.shapes()[second] or not all(same)

    def _chunks(self, name: str) -> Iterator[Tensor]:
        return in_chunks(self.read, WEIGHTS + name, self.shapes()[name])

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

    def shapes(self) -> Shapes:
        return self.inner.shapes()

    def read(self, name: str, start: int, stop: int) -> Tensor:
        return self.inner.read(name, start, stop)

    def tokenizer(self) -> Tokenizer | None:
        return self.inner.tokenizer()

    def close(self) -> None:
        self.inner.close()

    def describe(self) -> str:
        return self.inner.describe()


def innermost(model: StoredModel) -> StoredModel:
    return innermost(model.inner) if isinstance(model, Overlay) else model
