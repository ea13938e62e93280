"""Writes a built-in language model as a folder that `transformers` loads."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from megatrain.checkpoint.stored_model import StoredModel
from megatrain.config.resolve import stored_model_settings
from megatrain.config.settings import ModelSettings
from megatrain.contracts import WEIGHTS, tensors_of
from megatrain.convert.families import config_of, parts_of
from megatrain.convert.tokenizers import as_transformers_tokenizer
from megatrain.data.tokenizer import Tokenizer
from megatrain.errors import InputError
from megatrain.files import write_json
from megatrain.models.transformer import Transformer

FILE_BYTES = 2**32  # also bounds the memory that an export takes


def export(model: StoredModel, tokenizer: Tokenizer | None, folder: Path) -> str:
    """Fill an empty folder, with weights in fp32. Returns the name of the class that loads it."""
    if not model.is_built_in or model.labels:
        raise InputError(f"{model.name} is not a built-in language model; use megatrain.load_model")
    settings = stored_model_settings(model.settings)
    config: dict[str, Any] = config_of(settings, model.name) | dict.fromkeys(["bos_token_id", "eos_token_id"])
    if tokenizer is not None:
        converted = as_transformers_tokenizer(tokenizer)
        converted.save_pretrained(folder)
        config |= {"bos_token_id": converted.bos_token_id, "eos_token_id": tokenizer.eod}
    write_json(folder / "config.json", config)

    places: dict[str, str] = {}
    for number, tensors in enumerate(_bundles(_their_tensors(model, settings)), 1):
        save_file(tensors, folder / f"model-{number:05d}.safetensors", metadata={"format": "pt"})
        (folder / f"model-{number:05d}.safetensors").chmod(folder.stat().st_mode & 0o666)
        places |= dict.fromkeys(tensors, f"model-{number:05d}.safetensors")
    if len(files := set(places.values())) == 1:
        (folder / files.pop()).rename(folder / "model.safetensors")
    else:
        write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": places})
    return config["architectures"][0]


def _their_tensors(model: StoredModel, settings: ModelSettings) -> Iterator[tuple[str, Tensor]]:
    is_gpt2, stored = not settings.use_rotary_position_embeddings, model.shapes()
    with torch.device("meta"):  # GPT-2 always has biases, so absent ones are written as zeros
        wanted = tensors_of(Transformer(replace(settings, disable_bias_linear=False) if is_gpt2 else settings))
    for name, like in wanted.items():
        if name == "head.weight" and not settings.untie_embeddings_and_output_weights:
            continue
        size = math.prod(like.shape)
        values = (model.read(WEIGHTS + name, 0, size) if name in stored else torch.zeros(size)).view(like.shape)
        parts = parts_of(name, settings)
        for part, rows in zip(parts, values.split([part.rows or len(values) for part in parts]), strict=True):
            yield part.name, (rows.T if part.transposed else rows).clone(memory_format=torch.contiguous_format)


def _bundles(tensors: Iterator[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    bundle: dict[str, Tensor] = {}
    for name, tensor in tensors:
        if bundle and tensor.nbytes + sum(other.nbytes for other in bundle.values()) > FILE_BYTES:
            yield bundle
            bundle = {}
        bundle[name] = tensor
    yield bundle
