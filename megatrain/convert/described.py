"""Pretrained weights that `plan` knows without having them: by a config.json, or not at all."""

from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from megatrain.checkpoint.stored_model import Shapes, StoredModel
from megatrain.config.settings import TokenizerSettings
from megatrain.contracts import tensors_of
from megatrain.convert.adapters.writing import is_adapter
from megatrain.convert.families.registry import family_of, language_part, obstacle_to_import
from megatrain.convert.fetching import fetch
from megatrain.convert.imported import LONGEST_DEFAULT_SEQUENCE, has_tokenizer
from megatrain.convert.loading import is_on_the_hub, names_hugging_face
from megatrain.convert.weight_files import has_safetensors
from megatrain.convert.zero_checkpoints import find_tag
from megatrain.data.tokenizers.kinds import Tokenizer
from megatrain.data.tokenizers.loading import open_tokenizer
from megatrain.errors import InputError, import_hf
from megatrain.models.foreign import positions_of
from megatrain.models.model_source import BuiltInSource, TransformersSource
from megatrain.models.transformer import Transformer
from megatrain.storage.paths import path_of


class DescribedModel(StoredModel):
    """A stored model that has settings and no tensors. With no config, the run's own flags describe it."""

    def __init__(self, name: str, config: dict[str, Any] | None = None, has_tokenizer: bool = False) -> None:
        self.name = self.location = name
        self.settings = {}
        self._has_tokenizer = has_tokenizer
        if config is None:
            return
        family = family_of(text := language_part(config))
        if family and obstacle_to_import(text) is None:
            self.model_source = BuiltInSource()
            self.settings = asdict(family.read_config(text))
        else:
            self.model_source = TransformersSource(config)
            sizes = import_hf("transformers").AutoConfig.for_model(**config).get_text_config()
            self.settings = {"max_position_embeddings": positions_of(sizes), "vocab_size": sizes.vocab_size}
        self.settings["seq_length"] = min(self.settings["max_position_embeddings"], LONGEST_DEFAULT_SEQUENCE)

    def shapes(self) -> Shapes:
        """Return the shapes of a built-in model, which a run needs if it grows the vocabulary."""
        with torch.device("meta"):
            model = Transformer(self.model_settings)
        return {name: tuple(tensor.shape) for name, tensor in tensors_of(model).items()}

    def read(self, name: str, start: int, stop: int) -> Tensor:
        raise InputError(f"{self.name} has no weights; copy them beside its config.json")

    def tokenizer(self) -> Tokenizer | None:
        return open_tokenizer(TokenizerSettings(tokenizer=self.name), str) if self._has_tokenizer else None


def open_description(name: str, flag: str) -> DescribedModel | None:
    """Describe a Hugging Face model whose weights are not on this disk, or return None. No weights are downloaded."""
    folder = path_of(name)
    if not names_hugging_face(name) or has_safetensors(folder) or is_adapter(folder) or find_tag(folder):
        return None
    _, config, _ = fetch(name, flag, None, with_weights=False)
    config.pop("transformers_weights", None)
    return DescribedModel(name, config, is_on_the_hub(name) or has_tokenizer(folder))
