"""Turns a row of prompts and responses, or a chat, into tokens with the replies marked."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from megatrain.data.chats.dialogues import DialogueColumns, read_chat, read_prompt, read_text, template_keywords
from megatrain.data.chats.messages import Message
from megatrain.data.chats.template import ChatTemplate, Reply, TemplateError, Transcript
from megatrain.data.tables.framing import Encoder
from megatrain.data.tables.table import Row
from megatrain.data.tokenizers.kinds import Tokenizer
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
        return (reply.partition(self._end_of_turn)[0] if self._end_of_turn else reply).strip()

    def transcript(self, row: Row, columns: DialogueColumns, encode: Encoder) -> Transcript:
        if not columns.is_chat:
            assert columns.response is not None
            return self._joined([(read_prompt(row, columns), read_text(row, columns.response), True)], encode)
        chat = self._chat(row, columns)
        if not any(message.is_reply for message in chat):
            raise InputError(f"{row.place}: no message is the assistant's; mend or remove that row")
        if self._template is None:
            return self._joined(_as_lines(chat), encode)
        keywords = template_keywords(row)
        with _naming(row, encode):
            transcript = self._template.transcript(chat, keywords)
        encode.checked(transcript.tokens)
        return transcript

    def prompt(self, row: Row, columns: DialogueColumns, encode: Encoder) -> list[int]:
        """Return the tokens of a row that has no response yet."""
        if not columns.is_chat:
            whole = self._joined([(read_prompt(row, columns), "", True)], encode)
        elif self._template is None:
            whole = self._joined(_as_lines([*self._chat(row, columns), _EMPTY_REPLY]), encode)
        else:
            chat = self._chat(row, columns)
            keywords = template_keywords(row)
            with _naming(row, encode):
                tokens = self._template.prompt(chat, keywords)
            return encode.checked(tokens)
        return whole.tokens[: whole.replies[-1].start]

    @property
    def _end_of_turn(self) -> str | None:
        return self._template.end_of_turn() if self._template else None

    def _chat(self, row: Row, columns: DialogueColumns) -> list[Message]:
        chat = read_chat(row, columns)
        if not self._strips_messages:
            return chat
        return [replace(each, fields=each.fields | {"content": each.fields["content"].strip()}) for each in chat]

    def _joined(self, turns: Sequence[Turn], encode: Encoder) -> Transcript:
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


_EMPTY_REPLY = Message({"role": "assistant", "content": ""})


def _as_lines(chat: Sequence[Message]) -> list[Turn]:
    """Format a chat as `Role: text` lines. A reply includes the space before it, as tokenizers expect."""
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
        raise InputError(f"{row.place}: the tokenizer's chat template {error}; mend that row") from None
