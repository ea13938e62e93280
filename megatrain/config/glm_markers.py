"""The five tokens that a GLM adds to its tokenizer's. They take the ids after the model's vocabulary."""

from typing import NamedTuple

from megatrain.config.model import ModelSettings

MASK_NAMES = ("[MASK]", "[sMASK]", "[gMASK]")


class Markers(NamedTuple):
    short: int
    sentence: int
    long: int
    start: int  # of a piece
    end: int


def markers_of(settings: ModelSettings) -> Markers | None:
    if not settings.block_lm:
        return None
    short, sentence, long, start, end = range(settings.vocab_size, embedding_rows(settings))
    masks = (short, sentence, long) if settings.task_mask else (short, short, short)
    return Markers(*masks, start, end)


def embedding_rows(settings: ModelSettings) -> int:
    return settings.vocab_size + len(Markers._fields) * settings.block_lm
