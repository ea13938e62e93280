"""Reads a Hugging Face model as the built-in one, a run of one tensor at a time. No code of its repository runs."""

import math
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from megatrain.checkpoint.finding import find_weights
from megatrain.checkpoint.stored_model import Shapes, StoredModel
from megatrain.config.settings import TokenizerSettings
from megatrain.contracts import WEIGHTS, tensors_of
from megatrain.convert.families import SUPPORTED, Part, parts_of, settings_of
from megatrain.data.tokenizer import Tokenizer, import_hf
from megatrain.data.tokenizer_choice import open_tokenizer
from megatrain.distributed import Ranks
from megatrain.errors import InputError
from megatrain.models.transformer import Transformer

_LONGEST_DEFAULT_SEQUENCE = 1024


def open_weights(name: str, flag: str, ranks: Ranks) -> tuple[StoredModel, dict[Path, str]]:
    """A run, a checkpoint, or a Hugging Face name or folder; and the damaged checkpoints that were passed over."""
    if ranks.share(_is_hugging_faces(name)):
        with ranks.together():
            model = HuggingFaceModel(name, flag)
        return model, {}
    found = find_weights(name, flag, ranks)
    return found.checkpoint, found.damaged


def _is_hugging_faces(name: str) -> bool:
    path = Path(name).expanduser()
    if path.is_dir():
        return (path / "config.json").is_file() and b'"model_type"' in (path / "config.json").read_bytes()
    # A mistyped runs/NAME is not sent to the hub.
    return re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) is not None and not Path(path.parts[0]).exists()


class HuggingFaceModel(StoredModel):
    is_built_in, labels = True, None

    def __init__(self, name: str, flag: str) -> None:
        self.name = name
        self._open_files: dict[Path, Any] = {}
        self._folder, config = _fetch(name, flag)
        if config["model_type"] not in SUPPORTED:
            raise InputError(f"{flag} {name} is a {config['model_type']} model; give one of {', '.join(SUPPORTED)}")
        self._model = settings_of(config, name)
        length = min(self._model.max_position_embeddings, _LONGEST_DEFAULT_SEQUENCE)
        self.settings = asdict(self._model) | {"seq_length": length}
        with torch.device("meta"):
            self._shapes = {name: tuple(tensor.shape) for name, tensor in tensors_of(Transformer(self._model)).items()}

        self._places: dict[str, tuple[Path, str]] = {}
        for path in sorted(self._folder.glob("model*.safetensors")):
            for key in self._file(path).keys():  # noqa: SIM118 (it is not a dictionary)
                # A file saved from the bare backbone lacks the first part of each name.
                self._places |= dict.fromkeys([key, f"transformer.{key}", f"model.{key}"], (path, key))
        if not self._places:
            raise InputError(f"{flag} {name} has no model.safetensors; save it again with save_pretrained")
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
                stored = self._slice(part)
                rows.append(stored[:, low:high].T if part.transposed else stored[low:high])
            offset += count
        return torch.cat(rows).float().flatten()[start - first * width : stop - first * width]

    def tokenizer(self) -> Tokenizer | None:
        folder = Path(self.name).expanduser()
        if folder.is_dir() and not any(any(folder.glob(pattern)) for pattern in ["tokenizer*", "vocab.json"]):
            return None
        return open_tokenizer(TokenizerSettings(tokenizer=self.name), str)

    def close(self) -> None:
        self._open_files.clear()

    def _parts(self, name: str) -> list[Part]:
        is_tied = name == "head.weight" and not self._model.untie_embeddings_and_output_weights
        return parts_of("embedding.tokens.weight" if is_tied else name, self._model)

    def _check(self, name: str) -> None:
        rows, *rest = self._shapes[name]
        for part in self._parts(name):
            expected = [part.rows or rows, *rest][:: -1 if part.transposed else 1]
            if part.name not in self._places or self._slice(part).get_shape() != expected:
                raise InputError(
                    f"{self.name} lacks {part.name} of shape {expected}, which its config.json implies; copy it again"
                )

    def _slice(self, part: Part) -> Any:
        path, key = self._places[part.name]
        return self._file(path).get_slice(key)

    def _file(self, path: Path) -> Any:
        if path not in self._open_files:
            try:
                self._open_files[path] = safe_open(path, framework="pt")
            except (OSError, SafetensorError) as error:
                raise InputError(f"{path} is damaged ({error}); copy it again") from None
        return self._open_files[path]


def _fetch(name: str, flag: str) -> tuple[Path, dict[str, Any]]:
    """The folder of the weights, and the configuration. Weights that can't be used are not downloaded."""
    transformers, folder = import_hf("transformers"), Path(name).expanduser()
    try:
        config = transformers.AutoConfig.from_pretrained(folder if folder.is_dir() else name, trust_remote_code=False)
        if not folder.is_dir() and config.model_type in SUPPORTED:
            folder = Path(import_hf("huggingface_hub").snapshot_download(name, allow_patterns="model*.safetensors"))
    except Exception as error:  # the hub's client and transformers raise many kinds
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{flag} {name} is not a run, and did not load from Hugging Face ({reason}); check the path or name"
        ) from None
    return folder, config.to_dict()
