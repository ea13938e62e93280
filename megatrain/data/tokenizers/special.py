"""Decides whether a special token that a user's text spells is that token or plain text, and encodes it so.

`tokenizers` can only split all special tokens or none. To split some, a copy of the tokenizer has them under other
names, and those that are to stay tokens are renamed in the text.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from megatrain.data.tokenizers.kinds import USUAL_END_TOKENS, HuggingFaceTokenizer, Tokenizer

# An input is read as `transformers` reads it. A message is a part of a chat that the assistant does not write.
Role = Literal["input", "message", "response"]

_FRAMING_ROLES = ["bos_token", "pad_token", "sep_token", "cls_token"]
_REPLY = "\ufdd0"


class Spelt(NamedTuple):
    """A special token in a text, and its characters there."""

    id: int
    start: int
    stop: int


class SpecialTokens:
    """Finds the special tokens that a text spells, and encodes them as `reading`, or --special-tokens-as, says."""

    def __init__(self, tokenizer: Tokenizer, reading: str = "auto") -> None:
        self.reading = reading
        self._tokenizer = tokenizer

    @cached_property
    def watched(self) -> dict[int, str]:
        """The special tokens that a text can spell, and any other added token that ends a reply."""
        if not isinstance(tokenizer := self._tokenizer, HuggingFaceTokenizer):
            return {}
        return {
            id: token.content
            for id, token in tokenizer.added_tokens.items()
            if len(token.content) > 1
            and (not tokenizer.splits_special_tokens if token.special else id in self._endings)
        }

    def find(self, text: str, role: Role) -> tuple[list[Spelt], list[Spelt]]:
        """Return the special tokens that `text` spells: those to read as text, and those to read as tokens."""
        spelt = self._spelt_in(text) if self.watched and self._may_spell.search(text) else []
        if not spelt or self.reading == "tokens" or (self.reading, role) == ("auto", "input"):
            return [], spelt
        if self.reading == "text":
            return spelt, []
        control = [each for each in spelt if each.id in self._control]
        if role == "response" and self._only_end(text, control):
            return [], spelt
        return control, [each for each in spelt if each.id not in self._control]

    def encode_with_offsets(self, text: str, as_text: Sequence[int]) -> tuple[list[int], list[tuple[int, int]]]:
        """Return the ids and their characters. A special token that covers a position in `as_text` is plain text."""
        if not as_text:
            return self._owner.encode_with_offsets(text)
        renamed, origins, done, positions = "", [], 0, set(as_text)
        for id, start, stop in self._spelt_in(text):
            if positions.isdisjoint(range(start, stop)):
                renamed += text[done:start] + _alias(id)
                origins += [*range(done, start), *[start] * len(_alias(id))]
                done = stop
        origins += range(done, len(text) + 1)
        ids, offsets = self._renamed.encode_with_offsets(renamed + text[done:])
        return ids, [(origins[start], origins[stop]) for start, stop in offsets]

    def encode_after(self, before: str, text: str, as_text: Sequence[int]) -> list[int]:
        """Like the tokenizer's `encode_after`, with `as_text` as in `encode_with_offsets`."""
        if not as_text:
            return self._tokenizer.encode_after(before, text)
        head = self._tokenizer.encode(before).tolist()
        whole = self.encode_with_offsets(before + text, [len(before) + place for place in as_text])[0]
        return whole[len(head) :] if whole[: len(head)] == head else self.encode_with_offsets(text, as_text)[0]

    @property
    def of_corpora(self) -> Tokenizer:
        """The tokenizer that encodes documents."""
        return self._renamed if self.reading == "text" and self.watched else self._tokenizer

    def count_lost(self, texts: Sequence[str], ids: Sequence[int] | np.ndarray) -> int:
        """Count the unknown tokens among the texts' ids, but for those that the texts spell, as WikiText does."""
        if (unknown := self._tokenizer.unknown) is None or not (count := int(np.equal(ids, unknown).sum())):
            return 0
        spelling = self.watched.get(unknown) if self.reading != "text" else None
        return max(0, count - sum(text.count(spelling) for text in texts)) if spelling else count

    def ends_unasked(self, ids: Sequence[int]) -> bool:
        """Return whether a response holds an end token that is an ordinary word of the vocabulary."""
        eod = self._tokenizer.eod
        is_a_word = self.reading != "tokens" and eod not in self.watched and eod != self._tokenizer.unknown
        return is_a_word and eod in ids[:-1]

    def lost_in_response(self, text: str) -> list[str]:
        """Return the parts of a response that become the unknown token."""
        as_text = [text[each.start : each.stop] for each in self.find(text, "response")[0]]
        unspellable = [name for name in as_text if self._renamed.unknown in self._renamed.encode(name).tolist()]
        return [*self._tokenizer.lost_in(text), *unspellable]

    @property
    def _owner(self) -> HuggingFaceTokenizer:
        assert isinstance(self._tokenizer, HuggingFaceTokenizer)
        return self._tokenizer

    @cached_property
    def _renamed(self) -> HuggingFaceTokenizer:
        return self._owner.renamed({spelling: _alias(id) for id, spelling in self.watched.items()})

    @cached_property
    def _may_spell(self) -> re.Pattern[str]:
        """A pattern that matches any text which spells a watched token. It saves tokenising most others twice."""
        if self._owner.normalises and any(self._owner.added_tokens[id].normalized for id in self.watched):
            return re.compile("")
        return re.compile("|".join({re.escape(spelling[:3]) for spelling in self.watched.values()}))

    def _spelt_in(self, text: str) -> list[Spelt]:
        found = []
        for id, (start, stop) in zip(*self._owner.encode_with_offsets(text), strict=True):
            own = text[start:stop]
            if id in self.watched and (id != self._owner.unknown or own.strip() == self.watched[id]):
                if self.watched[id] == self.watched[id].strip():  # the token has taken the spaces beside it
                    start, stop = stop - len(own.lstrip()), start + len(own.rstrip())
                found.append(Spelt(id, start, stop))
        return found

    def _only_end(self, text: str, control: list[Spelt]) -> bool:
        """Return whether these tokens end the text, as in a file whose responses close with the end token."""
        following = [*(each.start for each in control[1:]), len(text)]
        pairs = zip(control, following, strict=False)
        return all(each.id in self._endings and not text[each.stop : start].strip() for each, start in pairs)

    @cached_property
    def _endings(self) -> set[int]:
        """The tokens at which a reply stops, and those that ended documents before the model learnt to chat."""
        chat = self._rendered([{"role": "user", "content": "a"}, {"role": "assistant", "content": _REPLY}])
        closing = self._added_in(chat.partition(_REPLY)[2])
        added = self._owner.added_tokens.items()
        special = {id for id, token in added if token.special and (id in closing or token.content in USUAL_END_TOKENS)}
        return {*self._owner.stops, *special, *closing[-1:]}

    @cached_property
    def _control(self) -> set[int]:
        """The tokens that mark where a text or a turn begins or ends. Others, such as <extra_id_0>, are content."""
        tokenizer, question = self._owner, [{"role": "user", "content": "a"}]
        asked = self._rendered(question)
        cue = self._rendered(question, add_generation_prompt=True).removeprefix(asked)
        instructed = self._rendered([{"role": "system", "content": "a"}, *question])
        written = [*self._added_in(asked + instructed), *self._added_in(cue)[:1]]
        spellings = {token.content for token in tokenizer.added_tokens.values()}
        # A pair such as <think> and </think> belongs in a reply, though a system message or the cue may write it.
        marks = [id for id in written if not _is_paired(tokenizer.spelling(id), spellings)]
        ids = {*self._endings, *tokenizer.opening, *marks}
        names = {tokenizer.details.get(role) for role in _FRAMING_ROLES}
        names |= {self.watched[id].replace("</", "<") for id in ids if id in self.watched}  # <s> goes with </s>
        return ids | {id for id, spelling in self.watched.items() if spelling in names}

    def _added_in(self, text: str) -> list[int]:
        added = self._owner.added_tokens
        places = {id: text.find(token.content) for id, token in added.items() if token.content.strip()}
        return sorted((id for id, place in places.items() if place >= 0), key=places.__getitem__)

    def _rendered(self, chat: list[dict[str, str]], add_generation_prompt: bool = False) -> str:
        with suppress(Exception):  # there is no template, or it refuses this chat with an error of its own
            return self._owner.render_chat(chat, {"add_generation_prompt": add_generation_prompt})
        return ""


def _is_paired(tag: str, tags: set[str]) -> bool:
    return tag.startswith("<") and ("<" + tag[2:] if tag.startswith("</") else "</" + tag[1:]) in tags


def _alias(id: int) -> str:
    return f"<|megatrain:kept:{id}|>"
