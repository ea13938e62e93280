"""Turns a text and the answer that belongs in it into what the run's kind of model reads."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from megatrain.data.bins import Tokens
from megatrain.data.infilling import blank_out
from megatrain.data.packing import NO_LABEL
from megatrain.data.tokenizer import CharTokenizer, Tokenizer
from megatrain.markers import Markers


class Encoder:
    """Tokenises a table's texts, and counts what is lost on the way."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.cut_rows = self.unknown_characters = 0

    def __call__(self, text: str, after: str = "") -> list[int]:
        known = self._known(text)
        self.unknown_characters += len(text) - len(known)
        return self.tokenizer.encode_after(self._known(after[-32:]), known)

    def cut(self, texts: list[list[int]], room: int) -> list[list[int]]:
        """Each text is sure of an equal share of the room, and may have what the others leave."""
        self.cut_rows += sum(map(len, texts)) > room
        kept = list(texts)
        for done, number in enumerate(sorted(range(len(texts)), key=lambda number: (len(texts[number]), -number))):
            kept[number] = texts[number][: room // (len(texts) - done)]
            room -= len(kept[number])
        return kept

    def _known(self, text: str) -> str:
        """A char tokenizer made from another corpus lacks some of this one's characters."""
        return "".join(filter(self.tokenizer.knows, text)) if isinstance(self.tokenizer, CharTokenizer) else text


@dataclass(frozen=True)
class Frame:
    tokenizer: Tokenizer
    length: int  # the most tokens of text in a row
    markers: Markers | None  # of a GLM
    shares_rows: bool  # whether the model can keep packed sequences apart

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
