"""Rebuilds any of our tokenizers as one of `transformers` that gives the same ids."""

import json
from typing import Any

from megatrain.data.tokenizer import ByteTokenizer, CharTokenizer, HuggingFaceTokenizer, Tokenizer
from megatrain.errors import InputError, import_hf

_END = "<|endoftext|>"
_SPACE = "\u2581"  # SentencePiece's


def as_transformers_tokenizer(tokenizer: Tokenizer, for_classifier: bool = False, prepend_bos: bool = True) -> Any:
    """A classifier's begins and ends each text as training did, and has a token of its own for padding."""
    hf, details = import_hf("tokenizers"), {}
    if isinstance(tokenizer, HuggingFaceTokenizer):
        backend = hf.Tokenizer.from_str(json.dumps(json.loads(tokenizer.content())["tokenizer"]))
        details = tokenizer.details
    elif isinstance(tokenizer, CharTokenizer):
        backend = hf.Tokenizer(hf.models.BPE(_numbered([*tokenizer.characters, _END, *tokenizer.added]), []))
        backend.decoder = hf.decoders.Fuse()
    elif isinstance(tokenizer, ByteTokenizer):
        pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), _END]
        backend = hf.Tokenizer(hf.models.BPE(_numbered(pieces), [], byte_fallback=True))
        backend.decoder = hf.decoders.Sequence([hf.decoders.ByteFallback(), hf.decoders.Fuse()])
    else:
        backend = _from_sentencepiece(hf, tokenizer.content())
    end = None if tokenizer.eod is None else backend.id_to_token(tokenizer.eod)
    if for_classifier:
        last = {"id": "end", "ids": [tokenizer.eod or 0], "tokens": [backend.id_to_token(tokenizer.eod or 0)]}
        opening = list(tokenizer.opening) if prepend_bos else []
        first = {"id": "start", "ids": opening, "tokens": [backend.id_to_token(id) for id in opening]}
        backend.post_processor = hf.processors.TemplateProcessing("start $A end", "start $A end $B end", [first, last])
        details = details | {"pad_token": "<|padding|>"}
    return import_hf("transformers").PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=end, **details)


def _numbered(pieces: list[str]) -> dict[str, int]:
    return {piece: id for id, piece in enumerate(pieces)}


def _from_sentencepiece(hf: Any, content: bytes) -> Any:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    model = ModelProto.FromString(content)
    training, normalising = model.trainer_spec, model.normalizer_spec
    if training.model_type == training.UNIGRAM:
        scored = [(piece.piece, piece.score) for piece in model.pieces]
        backend = hf.Tokenizer(hf.models.Unigram(scored, training.unk_id, training.byte_fallback))
    elif training.model_type == training.BPE:
        # SentencePiece stores no merges: it joins the neighbours that make the piece with the best score.
        ids = _numbered([piece.piece for piece in model.pieces])
        ranked = sorted((piece for piece in model.pieces if piece.type == piece.NORMAL), key=lambda piece: -piece.score)
        halves = ((piece.piece[:cut], piece.piece[cut:]) for piece in ranked for cut in range(1, len(piece.piece)))
        merges = [(left, right) for left, right in halves if left in ids and right in ids]
        unknown = model.pieces[training.unk_id].piece
        backend = hf.Tokenizer(
            hf.models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=training.byte_fallback)
        )
    else:
        raise InputError("only unigram and BPE SentencePiece models can be exported; use megatrain.load_model")
    backend.add_tokens([piece.piece for piece in model.pieces if piece.type == piece.USER_DEFINED])

    steps, undoing = [], [hf.decoders.Replace(_SPACE, " "), hf.decoders.ByteFallback(), hf.decoders.Fuse()]
    if normalising.precompiled_charsmap:
        steps.append(hf.normalizers.Precompiled(normalising.precompiled_charsmap))
    if normalising.remove_extra_whitespaces:
        steps += [hf.normalizers.Replace(hf.Regex(" {2,}"), " "), hf.normalizers.Strip()]
    if normalising.add_dummy_prefix:
        steps.append(hf.normalizers.Prepend(_SPACE))
        undoing.append(hf.decoders.Strip(" ", left=1))
    backend.normalizer = hf.normalizers.Sequence([*steps, hf.normalizers.Replace(" ", _SPACE)])
    backend.decoder = hf.decoders.Sequence(undoing)
    return backend
