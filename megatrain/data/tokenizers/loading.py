"""Loads the tokenizer that the flags name, or the one that is recorded beside an indexed dataset."""

import base64
import json
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from megatrain.config.settings import TokenizerSettings
from megatrain.data.text.indexed import pair_of
from megatrain.data.text.sharded import listing_of
from megatrain.data.tokenizers.adding import has_only_gained
from megatrain.data.tokenizers.kinds import (
    KINDS,
    USUAL_END_TOKENS,
    ByteTokenizer,
    CharTokenizer,
    HuggingFaceTokenizer,
    SentencePieceTokenizer,
    Tokenizer,
)
from megatrain.errors import InputError, import_hf
from megatrain.storage.caches import BoundedCache
from megatrain.storage.copies import local_copy
from megatrain.storage.paths import is_file, path_of
from megatrain.utils.files import check_format_version, file_digest, write_json

_KINDS = "give char, byte, a SentencePiece .model file, or a Hugging Face name or folder"
_TOKENIZER_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".tiktoken")

FORMAT_VERSION = 2  # version 1 is PREFIX.characters.json, which only a char tokenizer had


def choose_tokenizer(
    settings: TokenizerSettings, stored: Tokenizer | None, characters: Callable[[], str]
) -> Tokenizer | None:
    """Return the tokenizer for weights trained with `stored`. The flags may omit it, but not change its ids.

    It is yet to get their special tokens and their chat template.
    """
    if stored is None:
        return open_tokenizer(settings, characters)
    if settings.tokenizer == "char" and (isinstance(stored, CharTokenizer) or _was_char(stored)):
        return stored
    named = open_tokenizer(settings, str)
    if named is None or has_only_gained(stored, named):
        return stored
    sizes = f"it has {named.vocab_size:,} tokens, not {stored.vocab_size:,}"
    if difference := named.difference_from(stored) if named.vocab_size == stored.vocab_size else sizes:
        raise InputError(
            f"the tokenizer {settings.tokenizer or settings.vocab_file} is not the {stored.kind} tokenizer that the "
            f"checkpoint was trained with ({difference}); leave the flag out to use the checkpoint's, or start a "
            "new run"
        )
    return stored if stored.chat_template and not isinstance(named, HuggingFaceTokenizer) else named


def _was_char(tokenizer: Tokenizer) -> bool:
    added = tokenizer.added_tokens if isinstance(tokenizer, HuggingFaceTokenizer) else {}
    return bool(added) and all(id in added or len(piece or "") == 1 for id, piece in enumerate(tokenizer.pieces()))


def open_tokenizer(settings: TokenizerSettings, characters: Callable[[], str]) -> Tokenizer | None:
    """Return the tokenizer that the flags name, if any. `characters` scans the data, and is called only for `char`."""
    name = settings.tokenizer
    if settings.vocab_file or settings.merge_file:
        if name or not (settings.vocab_file and settings.merge_file):
            raise InputError("give --vocab-file together with --merge-file, or --tokenizer alone")
        return _gpt2(_existing(settings.vocab_file, "--vocab-file"), _existing(settings.merge_file, "--merge-file"))
    if name is None:
        return None
    if name == "byte":
        return ByteTokenizer()
    if name == "char":
        return CharTokenizer(characters())
    if name.endswith(".json"):
        return _tokenizer_json(_existing(name, "--tokenizer"))
    if name.endswith(".model") or is_file(path_of(name)):
        return _sentencepiece(_existing(name, "--tokenizer"))
    return _pretrained(name)


def _existing(name: str, flag: str) -> Path:
    path = path_of(name)
    if not is_file(path):
        raise InputError(f"{flag} {name} is not a file; check the path")
    return local_copy(path)


def _sentencepiece(path: Path) -> Tokenizer:
    try:
        return SentencePieceTokenizer(path.read_bytes())
    except (OSError, RuntimeError, ValueError):
        raise InputError(f"--tokenizer {path} is not a whole SentencePiece model; {_KINDS}") from None


def _gpt2(vocabulary: Path, merges: Path) -> Tokenizer:
    tokenizers = import_hf("tokenizers")
    try:
        backend = tokenizers.Tokenizer(tokenizers.models.BPE.from_file(str(vocabulary), str(merges)))
    except Exception as error:  # tokenizers raises nothing narrower
        raise InputError(f"{vocabulary} and {merges} are not a GPT-2 tokenizer ({error}); check both files") from None
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return HuggingFaceTokenizer(backend, backend.token_to_id("<|endoftext|>"))


def _tokenizer_json(path: Path) -> Tokenizer:
    tokenizers = import_hf("tokenizers")
    try:
        backend = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:
        raise InputError(f"--tokenizer {path} is not a tokenizer.json ({error}); {_KINDS}") from None
    ends = (backend.token_to_id(token) for token in USUAL_END_TOKENS)
    return HuggingFaceTokenizer(backend, next((id for id in ends if id is not None), None))


def _pretrained(name: str) -> Tokenizer:
    folder = local_copy(path_of(name), lambda file: file.suffix in _TOKENIZER_SUFFIXES)
    if not folder.is_dir() and not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise InputError(f"--tokenizer {name} does not exist; {_KINDS}")
    transformers = import_hf("transformers")
    try:
        source = folder if folder.is_dir() else name
        is_own = (folder / "modeling_megatrain.py").exists()  # whose model_type AutoTokenizer would warn of
        kind = transformers.PreTrainedTokenizerFast if is_own else transformers.AutoTokenizer
        pretrained = kind.from_pretrained(source, trust_remote_code=False)
        named = pretrained.special_tokens_map | {"chat_template": pretrained.chat_template}
        details = {name: value for name, value in named.items() if value is not None and name != "eos_token"}
        stops = _models_stops(transformers, source)
        return HuggingFaceTokenizer(pretrained.backend_tokenizer, pretrained.eos_token_id, details, stops)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"--tokenizer {name} did not load from Hugging Face ({reason}); {_KINDS}") from None


def _models_stops(transformers: Any, source: str | Path) -> list[int]:
    """Return the ids at which the model beside a tokenizer stops, as `transformers` finds them."""
    for name in ["generation_config.json", "config.json"]:
        with suppress(OSError):  # there is no such file
            if file := transformers.utils.cached_file(source, name):
                ids = json.loads(Path(file).read_bytes()).get("eos_token_id")
                return [ids] if isinstance(ids, int) else list(ids or [])
    return []


def record_path(prefix: Path) -> Path:
    return path_of(f"{prefix}.tokenizer.json")


def _index_digest(prefix: Path, cache: BoundedCache | None = None) -> str:
    index = pair_of(prefix)[1]
    return file_digest(local_copy(index if is_file(index) else listing_of(prefix), cache=cache))


def record_tokenizer(prefix: Path, tokenizer: Tokenizer) -> None:
    record = {
        "format_version": FORMAT_VERSION,
        "index_sha256": _index_digest(prefix),
        "kind": tokenizer.kind,
        "content": base64.b64encode(tokenizer.content()).decode(),
    }
    write_json(record_path(prefix), record)
    path_of(f"{prefix}.characters.json").unlink(missing_ok=True)


def recorded_tokenizer(prefix: Path, cache: BoundedCache | None = None) -> Tokenizer | None:
    """Return the tokenizer that `preprocess` recorded, or None if another program has made or replaced the dataset.

    A remote index is downloaded into `cache`, to check that the record is of it.
    """
    path = record_path(prefix)
    first_version = path_of(f"{prefix}.characters.json")
    try:
        if not is_file(path):
            return CharTokenizer.from_content(first_version.read_bytes()) if first_version.exists() else None
        record = json.loads(path.read_bytes())
        check_format_version(path, record["format_version"], FORMAT_VERSION)
        if record["index_sha256"] != _index_digest(prefix, cache):
            return None
        return KINDS[record["kind"]].from_content(base64.b64decode(record["content"]))
    except InputError:
        raise
    except Exception as error:  # tokenizers raises nothing narrower
        raise InputError(
            f"the tokenizer that is recorded beside {prefix} does not open ({error}); copy all the dataset's files "
            "again, or rebuild it with `preprocess`"
        ) from None
