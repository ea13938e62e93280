"""Trains a SentencePiece model that keeps line ends and indentation, and spells what it has not seen in bytes."""

import io
import random
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import sentencepiece

from megatrain.config.settings import TextSettings
from megatrain.config.tools import TrainTokenizerSettings
from megatrain.data.text.documents import read_passages
from megatrain.data.tokenizers.adding import check_special_tokens
from megatrain.data.tokenizers.kinds import SentencePieceTokenizer
from megatrain.errors import InputError

_LONGEST_LINE = 1000  # characters; SentencePiece passes over a line of more than 4,192 bytes
_MARKERS = ("<unk>", "</s>")  # which it always has


def train_sentencepiece(
    files: list[Path], text: TextSettings, settings: TrainTokenizerSettings
) -> SentencePieceTokenizer:
    check_special_tokens(settings.special_tokens)
    lines = _sample(_lines(files, text), settings.max_lines)
    if not lines:
        raise InputError(f"{', '.join(settings.input)} holds no text; check the files")
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines),
            model_writer=model,
            vocab_size=settings.vocab_size,
            model_type=settings.model_type,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            allow_whitespace_only_pieces=True,
            add_dummy_prefix=False,
            user_defined_symbols=[token for token in dict.fromkeys(settings.special_tokens) if token not in _MARKERS],
            unk_id=0,
            eos_id=1,
            bos_id=-1,
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        raise InputError(_explain(str(error), settings.vocab_size)) from None
    return SentencePieceTokenizer(model.getvalue())


def _lines(files: list[Path], text: TextSettings) -> Iterator[str]:
    for passage in read_passages(files, text):
        for line in passage.text.split("\n"):
            if line.strip():
                yield from (line[start : start + _LONGEST_LINE] for start in range(0, len(line), _LONGEST_LINE))


def _sample(lines: Iterable[str], size: int) -> list[str]:
    """Return a deterministic reservoir sample of the lines."""
    rng = random.Random(0)
    kept = []
    for seen, line in enumerate(lines):
        if seen < size:
            kept.append(line)
        elif (slot := rng.randrange(seen + 1)) < size:
            kept[slot] = line
    return kept


def _explain(message: str, vocab_size: int) -> str:
    if most := re.search(r"value <= (\d+)", message):
        return f"the text is too short for --vocab-size {vocab_size}; use {most[1]} or less, or add text"
    if least := re.search(r"required_chars\. \d+ vs (\d+)", message):
        return f"--vocab-size {vocab_size} has no room for the text's characters; use {least[1]} or more"
    return f"SentencePiece could not learn from the text ({message}); add text, or lower --vocab-size"
