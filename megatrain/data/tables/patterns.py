"""A sentence with places for a row's texts, and one blank."""

import re
from collections.abc import Sequence

from megatrain.data.collate import Tokens
from megatrain.data.tables.framing import Encoder, Frame
from megatrain.errors import InputError
from megatrain.utils.wording import counted

_BLANK = "[MASK]"


def text_names(count: int) -> list[str]:
    return ["{text}", *(f"{{text{number}}}" for number in range(2, count + 1))]


class Pattern:
    def __init__(self, pattern: str, texts: int, frame: Frame) -> None:
        self._frame, self._names = frame, text_names(texts)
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

    def fillers(self, texts: Sequence[str], answers: Sequence[str], encode: Encoder, place: str) -> list[Tokens]:
        """One sequence for each answer. They all hold the same texts, cut to leave room for the longest."""
        values = dict(zip(self._names, texts, strict=True))
        ids, said, blank, options = {}, "", 0, []
        for number, part in enumerate(self._parts):
            name = part.lstrip(" ")
            if name == _BLANK:
                blank, options = number, [encode(part.replace(name, answer), said) for answer in answers]
                said += "."
            else:
                ids[number] = encode(text := part.replace(name, values[name]) if name in values else part, said)
                said += text
        if not all(options):
            raise InputError(f"{place}: the answer {answers[options.index([])]!r} has no tokens; mend it")

        opening, own = self._frame.tokenizer.opening, [n for n in ids if self._parts[n].lstrip(" ") in values]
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
