"""Tokenises a chat exactly as `apply_chat_template` does, and finds the assistant's replies among those tokens.

A template may trim a reply, rewrite it or add to it, so a reply can't be found by searching for its text. The chat is
rendered twice more instead. With a marker after each message, the text shows where each ends. With nothing but that
marker in each reply, it shows the header that comes before one. Templates treat white space in many ways, so the three
texts are compared without it.

A reply that calls tools may have no content to mark, so its marker follows the name of its last function. The chat up
to that reply is rendered too, which shows what the template writes from there to the end of the turn.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from megatrain.data.chats.messages import Message
from megatrain.data.tokenizers.kinds import HuggingFaceTokenizer, Tokenizer
from megatrain.data.tokenizers.special import SpecialTokens
from megatrain.errors import InputError

_MARKER = re.compile("\ufdd0([0-9]+)\ufdd1")  # Unicode keeps these two for a program's own use
_REASONING_FIELDS = ["reasoning_content", "thinking", "reasoning"]
_TAG = r"<[^<>]*>"
_TRIAL = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "!"}] * 2
EMPTY_REPLY = Message({"role": "assistant", "content": ""})

Fields = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Reply:
    """The place of an assistant's reply: tokens `start` to `stop` are its text, and `stop` to `end` close the turn."""

    start: int
    stop: int
    end: int
    text: str
    is_learnt: bool = True


@dataclass(frozen=True)
class Transcript:
    tokens: list[int]
    replies: list[Reply]


@dataclass(frozen=True)
class Disguise:
    """A chat in which one character differs in each special token that is to be read as text.

    Where the template writes this and the true chat differently, a token comes from a message and not from itself.
    """

    special: SpecialTokens
    chat: Fields
    keywords: Mapping[str, Any]


class TemplateError(Exception):
    """The template can't write a chat. The message follows the words "the tokenizer's chat template"."""

    def __init__(self, problem: str, way_out: str = "mend that row") -> None:
        super().__init__(f"{problem}; {way_out}")


class ChatTemplate:
    """A tokenizer's chat template, which tokenises chats and locates their replies."""

    def __init__(self, tokenizer: HuggingFaceTokenizer) -> None:
        self._tokenizer = tokenizer

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "ChatTemplate | None":
        return cls(tokenizer) if isinstance(tokenizer, HuggingFaceTokenizer) and tokenizer.chat_template else None

    def transcript(
        self, messages: Sequence[Message], keywords: Mapping[str, Any], disguise: Disguise | None = None
    ) -> Transcript:
        """Tokenise a chat and locate its replies. If nothing ends the last reply, add the end-of-document token."""
        chat = [message.fields for message in messages]
        whole = self._render(chat, keywords)
        tokens, offsets = self._encode(whole, disguise)
        if disguise:  # in which nothing can be taken for the end of a turn
            chat, keywords = list(map(dict, disguise.chat)), disguise.keywords
        text = _Squeezed(self._render(chat, keywords) if disguise else whole)
        ends = self._ends_of_messages(chat, keywords, text)
        headers = self._headers(chat, keywords)
        cue = self._generation_prompt(chat, keywords)
        calling = [number for number, message in enumerate(messages) if message.has_calls]
        headers |= {number: self._headers([*chat[:number], EMPTY_REPLY.fields], keywords)[number] for number in calling}
        for number in calling:
            rest = self._rest_of_calls(chat[: number + 1], keywords, text.visible[ends[number] :])
            ends[number] += rest
            if following := headers.get(number + 1):
                headers[number + 1] = following[_Squeezed(following).position_after(rest) :]
        starts, stops = zip(*offsets, strict=True)

        replies = []
        for number, message in enumerate(messages):
            if not message.is_reply:
                continue
            first = _start_of_reply(text, ends.get(number - 1, 0), ends[number], headers[number], cue)
            last = max(first, text.position_after(ends[number]))
            closings = [each for each in self._closings if text.visible.startswith(_squeeze(each), ends[number])]
            closed = text.position_after(ends[number] + len(_squeeze(closings[0]))) if closings else last
            start = bisect_right(stops, first)
            stop = bisect_left(starts, last)
            end = bisect_left(starts, closed)
            if not closings and not set(tokens[end : end + 1]).isdisjoint(self._tokenizer.stops):
                end += 1
            elif not closings and number == len(messages) - 1 and self._tokenizer.eod is not None:
                tokens.append(self._tokenizer.eod)
                end = len(tokens)
            replies.append(Reply(start, max(start, stop), end, whole[first:last].strip(), message.is_learnt))
        return Transcript(tokens, replies)

    def prompt(
        self, messages: Sequence[Message], keywords: Mapping[str, Any], disguise: Disguise | None = None
    ) -> list[int]:
        """Return the tokens after which the model writes the next reply."""
        chat = [message.fields for message in messages]
        if (text := self._render(chat, keywords, add_generation_prompt=True)) != self._render(chat, keywords):
            return self._encode(text, disguise, add_generation_prompt=True)[0]
        reply = {"role": "assistant", "content": "a"}
        disguise = disguise and replace(disguise, chat=[*disguise.chat, reply])
        whole = self.transcript([*messages, Message(reply)], keywords, disguise)
        return whole.tokens[: whole.replies[-1].start]

    @cached_property
    def split_marks(self) -> list[str]:
        """The special tokens that the template writes, if the tokenizer would break them into plain text."""
        if not self._tokenizer.splits_special_tokens:
            return []
        try:
            text = self._render(_TRIAL, {})
        except TemplateError:
            return []
        return [each.content for each in self._tokenizer.added_tokens.values() if each.special and each.content in text]

    def unused(self, messages: Sequence[Message], keywords: Mapping[str, Any]) -> tuple[list[str], list[str]]:
        """Return the keys of the messages, and the keywords, without which the template writes the same text."""
        keys = list(dict.fromkeys(key for message in messages for key in message.other_keys))
        if not (keys or keywords):
            return [], []
        chat = [message.fields for message in messages]
        whole = self._render(chat, keywords)

        def is_same(chat: Fields, keywords: Mapping[str, Any]) -> bool:
            try:
                return self._render(chat, keywords) == whole
            except TemplateError:
                return False

        contents = [name for name in ("tools", "documents") if name in keywords]
        return (
            [key for key in keys if is_same([_without(fields, key) for fields in chat], keywords)],
            [name for name in contents if is_same(chat, _without(keywords, name))],
        )

    @cached_property
    def _closings(self) -> list[str]:
        """The texts that end a reply, inside a chat and at its end. Those that end only the chat are left out."""
        try:
            following = _MARKER.split(self._render(_with_markers(_TRIAL, keep_content=False), {}))
        except TemplateError:
            return []
        after = {int(number): text.rstrip() for number, text in zip(following[1::2], following[2::2], strict=True)}
        inside, last = after.get(1, ""), after.get(3, "")
        for closing in (last, re.sub(r"(?s)(\S)\s.*", r"\1", last)):
            if closing and inside.startswith(closing):
                return [closing]
        if (tag := re.match(rf"\s*{_TAG}", inside)) and last.startswith(tag[0]) and not self._up_to_a_stop(inside):
            return [tag[0]]
        return list(filter(None, [self._up_to_a_stop(inside), self._up_to_a_stop(last) or last]))

    def end_of_turn(self) -> str | None:
        """Return the text that ends a reply, if the template has one."""
        return self._closings[0].strip() if self._closings else None

    @cached_property
    def start_of_answer(self) -> str | None:
        """The tag that ends what the template writes into a reply before its content, such as `</think>`."""
        try:
            trial = self.transcript([Message(fields) for fields in _TRIAL], {})
        except TemplateError:
            return None
        tags = re.findall(_TAG, trial.replies[-1].text.rpartition(_TRIAL[-1]["content"])[0])
        return tags[-1] if tags else None

    def _encode(
        self, text: str, disguise: Disguise | None, add_generation_prompt: bool = False
    ) -> tuple[list[int], list[tuple[int, int]]]:
        if disguise is None:
            return self._tokenizer.encode_with_offsets(text)
        other = self._render(disguise.chat, disguise.keywords, add_generation_prompt)
        if len(other) != len(text):
            way_out = "remove it, or leave it to the template with --special-tokens-as tokens"
            raise TemplateError("rewrites a message that spells a special token", way_out)
        differences = [place for place, (one, two) in enumerate(zip(text, other, strict=True)) if one != two]
        return disguise.special.encode_with_offsets(text, differences)

    def _up_to_a_stop(self, text: str) -> str:
        stops = [self._tokenizer.spelling(id) for id in self._tokenizer.stops]
        return text[: min((text.index(stop) + len(stop) for stop in stops if stop in text), default=0)]

    def _rest_of_calls(self, chat: Fields, keywords: Mapping[str, Any], following: str) -> int:
        """Return how many of the visible characters `following` the last message's marker still belong to its calls."""
        marked = self._render(_with_markers(chat, keep_content=True), keywords)
        rest = _shared_start(_squeeze(_MARKER.sub("", marked.partition(_marker(len(chat) - 1))[2])), following)
        endings = map(_squeeze, [*self._closings, *map(self._tokenizer.spelling, self._tokenizer.stops)])
        return min((rest.index(ending) for ending in endings if ending and ending in rest), default=len(rest))

    def _ends_of_messages(self, chat: Fields, keywords: Mapping[str, Any], text: "_Squeezed") -> dict[int, int]:
        """Return where each message's content ends, among the visible characters of `text`."""
        parts = _MARKER.split(_squeeze(self._render(_with_markers(chat, keep_content=True), keywords)))
        ends: dict[int, int] = {}
        position = 0
        for before, number in zip(parts[::2], map(int, parts[1::2]), strict=False):
            position += len(before)
            if number in ends and "tool_calls" in chat[number]:  # a result may repeat its function's name
                continue
            if number in ends and chat[number]["role"] == "assistant":
                raise TemplateError("writes a reply twice")
            ends[number] = position
        for number, message in enumerate(chat):
            if number not in ends and "tool_calls" in message:
                way_out = "give a template that writes them, with --chat-template FILE"
                raise TemplateError(f"leaves out the tool calls of message {number + 1}", way_out)
            if number not in ends and (message["content"].strip() or message["role"] == "assistant"):
                raise TemplateError(f"leaves out message {number + 1}, of the role {message['role']}")
        if "".join(parts[::2]) != text.visible:
            raise TemplateError("rewrites a message so that its end can't be found")
        return ends

    def _headers(self, chat: Fields, keywords: Mapping[str, Any]) -> dict[int, str]:
        """Return what the template writes between each message and the one before, when the replies are empty."""
        emptied = [
            {name: value for name, value in message.items() if name not in _REASONING_FIELDS} | {"content": ""}
            if message["role"] == "assistant"
            else message
            for message in chat
        ]
        parts = _MARKER.split(self._render(_with_markers(emptied, keep_content=True), keywords))
        return dict(zip(map(int, parts[1::2]), parts[::2], strict=False))

    def _generation_prompt(self, chat: Fields, keywords: Mapping[str, Any]) -> str:
        """Return what `add_generation_prompt` adds before the chat's first reply."""
        opening = chat[: next((n for n, message in enumerate(chat) if message["role"] == "assistant"), len(chat))]
        if not opening:
            return ""
        prompted = self._render(opening, keywords, add_generation_prompt=True)
        return prompted.removeprefix(_shared_start(prompted, self._render(opening, keywords)))

    def _render(self, chat: Fields, keywords: Mapping[str, Any], add_generation_prompt: bool = False) -> str:
        try:
            return self._tokenizer.render_chat(chat, {**keywords, "add_generation_prompt": add_generation_prompt})
        except InputError:
            raise
        except Exception as error:  # templates raise their own
            raise TemplateError(f"refuses it ({error})") from None


class _Squeezed:
    """A text, and its visible characters: all but the white space."""

    def __init__(self, whole: str) -> None:
        self.whole = whole
        self.visible = _squeeze(whole)
        self._positions = [position for position, character in enumerate(whole) if not character.isspace()]

    def position_after(self, count: int) -> int:
        """Return the position in the whole text that follows this many visible characters."""
        return self._positions[min(count, len(self._positions)) - 1] + 1 if count and self._positions else 0


def _without(fields: Mapping[str, Any], key: str) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name != key}


def _squeeze(text: str) -> str:
    return "".join(text.split())


def _shared_start(one: str, other: str) -> str:
    differences = (place for place, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1])
    return one[: next(differences, len(other))]


def _marker(number: int) -> str:
    return f"\ufdd0{number}\ufdd1"


def _with_markers(chat: Fields, keep_content: bool) -> Fields:
    """Append a numbered marker to each message. An empty system message stays empty, since templates test for that."""
    marked = []
    for number, message in enumerate(chat):
        if "tool_calls" in message:
            *earlier, last = message["tool_calls"]
            function = last["function"] | {"name": last["function"]["name"] + _marker(number)}
            marked.append({**message, "tool_calls": [*earlier, last | {"function": function}]})
            continue
        content = message["content"] if keep_content else ""
        is_left_empty = keep_content and not content.strip() and message["role"] not in ("user", "assistant")
        marked.append({**message, "content": content if is_left_empty else content + _marker(number)})
    return marked


def _start_of_reply(text: _Squeezed, previous_end: int, end: int, header: str, cue: str) -> int:
    """Return the position at which the model takes over: after the generation prompt, or else after the header."""
    shared = _shared_start(text.visible[previous_end:end], _squeeze(header))
    if cue.strip() and (found := shared.rfind(_squeeze(cue))) >= 0:
        count = found + len(_squeeze(cue))
        space = cue[len(cue.rstrip()) :]
    else:
        count = len(shared)
        rest = header[_Squeezed(header).position_after(count) :]
        space = rest[: len(rest) - len(rest.lstrip())].rstrip(" ")  # a last space goes with the word that follows it
    position = text.position_after(previous_end + count)
    return position + len(_shared_start(space, text.whole[position : position + len(space)]))
