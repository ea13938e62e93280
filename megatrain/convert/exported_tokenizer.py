"""Rebuilds our tokenizers as ones of `transformers` that give the same ids."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megatrain.data.tokenizers.kinds import ByteTokenizer, CharTokenizer, HuggingFaceTokenizer, Tokenizer
from megatrain.errors import InputError, import_hf
from megatrain.utils.files import write_json
from megatrain.utils.reading import print_note

_SPACE = "\u2581"  # SentencePiece's mark for a space
_NEVER = -1e6  # a score at which a unigram model does not choose a piece
_PROBE = " It's 12345  o'clock,\tCAF\u00c9 cafe\u0301 \ufb01ne \u4e2d\u6587!\r\n\n  x = f(y); "


def as_transformers_tokenizer(
    tokenizer: Tokenizer, for_classifier: bool = False, prepend_bos: bool = True, **options: Any
) -> Any:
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
        backend = hf.Tokenizer(hf.models.BPE(_numbered(tokenizer.pieces()), [], unk_token="<unknown character>"))
        backend.decoder = hf.decoders.Fuse()
    elif isinstance(tokenizer, ByteTokenizer):
        backend = hf.Tokenizer(hf.models.BPE(_numbered(tokenizer.pieces()), [], byte_fallback=True))
        backend.decoder = hf.decoders.Sequence([hf.decoders.ByteFallback(), hf.decoders.Fuse()])
    else:
        backend = _from_sentencepiece(hf, tokenizer.content())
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


def _numbered(pieces: Sequence[str | None]) -> dict[str | None, int]:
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
