"""Turns a row of prompts and responses, or a chat, into tokens with the replies marked."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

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
from megatrain.data.chats.template import EMPTY_REPLY, ChatTemplate, Reply, TemplateError, Transcript
from megatrain.data.tables.framing import Encoder
from megatrain.data.tables.table import Row
from megatrain.data.tokenizers.kinds import NO_TEMPLATE, Tokenizer
from megatrain.errors import InputError

Turn = tuple[str, str, bool]  # what is given, the response to it, and whether that is learnt


class Transcriber:
    """Tokenises the rows of `sft`. Chats follow the tokenizer's template; otherwise end-of-document ends each reply."""

    def __init__(self, tokenizer: Tokenizer, strips_messages: bool = False) -> None:
        self._tokenizer = tokenizer
        self._strips_messages = strips_messages
        self._template = ChatTemplate.of(tokenizer)

    @property
    def chat_style(self) -> str:
        return "the tokenizer's chat template" if self._template else "'Role: text' lines, for lack of a template"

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
        return (reply.partition(self._end_of_turn)[0] if self._end_of_turn else reply).strip()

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
            return self.joined(_as_lines(chat, row), encode)
        keywords = template_keywords(row)
        with _naming(row, encode):
            transcript = self._template.transcript(self._stripped(chat), keywords)
            _note(encode, *self._template.unused(chat, keywords))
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
            return _before_last_reply(self.joined(_as_lines([*chat, EMPTY_REPLY], row), encode))
        keywords = template_keywords(row)
        with _naming(row, encode):
            tokens = self._template.prompt(self._stripped(chat), keywords)
            _note(encode, *self._template.unused(chat, keywords))
        return encode.checked(tokens)

    @property
    def _end_of_turn(self) -> str | None:
        return self._template.end_of_turn() if self._template else None

    def _stripped(self, chat: Sequence[Message]) -> Sequence[Message]:
        if not self._strips_messages:
            return chat
        return [replace(each, fields=each.fields | {"content": each.fields["content"].strip()}) for each in chat]

    def joined(self, turns: Sequence[Turn], encode: Encoder) -> Transcript:
        eod = self._tokenizer.eod
        tokens: list[int] = []
        replies = []
        for given, response, is_learnt in turns:
            tokens = self._tokenizer.opened(tokens + (encode(given) or [eod or 0]))
            start = len(tokens)
            tokens += encode(response, given)
            stop = len(tokens)
            tokens += [] if eod is None else [eod]
            replies.append(Reply(start, stop, len(tokens), response.strip(), is_learnt))
        return Transcript(tokens, replies)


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


@contextmanager
def _naming(row: Row, encode: Encoder) -> Iterator[None]:
    try:
        with encode.naming_the_row():
            yield
    except TemplateError as error:
        raise InputError(f"{row.place}: the tokenizer's chat template {error}") from None
