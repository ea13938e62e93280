"""Finds the prompts and responses, or the chats, in the rows of a table for supervised finetuning."""

import json
import re
from dataclasses import dataclass, replace
from typing import Any, Self

from megatrain.config.settings import TableSettings
from megatrain.data.columns import is_id, is_id_name
from megatrain.data.labels import cell
from megatrain.data.messages import LEARN_MARKS, Message, is_marked_to_learn, read_messages, truth_of
from megatrain.data.tables import Row, Table
from megatrain.errors import InputError

_CHAT_NAMES = ["messages", "conversations", "conversation"]
_SYSTEM_NAMES = ["system", "system_prompt"]
_PROMPT_NAMES = [*_SYSTEM_NAMES, "instruction", "prompt", "context", "question", "query", "problem", "input"]
_ASK_NOTHING = {*_SYSTEM_NAMES, "context"}
_RESPONSE_NAMES = ["response", "completion", "output", "answer", "solution", "target", "summary"]
_TEMPLATE_NAMES = ["tools", "documents", "chat_template_kwargs"]  # columns that `apply_chat_template` takes too
_REPLY = "(response|answer|completion|output|text)"
_CHOSEN = re.compile(rf"({_REPLY}[_ ])?(chosen|preferred|accepted)([_ ]{_REPLY})?")
_REJECTED = re.compile(r"(.*[_ ])?(rejected|dispreferred)([_ ].*)?")


@dataclass(frozen=True)
class DialogueColumns:
    prompts: list[str]  # or the columns of a chat, whose last has the replies to learn
    response: str | None
    is_chat: bool = False

    @classmethod
    def choose(cls, table: Table, settings: TableSettings, needs_response: bool) -> Self:
        prompts = [table.column(name, "--text-columns") for name in settings.text_columns]
        response = None
        if settings.label_column and (needs_response or settings.label_column.lower() in table.columns):
            response = table.column(settings.label_column, "--label-column")
        if chat := _chat_columns(table, prompts, response):
            return cls(chat, None, is_chat=True)

        response = response or _named_response(table, prompts)
        named = prompts or [name for name in _PROMPT_NAMES if name in table.columns and name != response]
        needs_question = not (prompts or set(named) - _ASK_NOTHING)
        others = [name for name in table.columns if name not in (*named, response) and _could_be_text(table, name)]
        questions = [name for name in others if not is_id(table, name)]  # a response may be a number, but no prompt is
        if response is None and (needs_response or len(questions) > int(needs_question)):
            response = _only_response(table, questions[:1] if needs_question else [], others)
        questions = [name for name in questions if name != response] if needs_question else []
        if len(questions) > 1:
            raise _ambiguous(table, questions, "the prompt", "--text-columns")
        if not named + questions:
            raise InputError(
                f"{table.path}, line 1: no prompt among the columns {', '.join(table.columns)}; give a prompt and a "
                "response, or messages"
            )
        return cls(named + questions, response)

    def within(self, table: Table, settings: TableSettings, needs_response: bool) -> Self:
        """These columns of the training table, in another. One with none of their names is read by its own."""
        prompts = [name for name in self.prompts if name in table.columns]
        if self.is_chat or not table.has_header or not prompts:
            return self.choose(table, settings, needs_response)
        has_responses = any(row.cells.get(self.response or "") not in (None, "") for row in table.rows)
        if not (has_responses or needs_response):
            return type(self)(prompts, None)
        return type(self)(prompts, table.column(self.response or "response", "--label-column"))

    def marks(self, table: Table) -> list[str]:
        """Return the columns that say whether a row is to be learnt."""
        marks = [name for name in LEARN_MARKS if name in table.columns and name not in (*self.prompts, self.response)]
        if "label" in marks:
            labels = {str(row.cells.get("label")).strip().lower() for row in table.rows} - {"none", ""}
            if not labels & {"true", "false"} and any(truth_of(label) is None for label in labels):
                marks.remove("label")  # it holds classes
            elif labels - {"true", "false"}:
                raise InputError(
                    f"{table.path}: the column label could hold classes, or mark the rows to learn; write true and "
                    "false for marks, or rename it"
                )
        return marks

    def unused(self, table: Table) -> list[str]:
        used = [*self.prompts, self.response, *self.marks(table), "instances"]
        used += [*_SYSTEM_NAMES, *_TEMPLATE_NAMES] if self.is_chat else []
        return [name for name in table.columns if name not in used and not is_id(table, name)]


def with_instances(table: Table) -> Table:
    """Self-Instruct lists an instruction's inputs and outputs under it. Each becomes a row."""
    lists: list[Any] = [row.cells.get("instances") for row in table.rows]
    if not all(own and isinstance(own, list) and all(isinstance(one, dict) for one in own) for own in lists):
        return table
    rows = [Row(row.place, row.cells | one) for row, own in zip(table.rows, lists, strict=True) for one in own]
    return Table(table.path, list(dict.fromkeys(name for row in rows for name in row.cells)), True, rows)


def read_prompt(row: Row, columns: DialogueColumns) -> str:
    """Return the prompt's parts, on a line each."""
    if not (parts := [read_text(row, name) for name in columns.prompts if row.cells.get(name) is not None]):
        raise InputError(f"{row.place}: {columns.prompts[0]} is missing; mend that row")
    return "\n".join(filter(None, parts)) + "\n"


def read_text(row: Row, column: str) -> str:
    """Lines keep their indentation, as code needs."""
    text, raw = cell(row, column), row.cells[column]
    return raw.rstrip().lstrip("\r\n") if isinstance(raw, str) and "\n" in raw else text


def read_chat(row: Row, columns: DialogueColumns) -> list[Message]:
    """Replies in the columns before the last are context. Of a chosen chat, only the last reply was chosen."""
    *earlier, last = columns.prompts
    messages = read_messages(row, last, role_of_text="assistant" if earlier else None)
    context = []
    if messages[0].is_reply:  # else it repeats its prompt
        context = [message for name in earlier for message in read_messages(row, name, role_of_text="user")]
    elif _CHOSEN.fullmatch(last):
        context, messages = messages[:-1], messages[-1:]
    chat = [*(replace(message, is_learnt=False) for message in context), *messages]
    system = next((name for name in _SYSTEM_NAMES if row.cells.get(name)), None)
    if system and chat[0].fields["role"] != "system":
        chat[:0] = read_messages(row, system, role_of_text="system")
    return chat


def template_keywords(row: Row) -> dict[str, Any]:
    """Return what the row gives the chat template beside its messages."""
    found = {name: row.cells[name] for name in _TEMPLATE_NAMES if row.cells.get(name)}
    try:
        found = {name: json.loads(value) if isinstance(value, str) else value for name, value in found.items()}
        keywords = dict(found.pop("chat_template_kwargs", {}))
    except (ValueError, TypeError, RecursionError):
        raise InputError(f"{row.place}: {' or '.join(found)} is not valid JSON; mend that row") from None
    return keywords | {name: value for name, value in found.items() if value}


def is_to_learn(row: Row, marks: list[str]) -> bool:
    return is_marked_to_learn(row.cells, marks, row.place)


def _chat_columns(table: Table, prompts: list[str], response: str | None) -> list[str]:
    """Return nothing for a table of plain text."""
    start = (
        prompts or [name for name in [*_CHAT_NAMES, "prompt", "question", "instruction"] if name in table.columns][:1]
    )
    end = response or _chosen(table) or ("completion" if start == ["prompt"] else None)
    names = list(dict.fromkeys(name for name in [*start, end] if name in table.columns))
    return names if any(_holds_messages(table.rows[0].cells.get(name)) for name in names) else []


def _holds_messages(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, dict) and bool(value.keys() & {"role", "from"}))


def _chosen(table: Table) -> str | None:
    chosen = [name for name in table.columns if _CHOSEN.fullmatch(name)]
    if "chosen" in chosen:
        return "chosen"
    if len(chosen) > 1:
        raise _ambiguous(table, chosen, "the response", "--label-column")
    return chosen[0] if chosen else None


def _named_response(table: Table, prompts: list[str]) -> str | None:
    if chosen := _chosen(table):
        return chosen
    named = [name for name in _RESPONSE_NAMES if name in table.columns and name not in prompts]
    if len(named) > 1:
        raise _ambiguous(table, named, "the response", "--label-column")
    return named[0] if named else None


def _only_response(table: Table, question: list[str], others: list[str]) -> str | None:
    """Return the one column that is left. One of numbers counts only if there is no other."""
    left = [name for name in others if name not in question]
    left = [name for name in left if not is_id(table, name)] or left
    if len(left) > 1:
        raise _ambiguous(table, left, "the response", "--label-column")
    if question and not left:
        return question[0]
    return left[0] if left else table.column("response", "--label-column")


def _could_be_text(table: Table, name: str) -> bool:
    is_mark = name in LEARN_MARKS and name != "label"
    return not (is_id_name(name) or is_mark or _REJECTED.fullmatch(name))


def _ambiguous(table: Table, columns: list[str], what: str, flag: str) -> InputError:
    return InputError(f"{table.path}: each of the columns {', '.join(columns)} could be {what}; choose with {flag}")
