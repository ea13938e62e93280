"""Finds the prompt and the two replies in a row of preferences, and tokenises both."""

import operator
from dataclasses import dataclass
from itertools import takewhile
from typing import Self

import numpy as np

from megatrain.data.chats.dialogues import (
    CHAT_EXTRAS,
    DialogueColumns,
    check_no_passage_is_left_out,
    holds_messages,
    pair_columns,
)
from megatrain.data.chats.messages import Message
from megatrain.data.chats.transcripts import Transcriber, chat_of
from megatrain.data.collate import Tokens
from megatrain.data.tables.cells import cell
from megatrain.data.tables.framing import Encoder, Frame
from megatrain.data.tables.table import Row, Table
from megatrain.data.text.packing import NO_LABEL
from megatrain.errors import InputError

_Marked = tuple[list[int], list[range]]  # a side's ids, and the places of those that the model would write


@dataclass(frozen=True)
class PairColumns:
    prompts: list[str]  # none, if both replies begin with the prompt
    chosen: str
    rejected: str
    is_chat: bool

    @classmethod
    def choose(cls, table: Table, prompts: tuple[str, ...], chosen: str | None, rejected: str | None) -> Self:
        """Choose the table's columns. The arguments come from the flags, and override any guess."""
        named, chosen, rejected = pair_columns(table, prompts, chosen, rejected)
        is_chat = any(holds_messages(table.rows[0].cells.get(name)) for name in [*named, chosen, rejected])
        if named and not (prompts or is_chat):
            check_no_passage_is_left_out(table, named, chosen, rejected)
        return cls(named, chosen, rejected, is_chat)

    @property
    def used(self) -> list[str]:
        return [*self.prompts, self.chosen, self.rejected, *(CHAT_EXTRAS if self.is_chat else [])]

    def side(self, reply: str) -> DialogueColumns:
        return DialogueColumns([*self.prompts, reply], None, is_chat=True)


class PairReader:
    """Gives the tokens that TRL's `DPOTrainer` would. What both sides begin with cancels out of the loss."""

    def __init__(self, columns: PairColumns, frame: Frame) -> None:
        self._columns = columns
        self._frame = frame
        self._tokenizer = frame.tokenizer
        self._transcriber = Transcriber(frame.tokenizer)

    def read(self, row: Row, encode: Encoder) -> tuple[list[Tokens], Tokens | None]:
        """Return the chosen sequence and the rejected one, labelled from where they part.

        If the replies begin alike, a third sequence has that shared start labelled.
        """
        replies = [self._columns.chosen, self._columns.rejected]
        for name in replies:
            if (value := row.cells.get(name)) in (None, []) or (isinstance(value, str) and not value.strip()):
                raise InputError(f"{row.place}: the {name} reply is missing; mend or remove that row")
        if self._columns.is_chat:
            chats = [chat_of(row, self._columns.side(name), encode) for name in replies]
            _check_chats(chats, replies, row.place)
            sides = [self._of_chat(chat, row, encode) for chat in chats]
        else:
            sides = [self._of_texts(row, name, encode) for name in replies]
        (chosen, replies_at), (rejected, _) = sides
        if chosen == rejected:
            raise InputError(f"{row.place}: the {' and '.join(replies)} replies are the same; mend or remove that row")
        shared = sum(takewhile(bool, map(operator.eq, chosen[:-1], rejected[:-1])))
        first = self._start_of_reply(row, chosen, replies_at, shared)
        start = _sequence(chosen[:shared], replies_at, first) if max(1, first) < shared else None
        return [_sequence(ids, written, shared) for ids, written in sides], start

    def _start_of_reply(self, row: Row, ids: list[int], written: list[range], shared: int) -> int:
        """Return where the reply begins in which the sides part. With no prompt, all that texts share is the prompt."""
        if self._columns.is_chat:
            return next((span.start for span in written if span.stop > shared), shared)
        if not (prompt := self._prompt(row)):
            return shared
        own = self._tokenizer.opened(Encoder(self._frame, row.place)(prompt))
        return sum(takewhile(bool, map(operator.eq, own, ids)))  # a token may span the prompt's end

    def _of_chat(self, chat: list[Message], row: Row, encode: Encoder) -> _Marked:
        transcript = self._transcriber.of_chat(chat, row, encode)
        *earlier, last = transcript.replies
        places = [range(reply.start, reply.end) for reply in earlier]
        return transcript.tokens, [*places, range(last.start, len(transcript.tokens))]

    def _prompt(self, row: Row) -> str:
        """Return the prompt. As in `sft`, a line feed joins it to its replies, unless white space already does."""
        parts = [_raw(row, name) for name in self._columns.prompts if row.cells.get(name) not in (None, "")]
        if self._columns.prompts and not parts:
            raise InputError(f"{row.place}: {self._columns.prompts[-1]} is missing; mend that row")
        prompt = "\n".join(parts)
        starts = [_raw(row, name)[0] for name in (self._columns.chosen, self._columns.rejected)]
        if prompt and not any(character.isspace() for character in [prompt[-1], *starts]):
            prompt += "\n"
        return prompt

    def _length_of_shared_prompt(self, row: Row) -> int:
        """Return how many characters both texts begin with, short of any special token in which they part."""
        texts = [_raw(row, name) for name in (self._columns.chosen, self._columns.rejected)]
        shared = sum(takewhile(bool, map(operator.eq, *texts)))
        encode = Encoder(self._frame, row.place)
        with encode.naming_the_row():
            spelt = [each for text in texts for found in encode.special.find(text, "input") for each in found]
        return min((each.start for each in spelt if each.start < shared < each.stop), default=shared)

    def _of_texts(self, row: Row, column: str, encode: Encoder) -> _Marked:
        prompt = self._prompt(row)
        eod = self._tokenizer.eod
        reply = _raw(row, column)
        start = 0 if prompt else self._length_of_shared_prompt(row)
        ids = self._tokenizer.opened(encode.joined([(prompt + reply[:start], "input"), (reply[start:], "response")]))
        ids = ids if prompt or self._tokenizer.opening else [eod or 0, *ids]
        ids += [] if eod in (None, ids[-1]) else [eod or 0]
        return ids, [range(1, len(ids))]


def _raw(row: Row, column: str) -> str:
    text = cell(row, column)  # which refuses what is no text
    return value if isinstance(value := row.cells[column], str) else text


def _check_chats(chats: list[list[Message]], names: list[str], place: str) -> None:
    for chat, name in zip(chats, names, strict=True):
        last = chat[-1]
        if not (last.is_reply and (last.has_calls or last.fields["content"].strip())):
            raise InputError(f"{place}: the {name} reply is missing from the end of its chat; mend or remove that row")
    for one, other in zip(*chats, strict=False):
        if one.fields != other.fields:
            if not (one.is_reply and other.is_reply):
                raise InputError(f"{place}: the {' and '.join(names)} chats have different prompts; mend that row")
            return


def _sequence(ids: list[int], written: list[range], first: int) -> Tokens:
    tokens = np.array(ids, np.int64)
    labels = np.full(len(ids), NO_LABEL)
    for span in written:
        own = slice(max(first, span.start), span.stop)
        labels[own] = tokens[own]
    return {"tokens": tokens[:-1], "labels": labels[1:]}
