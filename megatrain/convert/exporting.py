"""Writes a model and its tokenizer as a folder that `transformers` loads, a few tensors at a time."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from megatrain.checkpoint.stored_model import StoredModel
from megatrain.config.glm_markers import embedding_rows
from megatrain.config.resolve import stored_model_settings
from megatrain.contracts import WEIGHTS, tensors_of
from megatrain.convert.exported_tokenizer import as_transformers_tokenizer, loads_unchanged, save_tokenizer
from megatrain.convert.families.contract import divided
from megatrain.convert.families.own.family import Own
from megatrain.convert.families.own.sources import exported_sources
from megatrain.convert.families.registry import Target, parts_of, targets_for
from megatrain.convert.fetching import GENERATION
from megatrain.convert.loading import blank_model
from megatrain.convert.published import write_published
from megatrain.data.chats.transcripts import Transcriber
from megatrain.data.tokenizers.kinds import Tokenizer
from megatrain.errors import InputError, import_hf
from megatrain.models.foreign import OWN_CLASSIFIER, architecture_of, config_of, takes_segments
from megatrain.models.transformer import built_in_model
from megatrain.utils.files import file_sized, write_json

FILE_BYTES = 2**31  # also bounds the memory that an export takes

NamedTensors = Iterator[tuple[str, Tensor]]

_OTHER_IDS = (
    "for this kind of model, AutoTokenizer would use rules of its own and give other ids than the tokenizer of "
    "training; use megatrain.load_model"
)


@dataclass(frozen=True)
class _Export:
    model: StoredModel
    folder: Path
    dtype: torch.dtype
    tokenizer: Any  # of transformers, if there is one
    special_ids: dict[str, int | None]

    @property
    def least_rows(self) -> int:
        """The rows that the embedding needs for a classifier's new padding token."""
        return (self.special_ids.get("pad_token_id") or 0) + 1

    def keeps_its_tokenizer(self) -> bool:
        return self.tokenizer is None or loads_unchanged(self.tokenizer, self.folder)

    def values_of(self, name: str, like: Tensor) -> Tensor:
        """Return a stored tensor. Zeros stand for what the model lacks, such as biases or a padding token's row."""
        values = torch.zeros(like.shape, dtype=self.dtype if isinstance(like, nn.Parameter) else like.dtype)
        if (shape := self.model.shapes().get(name)) is not None:
            stored = self.model.read(WEIGHTS + name, 0, math.prod(shape))
            values.view(-1)[: len(stored)] = stored
            if values.dtype == torch.float16 and values.isinf().sum() > stored.isinf().sum():
                raise InputError(f"{name} has values that are too large for fp16; use --dtype bf16")
        return values


def export(model: StoredModel, tokenizer: Tokenizer | None, folder: Path, dtype: torch.dtype = torch.float32) -> str:
    """Write the model into an empty folder, and return the name of the class that loads it."""
    if not model.model_source.is_buildable:
        raise InputError(f"{model.name} holds a model of your own; use megatrain.load_model")
    names = [] if model.is_unconverted else ["bos_token_id", "eos_token_id", "pad_token_id"]
    special_ids: dict[str, int | None] = dict.fromkeys(names)
    converted = None
    if tokenizer is not None:
        converted = tokenizer_for_export(model, tokenizer)
        save_tokenizer(converted, folder)
    if tokenizer is not None and converted is not None and model.model_source.architecture == "decoder":
        special_ids |= {"bos_token_id": converted.bos_token_id, "eos_token_id": tokenizer.eod}
        special_ids |= {"pad_token_id": converted.pad_token_id} if model.labels else {}
    job = _Export(model, folder, dtype, converted, special_ids)
    architecture, tensors = _unconverted(job) if model.is_unconverted else _built_in(job)
    if not model.labels and (generation := _generation_settings(job, tokenizer)):
        write_json(folder / GENERATION, generation)
    _write_shards(tensors, folder)
    return architecture


def tokenizer_for_export(model: StoredModel, tokenizer: Tokenizer) -> Any:
    """Return the tokenizer as `transformers` has it. An encoder's already frames each text as training did."""
    config = model.model_source.transformers_config
    if config is None or architecture_of(config) == "decoder":
        return as_transformers_tokenizer(tokenizer, bool(model.labels), model.settings.get("prepend_bos", True))
    segments = ["token_type_ids"] if takes_segments(config_of(config)) else []
    names = ["input_ids", *segments, "attention_mask"]
    length = model.settings["max_position_embeddings"]
    return as_transformers_tokenizer(tokenizer, model_input_names=names, model_max_length=length)


def _generation_settings(job: _Export, tokenizer: Tokenizer | None) -> dict[str, Any]:
    """Return the original model's settings. It stops at its own tokens, and at the end of a chat's turn."""
    original = job.model.generation or {}
    theirs = original.get("eos_token_id", (job.model.model_source.transformers_config or {}).get("eos_token_id"))
    stops = [*(Transcriber(tokenizer).stops if tokenizer else ()), *(theirs if isinstance(theirs, list) else [theirs])]
    stops = [stop for stop in dict.fromkeys(stops) if stop is not None]
    settings = job.special_ids | original | {"eos_token_id": stops[0] if len(stops) == 1 else stops or None}
    return {name: value for name, value in settings.items() if value is not None}


def _built_in(job: _Export) -> tuple[str, NamedTensors]:
    """Write the config of the first class that is this model, and that keeps its tokenizer as it is."""
    settings = stored_model_settings(job.model.settings)
    settings = replace(settings, vocab_size=settings.vocab_size + max(0, job.least_rows - embedding_rows(settings)))
    for target in targets_for(settings):
        config: dict[str, Any] = target.config | job.special_ids
        config |= dict.fromkeys(["dtype", "torch_dtype"], str(job.dtype).removeprefix("torch."))
        if labels := job.model.labels:
            config |= {"architectures": [_classifier_of(target)], OWN_CLASSIFIER: True}
            config |= {"id2label": dict(enumerate(labels)), "label2id": {label: n for n, label in enumerate(labels)}}
        write_json(job.folder / "config.json", config)
        if isinstance(target.family, Own):
            for name, text in exported_sources(settings).items():
                (job.folder / name).parent.mkdir(exist_ok=True)
                (job.folder / name).write_text(text, encoding="utf-8")
        elif hasattr(import_hf("transformers"), config["architectures"][0]) and job.keeps_its_tokenizer():
            break
    return config["architectures"][0], _converted_tensors(job, target)


def _classifier_of(target: Target) -> str:
    stem = re.sub("LMHeadModel|ForCausalLM", "", target.family.architecture)
    return f"{stem}{'Text' if target.family.model_type.endswith('_text') else ''}ForSequenceClassification"


def _converted_tensors(job: _Export, target: Target) -> NamedTensors:
    with torch.device("meta"):
        wanted = tensors_of(built_in_model(target.settings, job.model.labels))
    for name, like in wanted.items():
        if name == "head.weight" and not target.settings.untie_embeddings_and_output_weights:
            continue
        for part, rows in divided(job.values_of(name, like), parts_of(target.family, name, target.settings)):
            yield part.name, (rows.T if part.transposed else rows).clone(memory_format=torch.contiguous_format)


def _unconverted(job: _Export) -> tuple[str, NamedTensors]:
    with torch.device("meta"):
        outline: Any = blank_model(job.model)
        shapes = {name: tuple(tensor.shape) for name, tensor in tensors_of(outline).items()}
        job.model.check_fits(shapes, "export it with the release of transformers that it was trained with")
        if job.least_rows > outline.config.get_text_config().vocab_size:
            outline.resize_token_embeddings(job.least_rows, mean_resizing=False)
    architecture = type(outline).__name__
    outline.config.update(job.special_ids | {"use_cache": True, "architectures": [architecture], "dtype": job.dtype})
    outline.config.update({OWN_CLASSIFIER: True} if job.model.labels else {})
    outline.config.save_pretrained(job.folder)
    write_published(job.model.published or {}, job.folder)
    if not job.keeps_its_tokenizer():
        raise InputError(_OTHER_IDS)
    return architecture, _original_tensors(job, outline)


def _original_tensors(job: _Export, outline: Any) -> NamedTensors:
    """Yield the tensors as the model's own files have them. `transformers` converts them, a layer at a time."""
    revert = import_hf("transformers.core_model_loading").revert_weight_conversion
    wanted = {name: like for name, like in tensors_of(outline).items() if name not in outline.all_tied_weights_keys}
    for _, names in groupby(wanted, lambda name: re.sub(r"(\.\d+)\..*", r"\1", name)):
        for name, values in revert(outline, {name: job.values_of(name, wanted[name]) for name in names}).items():
            yield name, values.clone(memory_format=torch.contiguous_format)


def _write_shards(tensors: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    places: dict[str, str] = {}
    total = 0
    for number, shard in enumerate(file_sized(tensors, lambda pair: pair[1].nbytes, FILE_BYTES), 1):
        path = folder / f"model-{number:05d}.safetensors"
        save_file(dict(shard), path, metadata={"format": "pt"})
        path.chmod(folder.stat().st_mode & 0o666)
        places |= {name: path.name for name, _ in shard}
        total += sum(values.nbytes for _, values in shard)
        shard.clear()  # before the next is read
    if len(files := set(places.values())) == 1:
        (folder / files.pop()).rename(folder / "model.safetensors")
    else:
        write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": places})
