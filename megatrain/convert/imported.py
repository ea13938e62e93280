"""The ways to read the files of a Hugging Face model as a `StoredModel`."""

import math
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from megatrain.checkpoint.stored_model import Shapes, StoredModel
from megatrain.config.model import ModelSettings
from megatrain.config.settings import TokenizerSettings
from megatrain.contracts import WEIGHTS, tensors_of
from megatrain.convert.adapters.reading import Adapted
from megatrain.convert.adapters.writing import Adapter, NamedBase
from megatrain.convert.arranging import Arrangement
from megatrain.convert.families.contract import Family, Part
from megatrain.convert.families.registry import parts_of
from megatrain.convert.fetching import first_line, generation_settings
from megatrain.convert.published import read_published
from megatrain.convert.weight_files import LazyTensors, are_equal, unused_tensors
from megatrain.convert.zero_checkpoints import ZeroCheckpoint
from megatrain.data.tokenizers.kinds import Tokenizer
from megatrain.data.tokenizers.loading import open_tokenizer
from megatrain.distributed.ranks import Ranks
from megatrain.errors import InputError
from megatrain.models.foreign import auto_class, build_foreign, config_of, positions_of, usable_positions
from megatrain.models.model_source import BuiltInSource, TransformersSource
from megatrain.models.transformer import built_in_model
from megatrain.storage.paths import is_url, path_of

LONGEST_DEFAULT_SEQUENCE = 1024


@dataclass(frozen=True)
class ModelFiles:
    name: str
    folder: Path
    revision: str | None  # the commit, for a model on the hub
    tensors: LazyTensors
    is_strict: bool
    fingerprint: Callable[[Ranks], str]  # of the files' tensors and configs, however they are then read
    labels: list[str] | None = None  # if it is read as a classifier
    adapter: Adapted | None = None  # which is merged into the tensors. `folder` is then its base's
    base: "ModelFiles | None" = None  # of that adapter

    @property
    def location(self) -> str:
        return self.name if self.revision or is_url(self.name) else str(path_of(self.name).resolve())


class HuggingFaceModel(StoredModel):
    def __init__(self, source: ModelFiles, settings: dict[str, Any]) -> None:
        self.name = source.name
        self.revision = source.revision
        self._source = source
        self.generation = generation_settings(source.folder)
        self.published = read_published(source.folder)
        self.location = source.location
        self.labels = source.labels
        self.settings = settings | {"seq_length": min(settings["max_position_embeddings"], LONGEST_DEFAULT_SEQUENCE)}
        self._unused: list[str] = []  # the file's tensors that are no part of a language model

    def describe(self) -> str:
        if not self._unused:
            return self.name
        parts: dict[str, list[str]] = {}
        for key in self._unused:
            parts.setdefault(".".join(key.split(".")[: 1 + key.startswith("model.")]), []).append(key)
        names = (keys[0] if len(keys) == 1 else f"{part}.*" for part, keys in parts.items())
        return f"{self.name}, without {', '.join(names)}"

    def take_fingerprint(self, ranks: Ranks) -> str:
        return self._source.fingerprint(ranks)

    def as_adapter(self) -> tuple[Adapter | None, NamedBase]:
        """Return this model as a plain adapter, if it is one, and that adapter's base. Any other is its own base."""
        base = self._source.base or self._source
        adapter = self._source.adapter.as_plain() if self._source.adapter else Adapter()
        return adapter, NamedBase(base.location, base.revision, base.fingerprint(Ranks()))

    def tokenizer(self) -> Tokenizer | None:
        return self._tokenizer

    @cached_property
    def _tokenizer(self) -> Tokenizer | None:
        for source in filter(None, [self._source, self._source.base]):
            if source.revision or has_tokenizer(path_of(source.location)):
                return open_tokenizer(TokenizerSettings(tokenizer=source.location), str)
        return None


def has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in ["tokenizer*", "vocab.json", "vocab.txt", "spiece.model"])


class ConvertedModel(HuggingFaceModel):
    """A Hugging Face model under the built-in model's names. It is read one slice of one tensor at a time."""

    model_source = BuiltInSource()

    def __init__(self, source: ModelFiles, family: Family, settings: ModelSettings) -> None:
        # A file saved from the bare backbone lacks the first part of each name.
        keys = {start + key: key for start in [f"{family.backbone}.", ""] for key in source.tensors}
        embedding = parts_of(family, "embedding.tokens.weight", settings)[0].name
        head = parts_of(family, "head.weight", settings)[0].name
        if head in keys and not settings.untie_embeddings_and_output_weights:
            keys.setdefault(embedding, head)  # a tied pair may be stored under either name
            if source.is_strict and not are_equal(source.tensors[keys[embedding]], source.tensors[head]):
                settings = replace(settings, untie_embeddings_and_output_weights=True)
        super().__init__(source, asdict(settings))
        self._stored = {name: source.tensors[key] for name, key in keys.items()}
        self._family = family
        self._model = settings
        with torch.device("meta"):
            outline = built_in_model(settings.without_named_layers(), self.labels)
        self._shapes = {name: tuple(tensor.shape) for name, tensor in tensors_of(outline).items()}
        self._shapes = {name: shape for name, shape in self._shapes.items() if not self._is_in_a_named_layer(name)}
        for own in self._shapes:
            self._check(own)
        in_the_files = {key.removeprefix(f"{family.backbone}."): shape for key, (shape, _) in source.tensors.items()}
        self._shapes |= {name: tuple(shape) for name, shape in in_the_files.items() if self._is_in_a_named_layer(name)}
        if source.is_strict:
            used = {head, *(keys[part.name] for own in self._shapes for part in self._parts(own))}
            self._unused = unused_tensors(self.name, source.tensors.keys() - used, used)

    def shapes(self) -> Shapes:
        return self._shapes

    def read(self, name: str, start: int, stop: int) -> Tensor:
        name = name.removeprefix(WEIGHTS)
        if self._is_in_a_named_layer(name):  # which may have any shape and type
            values = self._stored[self._parts(name)[0].name][1]()[...].flatten()[start:stop]
            return values.float() if values.is_floating_point() else values
        width = math.prod(self._shapes[name][1:])
        first = start // width
        last = -(-stop // width)
        offset = 0
        rows = []
        for part in self._parts(name):
            count = part.rows or self._shapes[name][0]
            low, high = max(first - offset, 0), min(last - offset, count)
            if low < high:
                stored = self._stored[part.name][1]()
                own = slice(part.first + low, part.first + high)
                rows.append(stored[:, own].T if part.transposed else stored[own])
            offset += count
        return torch.cat(rows).float().flatten()[start - first * width : stop - first * width]

    def _is_in_a_named_layer(self, name: str) -> bool:
        """Return whether a tensor is of the user's code, which is not run here, so that only the files describe it."""
        return any(re.match(rf"blocks\.\d+\.{place}\.", name) for place in self._model.named_layers)

    def _parts(self, name: str) -> list[Part]:
        is_tied = name == "head.weight" and not self._model.untie_embeddings_and_output_weights
        return parts_of(self._family, "embedding.tokens.weight" if is_tied else name, self._model)

    def _check(self, name: str) -> None:
        rows, *rest = self._shapes[name]
        parts = self._parts(name)
        for part in parts:
            expected = [sum(other.rows or rows for other in parts if other.name == part.name), *rest]
            if part.transposed:
                expected.reverse()
            if part.name not in self._stored:
                raise InputError(f"{self.name} lacks {part.name}, which its config.json implies; copy it again")
            if (found := self._stored[part.name][0]) != expected:
                raise InputError(
                    f"{self.name} holds {part.name} of shape {found}, and its config.json implies {expected}; copy the "
                    "model again, or correct config.json"
                )


class UnconvertedModel(HuggingFaceModel):
    """A Hugging Face model under its own names. It is read one slice of one tensor at a time.

    If the files do not plainly hold all its tensors, `transformers` loads it whole, or says what is wrong.
    """

    def __init__(
        self, source: ModelFiles, config: dict[str, Any], zero: ZeroCheckpoint | None, obstacle: str | None
    ) -> None:
        sizes = config_of(config).get_text_config()
        super().__init__(source, {"max_position_embeddings": positions_of(sizes), "vocab_size": sizes.vocab_size})
        self._config = config
        self._zero = zero
        self._obstacle = obstacle
        with torch.device("meta"):
            outline = build_foreign(config, self.labels)
        self._arranged = self._arrangement_of(outline) if source.is_strict and not zero else None
        self.model_source = TransformersSource(_untied(config) if self._has_own_head(outline) else config)
        if source.adapter:
            self._check_ties()

    def describe(self) -> str:
        why = f", as transformers builds it, since the built-in model has no {self._obstacle}" if self._obstacle else ""
        return super().describe() + why

    def shapes(self) -> Shapes:
        if self._arranged:
            return self._arranged.shapes
        return self._zero.shapes() if self._zero else {name: tuple(each.shape) for name, each in self._tensors.items()}

    def read(self, name: str, start: int, stop: int) -> Tensor:
        if self._arranged:
            return self._arranged.read(name.removeprefix(WEIGHTS), start, stop)
        if self._zero:
            return self._zero.read(name, start, stop)
        return self._tensors[name.removeprefix(WEIGHTS)].detach().reshape(-1)[start:stop]

    def close(self) -> None:
        vars(self).pop("_tensors", None)
        if self._arranged:
            self._arranged.close()

    def _check_ties(self) -> None:
        """Refuse an adapter that has changed only some names of a tensor which the model's class always ties."""
        with torch.device("meta"):
            tensors = tensors_of(self.model_source.build(self.model_settings, self.labels))
        first_names: dict[Tensor, str] = {}
        for name, tensor in tensors.items():
            if (first := first_names.setdefault(tensor, name)) != name and self.differ(first, name):
                raise InputError(
                    f"{self.name} changes only one of {first} and {name}, which are tied in a "
                    f"{self._config['model_type']} model, so it can't be merged; use it in peft"
                )

    def _arrangement_of(self, outline: nn.Module) -> Arrangement | None:
        try:
            arranged = Arrangement(outline, self._source.tensors)
        except Exception:  # a converter raises anything for tensors that do not fit it
            return None
        if not arranged.is_complete:
            return None
        self._unused = unused_tensors(self.name, arranged.unused, arranged.shapes)
        return arranged

    @cached_property
    def _tensors(self) -> dict[str, Tensor]:
        if base := self._source.base:
            raise InputError(f"{self.name} does not fit the files of {base.name}; merge it in peft")
        safely = {"use_safetensors": True, "trust_remote_code": False, "output_loading_info": True}
        try:
            model, report = auto_class(self._config, self.labels).from_pretrained(
                self._source.folder, dtype=torch.float32, **safely
            )
        except Exception as error:
            raise InputError(f"transformers can't load {self.name} ({first_line(error)}); check its files") from None
        if missing := sorted(report["missing_keys"]):
            raise InputError(f"{self.name} lacks {missing[0]}, which a language model needs; choose another")
        tensors = tensors_of(model)
        if self._source.is_strict:
            self._unused = unused_tensors(self.name, report["unexpected_keys"], tensors)
        return tensors

    def _has_own_head(self, model: Any) -> bool:
        """Return whether config.json ties the output layer to the embedding although their weights differ."""
        embedding = model.get_input_embeddings().weight
        names = [name for name, each in model.named_parameters(remove_duplicate=False) if each is embedding]
        stored = [shape for shape, _ in self._source.tensors.values() if shape == list(embedding.shape)]
        if len(names) < 2 or len(stored) < 2 or not set(names) <= self.shapes().keys():
            return False
        first, *others = (self.read(WEIGHTS + name, 0, embedding.numel()) for name in names)
        return not all(torch.equal(first, other) for other in others)


class EncoderModel(HuggingFaceModel):
    """A model like BERT: its backbone and, if it was saved as a classifier, that head with its labels."""

    def __init__(self, source: ModelFiles, config: dict[str, Any]) -> None:
        self.model_source = TransformersSource(config)
        with torch.device("meta"):
            outline: Any = build_foreign(config, source.labels)
        sizes = {"max_position_embeddings": usable_positions(outline), "vocab_size": config["vocab_size"]}
        super().__init__(source, sizes)
        self._arranged = Arrangement(outline, source.tensors)
        prefix = f"{outline.base_model_prefix}."
        backbone = {name: shape for name, shape in self._arranged.shapes.items() if name.startswith(prefix)}
        wanted = self._arranged.shapes if self.labels else backbone
        found = self._arranged.found
        for name, shape in wanted.items():
            if found.get(name) != shape and (name in found or self.labels or ".pooler." not in name):
                raise InputError(
                    f"{self.name} lacks {name} of shape {list(shape)}, which its config.json implies; copy it again"
                )
        self._shapes = {name: shape for name, shape in wanted.items() if name in found}
        self._unused = unused_tensors(self.name, self._arranged.unused, list(backbone))

    def shapes(self) -> Shapes:
        return self._shapes

    def read(self, name: str, start: int, stop: int) -> Tensor:
        return self._arranged.read(name.removeprefix(WEIGHTS), start, stop)

    def close(self) -> None:
        self._arranged.close()


def _untied(config: dict[str, Any]) -> dict[str, Any]:
    inner = {"text_config": _untied(config["text_config"])} if config.get("text_config") else {}
    return config | inner | {"tie_word_embeddings": False}
