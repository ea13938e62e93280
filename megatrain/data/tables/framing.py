"""Turns texts and their answers into the model's input: directly, through a cloze pattern, or in sliding windows."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any

import numpy as np

from megatrain.config.glm_markers import Markers
from megatrain.data.collate import Packing, Tokens
from megatrain.data.text.infilling import blank_out
from megatrain.data.text.packing import NO_LABEL
from megatrain.data.tokenizers.findings import Findings
from megatrain.data.tokenizers.kinds import Tokenizer
from megatrain.data.tokenizers.special import Role, SpecialTokens, Spelt
from megatrain.errors import InputError
from megatrain.utils.wording import counted

_BLANK = "[MASK]"


@dataclass(frozen=True)
class Frame:
    """How a model takes its input: its tokenizer, its length, and how sequences are packed and marked."""

    tokenizer: Tokenizer
    length: int  # the most tokens of text in a row
    markers: Markers | None  # of a GLM
    packing: Packing
    vocab_size: int | None = None  # the model's, which may be smaller than the tokenizer's
    prepend_bos: bool = True
    drops_unknown_characters: bool = False
    architecture: str = "decoder"  # or encoder, or encoder-decoder
    special_tokens_as: str = "auto"
    allows_unknown_tokens: bool = False

    @cached_property
    def special(self) -> SpecialTokens:
        return SpecialTokens(self.tokenizer, self.special_tokens_as)

    def filler(self, before: Sequence[int], answer: Sequence[int], after: Sequence[int] | None = None) -> Tokens:
        """Return a sequence with labels on `answer`. Only a GLM reads `after`, where None ends the text."""
        if self.markers is None:
            ids = np.array([*(before or [self.tokenizer.eod or 0]), *answer], np.int64)
            is_before_answer = np.arange(1, len(ids))[::-1] > len(answer)
            return {"tokens": ids[:-1], "labels": np.where(is_before_answer, NO_LABEL, ids[1:])}
        text = np.array([*before, *answer, *(after or [])])
        span = (len(before), len(before) + len(answer))
        whole = blank_out(text, [span], self.markers.long if after is None else self.markers.short, self.markers)
        return {name: values[:-1] for name, values in whole.items()}

    def prompt(self, before: Sequence[int]) -> Tokens:
        """Return the sequence that the model reads before it generates an answer."""
        return self.filler(before, [0])


class Encoder:
    """Tokenises the texts of one row, and records the length that they need and what became of their text."""

    def __init__(self, frame: Frame, place: str) -> None:
        self._frame = frame
        self._place = place
        self.needed = 0  # the length at which nothing of the row is lost
        self.dropped_characters = 0
        self.unused: set[str] = set()  # the parts of the row that the model will not see
        self.special = frame.special
        self.findings = Findings()
        self.tokens = self.unknown_tokens = 0
        self.lost_answers: list[str] = []  # the parts that the model should learn, and that have no token

    def __call__(self, text: str, after: str = "", role: Role = "input") -> list[int]:
        """Return the ids of `text` where it follows `after`."""
        return self.joined([(text, role)], after)

    def joined(self, parts: Sequence[tuple[str, Role]], after: str = "") -> list[int]:
        """Return the ids of the parts as one text, so that a token may span two."""
        text, as_text = "", []
        for part, role in parts:
            known = self._known(part) if self._frame.drops_unknown_characters else part
            self.dropped_characters += len(part) - len(known)
            as_text += [len(text) + each.start for each in self.read_as_text(known, role)]
            text += known
        with self.naming_the_row():
            ids = self.special.encode_after(self._known(after[-32:]), text, as_text)
        self.note_tokens(text, ids)
        for part, role in parts:
            if role == "response":
                self.note_response(self._known(part) if self._frame.drops_unknown_characters else part, ids)
        return self.checked(ids)

    def read_as_text(self, text: str, role: Role) -> list[Spelt]:
        """Return the special tokens in `text` that are to be plain text, and record all that it spells."""
        with self.naming_the_row():
            as_text, as_tokens = self.special.find(text, role)
        names = self.special.watched
        self.findings.add("as_text", len(as_text), self._place, (names[each.id] for each in as_text))
        self.findings.add("as_tokens", len(as_tokens), self._place, (names[each.id] for each in as_tokens))
        return as_text

    def note_tokens(self, text: str, ids: Sequence[int]) -> None:
        """Record what `text` has lost on becoming these ids."""
        self.tokens += len(ids)
        if lost := self.special.count_lost([text], ids):
            parts = self._frame.tokenizer.lost_in(text)
            self.unknown_tokens += lost - parts.count("\n")  # which we put after a prompt ourselves
            self.findings.add("unknown", lost, self._place, parts)

    def note_response(self, text: str, ids: Sequence[int]) -> None:
        """Record what the model can't learn of a response, whose tokens are among these ids."""
        tokenizer = self._frame.tokenizer
        if self.special.count_lost([text], ids):
            self.lost_answers += self.special.lost_in_response(text)
        if tokenizer.eod is not None and self.special.ends_unasked(ids):
            raise InputError(
                f"{self._place}: the tokenizer reads {tokenizer.spelling(tokenizer.eod)!r} in the response as its end "
                "token, so the model would learn to stop there; remove it, or keep it with --special-tokens-as tokens"
            )
        if tokenizer.drops_line_breaks:
            self.findings.add("line_breaks", text.strip().count("\n"), self._place)

    def checked(self, ids: list[int]) -> list[int]:
        """Refuse ids that the model's embedding lacks."""
        size = self._frame.vocab_size
        highest = max(ids, default=0)
        if size is not None and highest >= size:
            raise InputError(
                f"{self._place}: {self._frame.tokenizer.decode([highest])!r} is the token {highest}, and the model has "
                f"only {size}; remove it, or finetune with --vocab-size {self._frame.tokenizer.vocab_size}"
            )
        return ids

    def cut(self, texts: list[list[int]], room: int) -> list[list[int]]:
        """Truncate the texts to `room` tokens in all. Each gets an equal share, plus what the others leave unused."""
        self.needed = self._frame.length - room + sum(map(len, texts))
        kept = list(texts)
        for done, number in enumerate(sorted(range(len(texts)), key=lambda number: (len(texts[number]), -number))):
            kept[number] = texts[number][: room // (len(texts) - done)]
            room -= len(kept[number])
        return kept

    def framed(self, texts: Sequence[str], role: Role = "input") -> Tokens:
        """Return one or two texts as an encoder reads them, between its marks and cut to fit."""
        tokenizer = self._frame.tokenizer
        marks = len(tokenizer.framed(*[[]] * len(texts))[0])
        needed_before = self.needed
        encoded = [self(text, role=role) for text in texts]
        tokens, segments = tokenizer.framed(*self.cut(encoded, self._frame.length - marks))
        self.needed = max(self.needed, needed_before)
        return {"tokens": np.array(tokens, np.int64), "segments": np.array(segments, np.int64)}

    @contextmanager
    def naming_the_row(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(f"{self._place}: {error}") from None

    def _known(self, text: str) -> str:
        return text.translate(dict.fromkeys(map(ord, self._frame.tokenizer.lacking(text))))


def text_names(count: int) -> list[str]:
    return ["{text}", *(f"{{text{number}}}" for number in range(2, count + 1))]


class Pattern:
    """A cloze pattern, such as `{text} It was [MASK]`, which puts a row's texts around a blank for each answer."""

    def __init__(self, pattern: str, texts: int, frame: Frame) -> None:
        self._frame = frame
        self._names = text_names(texts)
        # A space goes with the word that follows it, as tokenizers expect.
        literals = re.split(r"( *(?:\{text\d*\}|\[MASK\]))", pattern)
        self._parts = [part for part in literals if part]
        slots = sorted(part.lstrip() for part in literals[1::2])
        if slots != sorted([*self._names, _BLANK]):
            raise InputError(
                f"--pattern {pattern!r} must hold each of {', '.join(self._names)} and {_BLANK} once, as the rows have "
                f"{counted(texts, 'text column')}; try '{' '.join(self._names)} It was {_BLANK}'"
            )
        if frame.markers is None and any(character.isalnum() for character in pattern.partition(_BLANK)[2]):
            raise InputError(f"only a GLM reads what follows {_BLANK}; move it to the end of --pattern {pattern!r}")

    def before_the_blank(self, texts: Sequence[str]) -> str:
        values = dict(zip(self._names, texts, strict=True))
        parts = takewhile(lambda part: part.lstrip(" ") != _BLANK, self._parts)
        return "".join(
            part.replace(name, values[name]) if (name := part.lstrip(" ")) in values else part for part in parts
        )

    def fillers(self, texts: Sequence[str], answers: Sequence[str], encode: Encoder, place: str) -> list[Tokens]:
        """Return one sequence for each answer. All hold the same texts, truncated to leave room for the longest."""
        values = dict(zip(self._names, texts, strict=True))
        ids, said, blank, options = {}, "", 0, []
        for number, part in enumerate(self._parts):
            name = part.lstrip(" ")
            if name == _BLANK:
                blank = number
                options = [encode(part.replace(name, answer), said, "response") for answer in answers]
                said += "."
            else:
                ids[number] = encode(text := part.replace(name, values[name]) if name in values else part, said)
                said += text
        if not all(options):
            raise InputError(f"{place}: the answer {answers[options.index([])]!r} has no tokens; mend it")

        opening = self._frame.tokenizer.opening
        own = [n for n in ids if self._parts[n].lstrip(" ") in values]
        room = self._frame.length - len(opening) - sum(len(ids[n]) for n in ids if n not in own)
        if room <= len(own):
            raise InputError(f"--seq-length {self._frame.length} leaves no room in the pattern for the text; raise it")
        longest, *kept = encode.cut([max(options, key=len), *(ids[n] for n in own)], room)
        ids |= dict(zip(own, kept, strict=True))
        if len({tuple(option[: len(longest)]) for option in options}) < len(set(map(tuple, options))):
            raise InputError(
                f"{place}: cut to {self._frame.length} tokens, two answers are the same; raise --seq-length"
            )
        before = self._frame.tokenizer.opened([id for number in ids if number < blank for id in ids[number]])
        after = [id for number in ids if number > blank for id in ids[number]]
        return [self._frame.filler(before, option[: len(longest)], after) for option in options]


class Windows(Sequence[Tokens]):
    """Sliding windows over a text. Each token after the first is scored in the first window, with the most context."""

    def __init__(self, tokens: np.ndarray, frame: Frame, stride: int) -> None:
        self._tokens, self._frame, self._stride = tokens, frame, stride
        self._width = max(frame.length, stride + 1)  # windows that do not overlap still share a token

    def __len__(self) -> int:
        return 1 + max(0, -(-(len(self._tokens) - self._width) // self._stride))

    def __getitem__(self, index: Any) -> Any:
        start = range(len(self))[index] * self._stride
        window = self._tokens[start : start + self._width].tolist()
        known = self._width - self._stride if start else 1
        if self._frame.prepend_bos:  # in a later window, it takes the place of a token that is only context
            window[: len(self._frame.tokenizer.opening)] = self._frame.tokenizer.opening
        return self._frame.filler(window[:known], window[known:])
