"""Rebuilds any of our tokenizers as one of the `tokenizers` library that gives the same ids."""

import json
import re
from collections.abc import Sequence
from typing import Any

from megatrain.data.tokenizers.kinds import ByteTokenizer, CharTokenizer, HuggingFaceTokenizer, Tokenizer
from megatrain.errors import InputError, import_hf

_SPACE = "\u2581"  # SentencePiece's mark for a space
_NEVER = -1e6  # a score at which a unigram model does not choose a piece


def backend_of(tokenizer: Tokenizer) -> Any:
    """Return a new `tokenizers.Tokenizer`."""
    hf = import_hf("tokenizers")
    if isinstance(tokenizer, HuggingFaceTokenizer):
        return hf.Tokenizer.from_str(json.dumps(json.loads(tokenizer.content())["tokenizer"]))
    if isinstance(tokenizer, CharTokenizer):
        # The unknown token is not in the vocabulary, so a character that it lacks raises, and is not deleted.
        backend = hf.Tokenizer(hf.models.BPE(_numbered(tokenizer.pieces()), [], unk_token="<unknown character>"))
        backend.decoder = hf.decoders.Fuse()
        return backend
    if isinstance(tokenizer, ByteTokenizer):
        backend = hf.Tokenizer(hf.models.BPE(_numbered(tokenizer.pieces()), [], byte_fallback=True))
        backend.decoder = hf.decoders.Sequence([hf.decoders.ByteFallback(), hf.decoders.Fuse()])
        return backend
    return _from_sentencepiece(hf, tokenizer.content())


def _numbered(pieces: Sequence[str | None]) -> dict[str | None, int]:
    return {piece: id for id, piece in enumerate(pieces)}


def _from_sentencepiece(hf: Any, content: bytes) -> Any:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    model = ModelProto.FromString(content)
    training = model.trainer_spec
    normalising = model.normalizer_spec
    if training.treat_whitespace_as_suffix or not normalising.escape_whitespaces:
        raise InputError("only SentencePiece models that mark spaces before words export, or gain tokens; use another")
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
        raise InputError(
            "only unigram and BPE SentencePiece models can be exported, or gain special tokens; use another"
        )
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
