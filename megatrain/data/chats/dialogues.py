"""Finds the prompts and responses, or the chats, in the rows of a table for supervised finetuning."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, Self

from megatrain.config.settings import TableSettings
from megatrain.data.chats.messages import LEARN_MARKS, Message, is_marked_to_learn, read_messages, truth_of
from megatrain.data.chats.serialised import parsed, with_chats
from megatrain.data.chats.tools import as_functions, without_padding, without_stray_nulls
from megatrain.data.tables.cells import cell
from megatrain.data.tables.columns import is_id, is_id_name, values_of
from megatrain.data.tables.table import CHAT_NAMES, TEXT_NAMES, Row, Table
from megatrain.errors import InputError

_SYSTEM_NAMES = ["system", "system_prompt"]
_PROMPT_NAMES = [*_SYSTEM_NAMES, "instruction", "prompt", "context", "question", "query", "problem", "input"]
_ASK_NOTHING = {*_SYSTEM_NAMES, "context"}
_OPTIONAL_PROMPT_NAMES = {*_ASK_NOTHING, "input"}
_INSTRUCTING_ROLES = ("system", "developer")
_RESPONSE_NAMES = ["response", "completion", "output", "answer", "solution", "target", "summary"]
_PASSAGE_NAMES = [*TEXT_NAMES, "passage", "paragraph", "article", "story", "dialogue"]
# The columns that `apply_chat_template` takes too.
TEMPLATE_NAMES = ["tools", "functions", "documents", "chat_template_kwargs"]
CHAT_EXTRAS = [*_SYSTEM_NAMES, *TEMPLATE_NAMES]
_REPLY = "(response|answer|completion|output|text)"
_CHOSEN = re.compile(rf"({_REPLY}[_ ])?(chosen|preferred|accepted)([_ ]{_REPLY})?")
_REJECTED = re.compile(r"(.*[_ ])?(rejected|dispreferred)([_ ].*)?")
_WORSE = re.compile(rf"({_REPLY}[_ ])?(rejected|dispreferred)([_ ]{_REPLY})?")
_VERDICT = re.compile(r"(is_)?(chosen|preferred|accepted|rejected)")
_NEVER_CLASSES = {"true", "false", "chosen", "accepted", "rejected", "desirable", "undesirable"}


@dataclass(frozen=True)
class DialogueColumns:
    """The columns of a table that hold its prompts and responses, or its chats."""

    prompts: list[str]  # for a chat, these are all its columns, and the last one holds the replies to learn
    response: str | None
    is_chat: bool = False

    @classmethod
    def choose(cls, table: Table, settings: TableSettings, needs_response: bool) -> Self:
        prompts = [table.column(name, "--text-columns") for name in settings.text_columns]
        response = table.column(settings.label_column, "--label-column") if settings.label_column else None
        if chat := _chat_columns(table, prompts, response):
            return cls(chat, None, is_chat=True)
        columns = cls(*_plain_columns(table, prompts, response or _named_response(table, prompts), needs_response))
        if not prompts:
            check_no_passage_is_left_out(table, columns.prompts, columns.response)
        return columns

    def within(self, table: Table, settings: TableSettings, needs_response: bool) -> Self:
        """Find these training columns in another table. If it has none of their names, choose its columns afresh."""
        prompts = [name for name in self.prompts if name in table.columns]
        if self.is_chat or not table.has_header or not prompts:
            if not (needs_response or table.has_column(settings.label_column or "")):
                settings = replace(settings, label_column=None)  # a test file may lack the responses
            return self.choose(table, settings, needs_response)
        for name in self.prompts:
            if name not in _OPTIONAL_PROMPT_NAMES:
                table.column(name, "--text-columns")  # which refuses a table that lacks it
        has_responses = any(row.cells.get(self.response or "") not in (None, "") for row in table.rows)
        if not (has_responses or needs_response):
            return type(self)(prompts, None)
        return type(self)(prompts, table.column(self.response or "response", "--label-column"))

    def marks(self, table: Table) -> list[str]:
        """Return the columns that say whether a row is to be learnt."""
        named = [*(name for name in LEARN_MARKS if name in table.columns), *_verdicts(table)]
        marks = [name for name in named if name not in (*self.prompts, self.response)]
        if "label" in marks:
            labels = set(values_of(table, "label")) - {""}
            if not labels & {"true", "false"} and any(truth_of(label) is None for label in labels):
                marks.remove("label")  # it holds classes
            elif labels - _NEVER_CLASSES:
                raise InputError(
                    f"{table.path}: the column label could hold classes, or mark the rows to learn; write true and "
                    "false for marks, or rename it"
                )
        return marks

    def used(self, table: Table) -> list[str | None]:
        """Return the columns that are read, though a row or the chat template may pass one over."""
        return [*self.prompts, self.response, *self.marks(table), *(CHAT_EXTRAS if self.is_chat else [])]


def check_no_passage_is_left_out(table: Table, prompts: Sequence[str], *responses: str | None) -> None:
    """Raise if an unused column looks like part of the prompt. Alpaca's `text`, which repeats the row, does not."""
    first = {name: str(value).strip() for name, value in table.rows[0].cells.items()}
    parts = [first.get(name or "", "") for name in (*prompts, responses[0])]
    for name in table.columns:
        is_unused = name in _PASSAGE_NAMES and name not in (*prompts, *responses)
        if is_unused and not all(part in first.get(name, "") for part in parts):
            raise InputError(
                f"{table.path}: the column {name} may or may not belong in the prompt, beside "
                f"{' and '.join(prompts)}; name the prompt's columns with --text-columns"
            )


def pair_columns(
    table: Table, prompts: Sequence[str], chosen: str | None, rejected: str | None
) -> tuple[list[str], str, str]:
    """Return the columns of a preference pair: the prompt's, the better reply's and the worse one's."""
    worse = [name for name in table.columns if _WORSE.fullmatch(name)]
    if len(worse) > 1 and not rejected and "rejected" not in worse:
        raise _ambiguous(table, worse, "the rejected reply", "--rejected-column")
    chosen = table.column(chosen or _chosen(table) or "chosen", "--label-column")
    rejected = table.column(rejected or (worse[0] if len(worse) == 1 else "rejected"), "--rejected-column")
    if prompts:
        return [table.column(name, "--text-columns") for name in prompts], chosen, rejected
    first = table.rows[0].cells
    is_chat = holds_messages(first.get(chosen))
    named = [name for name in _PROMPT_NAMES if name in table.columns and not (is_chat and name in _SYSTEM_NAMES)]
    if isinstance(first.get(chosen), list) and len(first[chosen]) > 1:  # whose `messages` only repeats the chosen chat
        return named, chosen, rejected
    if chats := [name for name in CHAT_NAMES if name in table.columns]:
        return chats[:1], chosen, rejected
    others = [name for name in table.columns if name not in (chosen, rejected) and _could_be_text(table, name)]
    unnamed = [name for name in others if name not in _PROMPT_NAMES and isinstance(first.get(name), str | list)]
    if unnamed and set(named) <= _ASK_NOTHING:
        raise InputError(f"{table.path}: the column {unnamed[0]} may be the prompt; name it with --text-columns")
    return named, chosen, rejected


def as_dialogues(table: Table) -> Table:
    """Parse the chats that cells hold as text, and give each of Self-Instruct's `instances` a row."""

    def has_instances(row: Row) -> bool:
        own = row.cells.get("instances")
        return bool(own) and isinstance(own, list) and all(isinstance(one, dict) for one in own)

    if not all(map(has_instances, table.rows)):
        return with_chats(table)
    return table.with_rows(
        Row(row.place, {name: value for name, value in row.cells.items() if name != "instances"} | one)
        for row in table.rows
        for one in row.cells["instances"]
    )


def read_prompt(row: Row, columns: DialogueColumns) -> str:
    """Return the prompt's parts, on a line each."""
    if not (parts := [read_text(row, name) for name in columns.prompts if row.cells.get(name) is not None]):
        raise InputError(f"{row.place}: {columns.prompts[0]} is missing; mend that row")
    return "\n".join(filter(None, parts)) + "\n"


def read_text(row: Row, column: str) -> str:
    """Return a cell's text. A text of several lines keeps its indentation, as code needs."""
    text = cell(row, column)
    raw = row.cells[column]
    return raw.rstrip().lstrip("\r\n") if isinstance(raw, str) and "\n" in raw else text


def read_chat(row: Row, columns: DialogueColumns) -> list[Message]:
    """Return a row's messages. Replies in earlier columns, or before a chosen chat's last reply, are only context."""
    *earlier, last = columns.prompts
    chat = read_messages(row, last, role_of_text="assistant" if earlier else None)
    if _CHOSEN.fullmatch(last) and not chat[0].is_reply:
        chat[:-1] = _as_context(chat[:-1])
    if earlier:
        chat = _after_prompt(row, earlier, chat)
    system = next((name for name in _SYSTEM_NAMES if row.cells.get(name)), None)
    if system and chat[0].role not in _INSTRUCTING_ROLES:
        chat[:0] = read_messages(row, system, role_of_text="system")
    return [_without_stray_arguments(message, row) if message.has_calls else message for message in chat]


def _without_stray_arguments(message: Message, row: Row) -> Message:
    calls = without_stray_nulls(message.fields["tool_calls"], template_keywords(row).get("tools", []))
    return replace(message, fields=message.fields | {"tool_calls": calls})


def unread_parts(row: Row, columns: DialogueColumns, chat: Sequence[Message]) -> set[str]:
    """Name the row's texts that its chat lacks. A chat that has its own system message or prompt takes no other."""
    said = "".join("".join(message.fields["content"].split()) for message in chat)
    texts = {name: row.cells.get(name) for name in (*_SYSTEM_NAMES, *columns.prompts[:-1])}
    unread = [name for name, text in texts.items() if isinstance(text, str) and "".join(text.split()) not in said]
    has_both = row.cells.get("tools") and row.cells.get("functions")
    return {f"column {name}" for name in [*unread, *(["functions"] if has_both else [])]}


def template_keywords(row: Row) -> dict[str, Any]:
    """Return what the row gives the chat template beside its messages."""
    found = {name: row.cells[name] for name in TEMPLATE_NAMES if row.cells.get(name)}
    try:
        found = {name: parsed(value) if isinstance(value, str) else value for name, value in found.items()}
        keywords = dict(found.pop("chat_template_kwargs", {}))
    except (ValueError, TypeError, RecursionError):
        raise InputError(f"{row.place}: {' or '.join(found)} is not valid JSON; mend that row") from None
    is_bare = "functions" in found or "conversations" in row.cells
    if tools := found.pop("tools", None) or found.pop("functions", None):
        if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
            raise InputError(f"{row.place}: tools must list an object for each function; mend that row")
        found["tools"] = without_padding(as_functions(tools) if is_bare else tools)
    return keywords | {name: value for name, value in found.items() if value}


def is_to_learn(row: Row, marks: list[str]) -> bool:
    is_rejected = any(truth_of(row.cells.get(name)) for name in marks if _REJECTED.fullmatch(name))
    others = [name for name in marks if not _REJECTED.fullmatch(name)]
    return is_marked_to_learn(row.cells, others, row.place) and not is_rejected


def _after_prompt(row: Row, prompt_columns: list[str], messages: list[Message]) -> list[Message]:
    """Return the whole chat. The `messages` either continue the prompt, or begin by repeating it."""
    instructions = list(takewhile(lambda message: message.role in _INSTRUCTING_ROLES, messages))
    turns = messages[len(instructions) :]
    if not any(holds_messages(row.cells.get(name)) for name in prompt_columns):
        if turns and turns[0].role == "user":
            return messages
        texts = [row.cells[name] for name in prompt_columns if row.cells.get(name) not in (None, "")]
        joined = Row(row.place, {prompt_columns[0]: "\n".join(map(str, texts)) if texts else None})
        return [*instructions, *read_messages(joined, prompt_columns[0], role_of_text="user"), *turns]

    prompt = _as_context([message for name in prompt_columns for message in read_messages(row, name, "user")])
    prompt_instructions = list(takewhile(lambda message: message.role in _INSTRUCTING_ROLES, prompt))
    prompt_turns = prompt[len(prompt_instructions) :]
    if not (prompt_turns and turns and _gist(prompt_turns[0]) == _gist(turns[0])):
        return [*prompt, *messages]
    repeated = min(len(prompt_turns), len(turns) - 1)  # the last turn is always the one to learn
    return [*(instructions or prompt_instructions), *_as_context(turns[:repeated]), *turns[repeated:]]


def _gist(message: Message) -> tuple[str, str]:
    return message.role, message.fields["content"].strip()


def _as_context(messages: list[Message]) -> list[Message]:
    return [replace(message, is_learnt=False) for message in messages]


def _plain_columns(
    table: Table, prompts: list[str], response: str | None, needs_response: bool
) -> tuple[list[str], str | None]:
    """Return the columns of the prompt and of the response. A column with an unusual name takes a role that is open."""
    named = prompts or [name for name in _PROMPT_NAMES if name in table.columns and name != response]
    lacks_question = not prompts and set(named) <= _ASK_NOTHING
    unnamed = [name for name in table.columns if name not in (*named, response) and _could_be_text(table, name)]
    texts = [name for name in unnamed if not is_id(table, name)]  # a response may be a number, but no prompt is

    question = texts[:1] if lacks_question else []
    if response is None and (needs_response or len(texts) > len(question)):
        response = _only_response(table, question, unnamed)
    questions = [name for name in texts if name != response] if lacks_question else []
    if len(questions) > 1:
        raise _ambiguous(table, questions, "the prompt", "--text-columns")
    if not named + questions:
        raise InputError(
            f"{table.path}, line 1: no prompt among the columns {', '.join(table.columns)}; give a prompt and a "
            "response, or messages"
        )
    return named + questions, response


def _chat_columns(table: Table, prompts: list[str], response: str | None) -> list[str]:
    """Return the columns of a chat, or none if no cell holds messages."""
    first = table.rows[0].cells
    start = prompts or [name for name in CHAT_NAMES if name in table.columns][:1]
    if not start:
        named = [name for name in _PROMPT_NAMES if name in table.columns and name not in (*_SYSTEM_NAMES, response)]
        start = [name for name in named if holds_messages(first.get(name))][:1] or named
    end = response or _chosen(table)
    if not (end or _is_whole_chat(table, start)):
        end = _named_response(table, start)
    names = list(dict.fromkeys(name for name in [*start, end] if name in table.columns))
    return names if any(holds_messages(first.get(name)) for name in names) else []


def _is_whole_chat(table: Table, columns: list[str]) -> bool:
    """Return whether these columns hold the replies too, so that an `answer` beside them is only a remark."""
    if not columns or columns == ["prompt"] or not holds_messages(table.rows[0].cells.get(columns[-1])):
        return False
    return any(read_messages(row, columns[-1], "assistant")[-1].is_reply for row in table.rows)


def holds_messages(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, dict) and bool(value.keys() & {"role", "from"}))


def _verdicts(table: Table) -> list[str]:
    """Return the columns such as `accepted` that say yes or no of a row, unless they are a pair of replies."""
    named = filter(_VERDICT.fullmatch, table.columns)
    verdicts = [name for name in named if all(truth_of(value) is not None for value in values_of(table, name) if value)]
    has_response = any(name in table.columns for name in (*_RESPONSE_NAMES, *CHAT_NAMES[:1]))
    is_pair = {"chosen", "rejected"} <= set(table.columns) and not has_response
    return [] if is_pair else verdicts


def _chosen(table: Table) -> str | None:
    chosen = [name for name in table.columns if _CHOSEN.fullmatch(name) and name not in _verdicts(table)]
    return "chosen" if "chosen" in chosen else _at_most_one(table, chosen)


def _named_response(table: Table, prompts: list[str]) -> str | None:
    named = [name for name in _RESPONSE_NAMES if name in table.columns and name not in prompts]
    return _chosen(table) or _at_most_one(table, named)


def _at_most_one(table: Table, responses: list[str]) -> str | None:
    """Return the one column that could be the response, if there is one. Raise if there are several."""
    if len(responses) > 1:
        raise _ambiguous(table, responses, "the response", "--label-column")
    return next(iter(responses), None)


def _only_response(table: Table, question: list[str], others: list[str]) -> str | None:
    """Return the one column that is left. One of numbers counts only if there is no other."""
    left = [name for name in others if name not in question]
    if (response := _at_most_one(table, [name for name in left if not is_id(table, name)] or left)) is not None:
        return response
    # The only text beside a `context` or a `system` message answers it.
    return question[0] if question else table.column("response", "--label-column")


def _could_be_text(table: Table, name: str) -> bool:
    is_mark = (name in LEARN_MARKS and name != "label") or name in _verdicts(table)
    return not (is_id_name(name) or is_mark or _REJECTED.fullmatch(name))


def _ambiguous(table: Table, columns: list[str], what: str, flag: str) -> InputError:
    return InputError(f"{table.path}: each of the columns {', '.join(columns)} could be {what}; choose with {flag}")
