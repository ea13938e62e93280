"""Turns a text and the answer that belongs in it into what the run's kind of model reads."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from megatrain.config.glm_markers import Markers
from megatrain.data.collate import Tokens
from megatrain.data.text.infilling import blank_out
from megatrain.data.text.packing import NO_LABEL
from megatrain.data.tokenizers.kinds import Tokenizer
from megatrain.errors import InputError


@dataclass(frozen=True)
class Frame:
    tokenizer: Tokenizer
    length: int  # the most tokens of text in a row
    markers: Markers | None  # of a GLM
    shares_rows: bool  # whether the model can keep packed sequences apart
    vocab_size: int | None = None  # the model's, which may be smaller than the tokenizer's
    prepend_bos: bool = True
    drops_unknown_characters: bool = False

    def filler(self, before: Sequence[int], answer: Sequence[int], after: Sequence[int] | None = None) -> Tokens:
        """The answer's tokens have labels. Only a GLM reads what comes `after`; with None, the answer ends the text."""
        if self.markers is None:
            ids = np.array([*(before or [self.tokenizer.eod or 0]), *answer], np.int64)
            return {
                "tokens": ids[:-1],
                "labels": np.where(np.arange(1, len(ids))[::-1] > len(answer), NO_LABEL, ids[1:]),
            }
        text, span = np.array([*before, *answer, *(after or [])]), (len(before), len(before) + len(answer))
        whole = blank_out(text, [span], self.markers.long if after is None else self.markers.short, self.markers)
        return {name: values[:-1] for name, values in whole.items()}

    def prompt(self, before: Sequence[int]) -> Tokens:
        """What the model reads before it writes an answer."""
        return self.filler(before, [0])


class Encoder:
    """Tokenises the texts of one row, and keeps count of how they fit."""

    def __init__(self, frame: Frame, place: str) -> None:
        self._frame = frame
        self._place = place
        self.needed = 0  # the length at which nothing of the row is lost
        self.dropped_characters = 0

    def __call__(self, text: str, after: str = "") -> list[int]:
        """Return the ids of `text` where it follows `after`."""
        known = self._known(text) if self._frame.drops_unknown_characters else text
        self.dropped_characters += len(text) - len(known)
        with self.naming_the_row():
            ids = self._frame.tokenizer.encode_after(self._known(after[-32:]), known)
        return self.checked(ids)

    def checked(self, ids: list[int]) -> list[int]:
        """Refuse ids that the model's embedding lacks."""
        size, highest = self._frame.vocab_size, max(ids, default=0)
        if size is not None and highest >= size:
            raise InputError(
                f"{self._place}: {self._frame.tokenizer.decode([highest])!r} is the token {highest}, and the model has "
                f"only {size}; remove it, or finetune with --vocab-size {self._frame.tokenizer.vocab_size}"
            )
        return ids

    def cut(self, texts: list[list[int]], room: int) -> list[list[int]]:
        """Each text is sure of an equal share of the room, and may have what the others leave."""
        self.needed = self._frame.length - room + sum(map(len, texts))
        kept = list(texts)
        for done, number in enumerate(sorted(range(len(texts)), key=lambda number: (len(texts[number]), -number))):
            kept[number] = texts[number][: room // (len(texts) - done)]
            room -= len(kept[number])
        return kept

    @contextmanager
    def naming_the_row(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(f"{self._place}: {error}") from None

    def _known(self, text: str) -> str:
        return text.translate(dict.fromkeys(map(ord, self._frame.tokenizer.lacking(text))))
