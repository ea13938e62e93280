"""Writes a model as a folder that `transformers` loads."""

import math
import re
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
from megatrain.convert.families import config_of, family_to_export, parts_of
from megatrain.convert.loading import model_of
from megatrain.convert.tokenizers import as_transformers_tokenizer, loads_unchanged
from megatrain.data.chats.transcripts import Transcriber
from megatrain.data.tokenizers.kinds import Tokenizer
from megatrain.errors import InputError
from megatrain.models.classifier import built_in_model
from megatrain.utils.files import file_sized, write_json

FILE_BYTES = 2**32  # also bounds the memory that an export takes


def export(model: StoredModel, tokenizer: Tokenizer | None, folder: Path) -> str:
    """Fill an empty folder, with weights in fp32. Returns the name of the class that loads it."""
    if not model.is_built_in and not model.transformers_config:
        raise InputError(f"{model.name} holds a model of your own; use megatrain.load_model")
    settings = stored_model_settings(model.settings)
    config: dict[str, Any] = config_of(settings, model.name) if model.is_built_in else {}
    special: dict[str, Any] = dict.fromkeys(["bos_token_id", "eos_token_id"] if model.is_built_in else [])
    ends: list[int] = []  # of a chat's turn
    converted = None
    if tokenizer is not None:
        converted = as_transformers_tokenizer(tokenizer, bool(model.labels), model.settings.get("prepend_bos", True))
        converted.save_pretrained(folder)
        special |= {"bos_token_id": converted.bos_token_id, "eos_token_id": tokenizer.eod}
        if not model.labels and (stops := Transcriber(tokenizer).stops) != [tokenizer.eod]:
            ends = stops
        if model.labels:
            special["pad_token_id"] = converted.pad_token_id
    rows = max(settings.vocab_size, (special.get("pad_token_id") or 0) + 1)
    if not model.is_built_in:
        architecture = _export_as_it_is(model_of(model), special, ends, rows, folder)
        _check_tokenizer(converted, folder)
        return architecture

    write_json(folder / "config.json", config)
    fallback = family_to_export(settings, model.name).tokenizer_fallback(settings)
    if fallback and converted is not None and not loads_unchanged(converted, folder):
        settings = fallback
        config = config_of(settings, model.name)

    if labels := model.labels:
        prefix = re.sub("LMHeadModel|ForCausalLM", "", config["architectures"][0])
        config |= {"architectures": [f"{prefix}ForSequenceClassification"], "vocab_size": rows}
        config |= {"id2label": dict(enumerate(labels)), "label2id": {label: n for n, label in enumerate(labels)}}
    write_json(folder / "config.json", config | special)
    _check_tokenizer(converted, folder)
    if ends:
        write_json(folder / "generation_config.json", special | {"eos_token_id": ends})

    places: dict[str, str] = {}
    named = _their_tensors(model, replace(settings, vocab_size=rows))
    for number, tensors in enumerate(map(dict, file_sized(named, lambda pair: pair[1].nbytes, FILE_BYTES)), 1):
        save_file(tensors, folder / f"model-{number:05d}.safetensors", metadata={"format": "pt"})
        (folder / f"model-{number:05d}.safetensors").chmod(folder.stat().st_mode & 0o666)
        places |= dict.fromkeys(tensors, f"model-{number:05d}.safetensors")
    if len(files := set(places.values())) == 1:
        (folder / files.pop()).rename(folder / "model.safetensors")
    else:
        write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": places})
    return config["architectures"][0]


def _check_tokenizer(converted: Any, folder: Path) -> None:
    if converted is not None and not loads_unchanged(converted, folder):
        raise InputError(
            "for this kind of model, AutoTokenizer would use rules of its own and give other ids than the tokenizer "
            "of training; use megatrain.load_model"
        )


def _export_as_it_is(model: Any, special: dict[str, Any], ends: list[int], rows: int, folder: Path) -> str:
    if rows > model.config.get_text_config().vocab_size:
        model.resize_token_embeddings(rows, mean_resizing=False)
    model.config.update(special | {"use_cache": True})
    if model.can_generate():
        model.generation_config.use_cache = True
        model.generation_config.eos_token_id = ends or model.generation_config.eos_token_id
    model.save_pretrained(folder)
    return type(model).__name__


def _their_tensors(model: StoredModel, settings: ModelSettings) -> Iterator[tuple[str, Tensor]]:
    family = family_to_export(settings, model.name)
    stored = model.shapes()
    with torch.device("meta"):
        wanted = tensors_of(built_in_model(family.exported_settings(settings), model.labels))
    for name, like in wanted.items():
        if name == "head.weight" and not settings.untie_embeddings_and_output_weights:
            continue
        values = torch.zeros(like.shape)  # for what we lack: their further biases, and a classifier's row for padding
        if name in stored:
            values.view(-1)[: math.prod(stored[name])] = model.read(WEIGHTS + name, 0, math.prod(stored[name]))
        parts = parts_of(family, name, settings)
        for part, rows in zip(parts, values.split([part.rows or len(values) for part in parts]), strict=True):
            yield part.name, (rows.T if part.transposed else rows).clone(memory_format=torch.contiguous_format)
    yield from ((name, torch.zeros(shape)) for name, shape in family.zero_tensors(settings).items())
