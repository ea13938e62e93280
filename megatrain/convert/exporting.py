"""Writes a model and its tokenizer as a folder that `transformers` loads."""

import json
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
from megatrain.convert.families.table import config_of, family_to_export, parts_of
from megatrain.convert.loading import model_of
from megatrain.data.chats.transcripts import Transcriber
from megatrain.data.tokenizers.kinds import ByteTokenizer, CharTokenizer, HuggingFaceTokenizer, Tokenizer
from megatrain.errors import InputError, import_hf
from megatrain.models.transformer import built_in_model
from megatrain.utils.files import file_sized, write_json

FILE_BYTES = 2**32  # also bounds the memory that an export takes

_END = "<|endoftext|>"
_SPACE = "\u2581"  # SentencePiece's mark for a space
_NEVER = -1e6  # a score at which a unigram model does not choose a piece
_PROBE = " It's 12345  o'clock,\tCAF\u00c9 cafe\u0301 \ufb01ne \u4e2d\u6587!\r\n\n  x = f(y); "


def export(model: StoredModel, tokenizer: Tokenizer | None, folder: Path) -> str:
    """Write the model into an empty folder, in fp32, and return the name of the class that loads it."""
    if not model.is_built_in and not model.transformers_config:
        raise InputError(f"{model.name} holds a model of your own; use megatrain.load_model")
    settings = stored_model_settings(model.settings)
    config: dict[str, Any] = config_of(settings, model.name) if model.is_built_in else {}
    special: dict[str, Any] = dict.fromkeys(["bos_token_id", "eos_token_id"] if model.is_built_in else [])
    ends: list[int] = []  # the ids that end a chat's turn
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
        architecture = _export_unconverted(model_of(model), special, ends, rows, folder)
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
    named = _converted_tensors(model, replace(settings, vocab_size=rows))
    for number, tensors in enumerate(map(dict, file_sized(named, lambda pair: pair[1].nbytes, FILE_BYTES)), 1):
        path = folder / f"model-{number:05d}.safetensors"
        save_file(tensors, path, metadata={"format": "pt"})
        path.chmod(folder.stat().st_mode & 0o666)
        places |= dict.fromkeys(tensors, path.name)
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


def _export_unconverted(model: Any, special: dict[str, Any], ends: list[int], rows: int, folder: Path) -> str:
    if rows > model.config.get_text_config().vocab_size:
        model.resize_token_embeddings(rows, mean_resizing=False)
    model.config.update(special | {"use_cache": True})
    if model.can_generate():
        model.generation_config.use_cache = True
        model.generation_config.eos_token_id = ends or model.generation_config.eos_token_id
    model.save_pretrained(folder)
    return type(model).__name__


def _converted_tensors(model: StoredModel, settings: ModelSettings) -> Iterator[tuple[str, Tensor]]:
    family = family_to_export(settings, model.name)
    stored = model.shapes()
    with torch.device("meta"):
        wanted = tensors_of(built_in_model(family.exported_settings(settings), model.labels))
    for name, like in wanted.items():
        if name == "head.weight" and not settings.untie_embeddings_and_output_weights:
            continue
        values = torch.zeros(like.shape)  # zeros stay for biases that we lack, and a classifier's padding row
        if name in stored:
            values.view(-1)[: math.prod(stored[name])] = model.read(WEIGHTS + name, 0, math.prod(stored[name]))
        parts = parts_of(family, name, settings)
        for part, rows in zip(parts, values.split([part.rows or len(values) for part in parts]), strict=True):
            yield part.name, (rows.T if part.transposed else rows).clone(memory_format=torch.contiguous_format)
    yield from ((name, torch.zeros(shape)) for name, shape in family.zero_tensors(settings).items())


def as_transformers_tokenizer(tokenizer: Tokenizer, for_classifier: bool = False, prepend_bos: bool = True) -> Any:
    """Rebuild any of our tokenizers as one of `transformers` that gives the same ids.

    A classifier's tokenizer begins and ends each text as training did, and has a token of its own for padding.
    """
    hf = import_hf("tokenizers")
    details = {}
    if isinstance(tokenizer, HuggingFaceTokenizer):
        backend = hf.Tokenizer.from_str(json.dumps(json.loads(tokenizer.content())["tokenizer"]))
        details = tokenizer.details
    elif isinstance(tokenizer, CharTokenizer):
        # The unknown token is not in the vocabulary, so a character that it lacks raises, and is not deleted.
        pieces = [*tokenizer.characters, _END, *tokenizer.added]
        backend = hf.Tokenizer(hf.models.BPE(_numbered(pieces), [], unk_token="<unknown character>"))
        backend.decoder = hf.decoders.Fuse()
    elif isinstance(tokenizer, ByteTokenizer):
        pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), _END]
        backend = hf.Tokenizer(hf.models.BPE(_numbered(pieces), [], byte_fallback=True))
        backend.decoder = hf.decoders.Sequence([hf.decoders.ByteFallback(), hf.decoders.Fuse()])
    else:
        backend = _from_sentencepiece(hf, tokenizer.content())
    end = None if tokenizer.eod is None else backend.id_to_token(tokenizer.eod)
    if not any(token.special for token in backend.get_added_tokens_decoder().values()):
        details = details | {"split_special_tokens": True}  # training read the end token's spelling as plain text
    if for_classifier:
        last = {"id": "end", "ids": [tokenizer.eod or 0], "tokens": [backend.id_to_token(tokenizer.eod or 0)]}
        opening = list(tokenizer.opening) if prepend_bos else []
        first = {"id": "start", "ids": opening, "tokens": [backend.id_to_token(id) for id in opening]}
        backend.post_processor = hf.processors.TemplateProcessing("start $A end", "start $A end $B end", [first, last])
        details = details | {"pad_token": "<|padding|>"}
    return import_hf("transformers").PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=end, **details)


def loads_unchanged(converted: Any, folder: Path) -> bool:
    """Return whether AutoTokenizer encodes as the tokenizer that was saved in the folder does.

    For some values of `model_type` it takes only the vocabulary from the files, and brings rules of its own.
    """
    ids = range(0, len(converted), max(1, len(converted) // 500))
    texts = [converted.decode(list(ids)), _PROBE, *_PROBE]
    try:
        loaded = import_hf("transformers").AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception:  # another class raises whatever it likes at a vocabulary that is not of its kind
        return False
    return all(_ids_or_none(loaded, text) == _ids_or_none(converted, text) for text in texts)


def _ids_or_none(tokenizer: Any, text: str) -> list[int] | None:
    try:
        return tokenizer.encode(text, verbose=False)
    except Exception:  # tokenizers raises nothing narrower, for a character that it lacks
        return None


def _numbered(pieces: list[str]) -> dict[str, int]:
    return {piece: id for id, piece in enumerate(pieces)}


def _from_sentencepiece(hf: Any, content: bytes) -> Any:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    model = ModelProto.FromString(content)
    training = model.trainer_spec
    normalising = model.normalizer_spec
    if training.treat_whitespace_as_suffix or not normalising.escape_whitespaces:
        raise InputError("only SentencePiece models that mark spaces before words export; use megatrain.load_model")
    symbols = [piece.piece for piece in model.pieces if piece.type == piece.USER_DEFINED]
    if training.model_type == training.UNIGRAM:
        scored = [
            (piece.piece, piece.score if piece.type in (piece.NORMAL, piece.USER_DEFINED) else _NEVER)
            for piece in model.pieces
        ]
        backend = hf.Tokenizer(hf.models.Unigram(scored, training.unk_id, training.byte_fallback))
    elif training.model_type == training.BPE:
        # SentencePiece stores no merges: it joins the neighbours that make the piece with the best score.
        ids = _numbered([piece.piece for piece in model.pieces])
        ranked = sorted((piece for piece in model.pieces if piece.type == piece.NORMAL), key=lambda piece: -piece.score)
        halves = ((piece.piece[:cut], piece.piece[cut:]) for piece in ranked for cut in range(1, len(piece.piece)))
        merges = [(left, right) for left, right in halves if left in ids and right in ids]
        unknown = model.pieces[training.unk_id].piece
        options = {"fuse_unk": True, "byte_fallback": training.byte_fallback, "ignore_merges": bool(symbols)}
        backend = hf.Tokenizer(hf.models.BPE(ids, merges, unk_token=unknown, **options))
    else:
        raise InputError("only unigram and BPE SentencePiece models can be exported; use megatrain.load_model")
    if symbols:  # as added tokens, they would gain the mark of a text's start
        longest_first = "|".join(map(re.escape, sorted(symbols, key=len, reverse=True)))
        backend.pre_tokenizer = hf.pre_tokenizers.Split(hf.Regex(longest_first), "isolated")

    steps = []
    undoing = [hf.decoders.Replace(_SPACE, " "), hf.decoders.ByteFallback(), hf.decoders.Fuse()]
    if normalising.precompiled_charsmap:
        steps.append(hf.normalizers.Precompiled(normalising.precompiled_charsmap))
    if normalising.remove_extra_whitespaces:
        steps += [hf.normalizers.Replace(hf.Regex(" {2,}"), " "), hf.normalizers.Replace(hf.Regex(r"\A | \z"), "")]
    if normalising.add_dummy_prefix:
        steps.append(hf.normalizers.Prepend(_SPACE))
        undoing.append(hf.decoders.Strip(" ", left=1))
    backend.normalizer = hf.normalizers.Sequence([*steps, hf.normalizers.Replace(" ", _SPACE)])
    backend.decoder = hf.decoders.Sequence(undoing)
    return backend
