"""Reads a Hugging Face model: as the built-in one where that is the same model, and else as it is.

No code of its repository runs.
"""

import json
import math
from collections.abc import Callable
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from megatrain.checkpoint.stored_model import Shapes, StoredModel
from megatrain.config.settings import ModelSettings, TokenizerSettings
from megatrain.contracts import WEIGHTS, tensors_of
from megatrain.convert.families import Part, parts_of, settings_of
from megatrain.convert.zero_checkpoints import ZeroCheckpoint
from megatrain.data.tokenizer import Tokenizer
from megatrain.data.tokenizer_choice import open_tokenizer
from megatrain.errors import InputError, import_hf
from megatrain.models.calling import positions_of
from megatrain.models.transformer import Transformer

_LONGEST_DEFAULT_SEQUENCE = 1024


def open_hugging_face(name: str, flag: str, zero: ZeroCheckpoint | None = None) -> StoredModel:
    """`zero` is a DeepSpeed checkpoint in the folder, as the Trainer leaves one, for lack of safetensors."""
    folder, config = _fetch(name, flag)
    if files := sorted(folder.glob("model*.safetensors")):
        zero = None
    elif zero is None:
        raise InputError(f"{flag} {name} has no model.safetensors; save it again with save_pretrained")
    if settings := settings_of(config):
        return AsBuiltIn(name, settings, _from_zero(zero) if zero else _from_safetensors(files))
    return AsItIs(name, folder, config, zero)


class _HuggingFaceModel(StoredModel):
    def __init__(self, name: str, settings: dict[str, Any]) -> None:
        path = Path(name).expanduser()
        self.name, self.location = name, str(path.resolve()) if path.is_dir() else name
        self.settings = settings | {"seq_length": min(settings["max_position_embeddings"], _LONGEST_DEFAULT_SEQUENCE)}

    def tokenizer(self) -> Tokenizer | None:
        folder = Path(self.location)
        if folder.is_absolute() and not any(any(folder.glob(pattern)) for pattern in ["tokenizer*", "vocab.json"]):
            return None
        return open_tokenizer(TokenizerSettings(tokenizer=self.location), str)


Theirs = dict[str, tuple[list[int], Callable[[], Any]]]  # each tensor's shape, and what opens it for slicing


class AsBuiltIn(_HuggingFaceModel):
    """It is read a run of one tensor at a time."""

    is_built_in = True

    def __init__(self, name: str, settings: ModelSettings, theirs: Theirs) -> None:
        super().__init__(name, asdict(settings))
        # A file saved from the bare backbone lacks the first part of each name.
        self._theirs = {start + key: theirs[key] for start in ["transformer.", "model.", ""] for key in theirs}
        self._model = settings
        with torch.device("meta"):
            self._shapes = {name: tuple(tensor.shape) for name, tensor in tensors_of(Transformer(settings)).items()}
        for own in self._shapes:
            self._check(own)

    def shapes(self) -> Shapes:
        return self._shapes

    def read(self, name: str, start: int, stop: int) -> Tensor:
        name = name.removeprefix(WEIGHTS)
        width = math.prod(self._shapes[name][1:])
        first, last, offset, rows = start // width, -(-stop // width), 0, []
        for part in self._parts(name):
            count = part.rows or self._shapes[name][0]
            low, high = max(first - offset, 0), min(last - offset, count)
            if low < high:
                stored = self._theirs[part.name][1]()
                rows.append(stored[:, low:high].T if part.transposed else stored[low:high])
            offset += count
        return torch.cat(rows).float().flatten()[start - first * width : stop - first * width]

    def close(self) -> None:
        """No file stays open between reads."""

    def _parts(self, name: str) -> list[Part]:
        is_tied = name == "head.weight" and not self._model.untie_embeddings_and_output_weights
        return parts_of("embedding.tokens.weight" if is_tied else name, self._model)

    def _check(self, name: str) -> None:
        rows, *rest = self._shapes[name]
        for part in self._parts(name):
            expected = [part.rows or rows, *rest][:: -1 if part.transposed else 1]
            if part.name not in self._theirs or self._theirs[part.name][0] != expected:
                raise InputError(
                    f"{self.name} lacks {part.name} of shape {expected}, which its config.json implies; copy it again"
                )


class AsItIs(_HuggingFaceModel):
    """Each rank loads it whole, since `transformers` may rearrange a file's tensors on the way in."""

    def __init__(self, name: str, folder: Path, config: dict[str, Any], zero: ZeroCheckpoint | None) -> None:
        sizes = import_hf("transformers").AutoConfig.for_model(**config).get_text_config()
        positions = positions_of(sizes)
        super().__init__(name, {"max_position_embeddings": positions, "vocab_size": sizes.vocab_size})
        self.transformers_config, self._folder, self._zero = config, folder, zero

    def shapes(self) -> Shapes:
        return (
            self._zero.shapes() if self._zero else {name: tuple(tensor.shape) for name, tensor in self._tensors.items()}
        )

    def read(self, name: str, start: int, stop: int) -> Tensor:
        if self._zero:
            return self._zero.read(name, start, stop)
        return self._tensors[name.removeprefix(WEIGHTS)].detach().reshape(-1)[start:stop]

    def close(self) -> None:
        vars(self).pop("_tensors", None)

    @cached_property
    def _tensors(self) -> dict[str, Tensor]:
        safely = {"use_safetensors": True, "trust_remote_code": False, "output_loading_info": True}
        try:
            loader = import_hf("transformers").AutoModelForCausalLM
            model, report = loader.from_pretrained(self._folder, dtype=torch.float32, **safely)
        except Exception as error:
            raise InputError(f"transformers can't load {self.name} ({_first_line(error)}); check its files") from None
        if missing := sorted(report["missing_keys"]):
            raise InputError(f"{self.name} lacks {missing[0]}, which a causal language model needs; choose another")
        return tensors_of(model)


def _from_safetensors(files: list[Path]) -> Theirs:
    def opener(path: Path, key: str) -> Callable[[], Any]:
        return lambda: safe_open(path, framework="pt").get_slice(key)

    theirs: Theirs = {}
    for path in files:
        try:
            file = safe_open(path, framework="pt")
        except (OSError, SafetensorError) as error:
            raise InputError(f"{path} is damaged ({error}); copy it again") from None
        theirs |= {key: (file.get_slice(key).get_shape(), opener(path, key)) for key in file.keys()}  # noqa: SIM118
    return theirs


def _from_zero(zero: ZeroCheckpoint) -> Theirs:
    def opener(key: str, shape: tuple[int, ...]) -> Callable[[], Any]:
        return lambda: zero.read(key, 0, math.prod(shape)).view(shape)

    return {key: (list(shape), opener(key, shape)) for key, shape in zero.shapes().items()}


def _fetch(name: str, flag: str) -> tuple[Path, dict[str, Any]]:
    """The folder of the weights, and the configuration. Weights that can't be used are not downloaded."""
    transformers, folder = import_hf("transformers"), Path(name).expanduser()
    try:
        config = transformers.AutoConfig.from_pretrained(folder if folder.is_dir() else name, trust_remote_code=False)
        is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(
            config, "is_decoder", False
        )
        is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not is_encoder
        is_usable = is_causal and not config.is_encoder_decoder and not hasattr(config, "quantization_config")
        if is_usable and not folder.is_dir():
            wanted = ["model*.safetensors", "model.safetensors.index.json", "config.json"]
            folder = Path(import_hf("huggingface_hub").snapshot_download(name, allow_patterns=wanted))
    except Exception as error:  # the hub's client and transformers raise many kinds
        raise InputError(
            f"{flag} {name} is not a run, and did not load from Hugging Face ({_first_line(error)}); "
            "check the path or name"
        ) from None
    if not is_usable:
        kind = "quantised" if hasattr(config, "quantization_config") else config.model_type
        raise InputError(f"{flag} {name} is a {kind} model; give a causal language model with plain weights")
    return folder, json.loads(json.dumps(config.to_dict() | {"_name_or_path": ""}))


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
