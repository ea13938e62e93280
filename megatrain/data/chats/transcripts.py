"""Turns a row of prompts and responses, or a chat, into tokens with the replies marked."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

from megatrain.data.chats.dialogues import (
    TEMPLATE_NAMES,
    DialogueColumns,
    read_chat,
    read_prompt,
    read_text,
    template_keywords,
    unread_parts,
)
from megatrain.data.chats.messages import Message
from megatrain.data.chats.template import EMPTY_REPLY, ChatTemplate, Disguise, Reply, TemplateError, Transcript
from megatrain.data.tables.framing import Encoder
from megatrain.data.tables.table import Row
from megatrain.data.tokenizers.kinds import NO_TEMPLATE, Tokenizer
from megatrain.data.tokenizers.special import Role
from megatrain.errors import InputError

Result = TypeVar("Result")
Turn = tuple[str, str, bool]  # what is given, the response to it, and whether that is learnt


class Transcriber:
    """Tokenises the rows of `sft`. Chats follow the tokenizer's template; otherwise end-of-document ends each reply."""

    def __init__(self, tokenizer: Tokenizer, strips_messages: bool = False) -> None:
        self._tokenizer = tokenizer
        self._strips_messages = strips_messages
        self._template = ChatTemplate.of(tokenizer)

    @property
    def chat_style(self) -> str:
        if not self._template:
            return "'Role: text' lines, for lack of a template"
        if (ending := self._end_of_turn) and ending.split() == [ending] and len(self._tokenizer.encode(ending)) > 1:
            return (
                f"the tokenizer's chat template (warning: {ending} is several tokens, so other libraries will not stop "
                f"at it; add --special-tokens {shlex.quote(ending)})"
            )
        return "the tokenizer's chat template"

    @property
    def stops(self) -> list[int]:
        """The ids that end a reply: the model's own, and the template's end of a turn if that is one token."""
        closing = self._tokenizer.encode(self._end_of_turn).tolist() if self._end_of_turn else []
        return list(dict.fromkeys(self._tokenizer.stops + (closing if len(closing) == 1 else [])))

    def answer_in(self, reply: str) -> str:
        """Return a reply without the template's own text or reasoning before it, and without the end of its turn."""
        if self._template and self._template.start_of_answer:
            reply = reply.split(self._template.start_of_answer, maxsplit=1)[-1]
        return self.up_to_end_of_turn(reply)

    def up_to_end_of_turn(self, reply: str) -> str:
        if not (ending := self._end_of_turn):
            return reply.strip()
        if ending in self._added_stops:  # writing stops at that token, so within a reply this is plain text
            return reply.strip().removesuffix(ending).strip()
        return reply.partition(ending)[0].strip()

    def transcript(self, row: Row, columns: DialogueColumns, encode: Encoder) -> Transcript:
        if columns.is_chat:
            return self.of_chat(chat_of(row, columns, encode), row, encode)
        assert columns.response is not None
        return self.joined([(read_prompt(row, columns), read_text(row, columns.response), True)], encode)

    def of_chat(self, chat: Sequence[Message], row: Row, encode: Encoder) -> Transcript:
        """Tokenise a chat. Its row may give the template more, such as the tools."""
        if not any(message.is_reply for message in chat):
            raise InputError(f"{row.place}: no message is the assistant's; mend or remove that row")
        if self._template is None:
            note_plain(chat, row, encode)
            return self.joined(_as_lines(chat, row), encode, "message")
        if (marks := self._template.split_marks) and encode.special.reading != "tokens":
            raise InputError(
                f"the tokenizer has split_special_tokens on, so its chat template's {' '.join(marks)} would be plain "
                'text, and the model would not learn to stop; set "split_special_tokens": false in its '
                "tokenizer_config.json"
            )
        transcript = self._apply(self._template.transcript, chat, row, encode)
        encode.note_tokens(_contents(chat), transcript.tokens)
        for reply in transcript.replies:
            if reply.is_learnt:
                encode.note_response(reply.text, transcript.tokens[reply.start : reply.stop])
        encode.checked(transcript.tokens)
        return transcript

    def prompt(self, row: Row, columns: DialogueColumns, encode: Encoder) -> list[int]:
        """Return the tokens of a row that has no response yet."""
        if columns.is_chat:
            return self.prompt_of_chat(chat_of(row, columns, encode), row, encode)
        return _before_last_reply(self.joined([(read_prompt(row, columns), "", True)], encode))

    def prompt_of_chat(self, chat: Sequence[Message], row: Row, encode: Encoder) -> list[int]:
        if self._template is None:
            note_plain(chat, row, encode)
            return _before_last_reply(self.joined(_as_lines([*chat, EMPTY_REPLY], row), encode, "message"))
        tokens = self._apply(self._template.prompt, chat, row, encode)
        encode.note_tokens(_contents(chat), tokens)
        return encode.checked(tokens)

    @cached_property
    def _added_stops(self) -> list[str]:
        added = getattr(self._tokenizer, "added_tokens", {})
        return [added[id].content for id in self.stops if id in added]

    @property
    def _end_of_turn(self) -> str | None:
        return self._template.end_of_turn() if self._template else None

    def _apply(self, method: Callable[..., Result], chat: Sequence[Message], row: Row, encode: Encoder) -> Result:
        """Call one of the template's methods on a row's chat, and record what of the row the template leaves out."""
        assert self._template is not None
        keywords, stripped = template_keywords(row), self._stripped(chat)
        disguise = _disguised(stripped, keywords, encode)
        try:
            with encode.naming_the_row():
                result = method(stripped, keywords, disguise)
                _note(encode, *self._template.unused(chat, keywords))
        except TemplateError as error:
            raise InputError(f"{row.place}: the tokenizer's chat template {error}") from None
        return result

    def _stripped(self, chat: Sequence[Message]) -> Sequence[Message]:
        if not self._strips_messages:
            return chat
        return [replace(each, fields=each.fields | {"content": each.fields["content"].strip()}) for each in chat]

    def joined(self, turns: Sequence[Turn], encode: Encoder, role: Role = "input") -> Transcript:
        """Tokenise turns with no template. `role` is that of what is given."""
        eod = self._tokenizer.eod
        tokens: list[int] = []
        replies = []
        for given, response, is_learnt in turns:
            tokens = self._tokenizer.opened(tokens + (encode(given, role=role) or [eod or 0]))
            start = len(tokens)
            tokens += encode(response, given, "response" if is_learnt else role)
            stop = len(tokens)
            tokens += [] if eod is None else [eod]
            replies.append(Reply(start, stop, len(tokens), response.strip(), is_learnt))
        return Transcript(tokens, replies)


def _disguised(chat: Sequence[Message], keywords: dict[str, Any], encode: Encoder) -> Disguise | None:
    """Return a `Disguise` if the chat, its calls or its tools spell a special token that is to be read as text."""

    def disguised(value: Any, role: Role = "message") -> Any:
        if isinstance(value, dict):
            return {disguised(name): disguised(each) for name, each in value.items()}
        if isinstance(value, list):
            return [disguised(each) for each in value]
        if not (isinstance(value, str) and (spelt := encode.read_as_text(value, role))):
            return value
        characters = list(value)
        for each in spelt:
            characters[each.stop - 1] = "y" if value[each.stop - 1].lower() == "x" else "x"
        return "".join(characters)

    if not encode.special.watched:
        return None
    fields = [
        {
            name: disguised(value, "response" if name == "content" and _ends_a_reply(message) else "message")
            for name, value in message.fields.items()
        }
        for message in chat
    ]
    others = keywords | {name: disguised(keywords[name]) for name in ("tools", "documents") if name in keywords}
    is_same = fields == [message.fields for message in chat] and others == keywords
    return None if is_same else Disguise(encode.special, fields, others)


def _ends_a_reply(message: Message) -> bool:
    return message.is_reply and not message.has_calls


def _contents(chat: Sequence[Message]) -> str:
    return " ".join(message.fields["content"] for message in chat)


def chat_of(row: Row, columns: DialogueColumns, encode: Encoder) -> list[Message]:
    """Return a row's messages, and record which of its texts they lack."""
    chat = read_chat(row, columns)
    encode.unused |= unread_parts(row, columns, chat)
    return chat


def note_plain(chat: Sequence[Message], row: Row, encode: Encoder) -> None:
    """Record all that only a chat template could use, for a chat that is written without one."""
    columns = [name for name in TEMPLATE_NAMES if row.cells.get(name)]
    _note(encode, [key for message in chat for key in message.other_keys], columns)


def _note(encode: Encoder, keys: Sequence[str], columns: Sequence[str]) -> None:
    encode.unused |= {*(f"{key} of a message" for key in keys), *(f"column {name}" for name in columns)}


def as_one_text(chat: Sequence[Message], row: Row) -> str:
    """Return a chat as the prompt of an encoder: a lone question as it is, and else as `Role: text` lines."""
    if len(chat) == 1:
        return chat[0].fields["content"].strip()
    return "".join(given + reply for given, reply, _ in _as_lines([*chat, EMPTY_REPLY], row)).strip()


def _before_last_reply(whole: Transcript) -> list[int]:
    return whole.tokens[: whole.replies[-1].start]


def _as_lines(chat: Sequence[Message], row: Row) -> list[Turn]:
    """Format a chat as `Role: text` lines. A reply includes the space before it, as tokenizers expect."""
    if any(message.has_calls for message in chat):
        raise InputError(f"{row.place}: a message calls a tool, and {NO_TEMPLATE}")
    turns, given = [], ""
    for message in chat:
        role = message.role.capitalize()
        content = message.fields["content"].strip()
        if message.is_reply:
            turns.append((f"{given}{role}:", f" {content}", message.is_learnt))
            given = "\n"
        else:
            given += f"{role}: {content}\n"
    return turns
