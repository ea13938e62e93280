"""Rebuilds our tokenizers as ones of `transformers` that give the same ids."""

import json
from pathlib import Path
from typing import Any

from megatrain.data.tokenizers.converting import backend_of
from megatrain.data.tokenizers.kinds import HuggingFaceTokenizer, Tokenizer
from megatrain.errors import import_hf
from megatrain.utils.files import write_json
from megatrain.utils.reading import print_note

_PROBE = " It's 12345  o'clock,\tCAF\u00c9 cafe\u0301 \ufb01ne \u4e2d\u6587!\r\n\n  x = f(y); "


def as_transformers_tokenizer(
    tokenizer: Tokenizer, for_classifier: bool = False, prepend_bos: bool = True, **options: Any
) -> Any:
    """Rebuild any of our tokenizers as one of `transformers` that gives the same ids.

    A classifier's tokenizer begins and ends each text as training did, and has a token of its own for padding.
    """
    hf = import_hf("tokenizers")
    backend = backend_of(tokenizer)
    details = tokenizer.details if isinstance(tokenizer, HuggingFaceTokenizer) else {}
    end = None if tokenizer.eod is None else backend.id_to_token(tokenizer.eod)
    added = backend.get_added_tokens_decoder()
    is_end_plain = tokenizer.eod not in added  # training read its spelling as text, and transformers makes it special
    has_special_tokens = any(token.special for token in added.values())
    if getattr(tokenizer, "splits_special_tokens", False) or (is_end_plain and not has_special_tokens):
        details = details | {"split_special_tokens": True}
    elif is_end_plain and end:
        print_note(f"the export reads {end!r} in a text as the end token, and training read it as plain text")
    if for_classifier:
        last = {"id": "end", "ids": [tokenizer.eod or 0], "tokens": [backend.id_to_token(tokenizer.eod or 0)]}
        opening = list(tokenizer.opening) if prepend_bos else []
        first = {"id": "start", "ids": opening, "tokens": [backend.id_to_token(id) for id in opening]}
        backend.post_processor = hf.processors.TemplateProcessing("start $A end", "start $A end $B end", [first, last])
        details = details | {"pad_token": "<|padding|>"}
    return import_hf("transformers").PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=end, **details, **options
    )


def save_tokenizer(converted: Any, folder: Path) -> None:
    """Save a tokenizer so that `transformers` 4 reads it too, which has other names and other defaults."""
    converted.save_pretrained(folder)
    path = folder / "tokenizer_config.json"
    config = json.loads(path.read_bytes())
    config |= {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": converted.model_input_names}
    config["clean_up_tokenization_spaces"] = False
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    write_json(path, config)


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
