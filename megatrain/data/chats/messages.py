"""Reads a cell as the messages of a chat, and reads the marks that say what is not to be learnt."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from megatrain.data.chats.tools import read_calling_turn, read_calls
from megatrain.data.tables.cells import cell
from megatrain.data.tables.table import Row
from megatrain.errors import InputError, suggestion

# As OpenAI, axolotl, ms-swift, LLaMA-Factory and TRL's KTO files spell them. False or 0 means "do not learn this".
LEARN_MARKS = [
    *("weight", "train", "training", "trainable", "learn", "kto_tag", "label"),
    *("loss", "loss_mask", "loss_weight", "loss_scale"),
]

_ROLES = {
    **{role: role for role in ["system", "developer", "user", "assistant", "tool"]},
    **{"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant", "model": "assistant"},
    **dict.fromkeys(["observation", "function", "function_response", "tool_response", "ipython"], "tool"),
}
_CALLING_ROLES = ["function_call", "tool_call"]  # ShareGPT's, for an assistant's turn that is all calls
_TRUTH = {
    **dict.fromkeys(["true", "1", "1.0", "yes", "good", "chosen", "accepted", "desirable"], True),
    **dict.fromkeys(["false", "0", "0.0", "-1", "no", "bad", "rejected", "undesirable"], False),
}


@dataclass(frozen=True)
class Message:
    fields: dict[str, Any]  # `role`, `content`, and whatever else the file gives, all of which the template sees
    is_learnt: bool = False

    @property
    def role(self) -> str:
        return self.fields["role"]

    @property
    def is_reply(self) -> bool:
        return self.role == "assistant"

    @property
    def has_calls(self) -> bool:
        return "tool_calls" in self.fields

    @property
    def other_keys(self) -> list[str]:
        """The keys that hold something, and that only a chat template could use."""
        own = ("role", "content", "tool_calls", "masked", *LEARN_MARKS)
        return [
            key for key, value in self.fields.items() if key.strip().lower() not in own and value not in ("", [], {})
        ]


def read_messages(row: Row, column: str, role_of_text: str | None = None) -> list[Message]:
    """Parse a cell that holds one message or a list of them. With `role_of_text`, plain text is that role's message."""
    value = row.cells.get(column)
    if isinstance(value, str) and role_of_text:
        value = {"role": role_of_text, "content": value}
    return [_message(item, row.place, column) for item in (value if isinstance(value, list) and value else [value])]


def is_role(word: str) -> bool:
    return word.lower() in (*_ROLES, *_CALLING_ROLES)


def truth_of(value: Any) -> bool | None:
    """Return whether a value says yes or no, or None if it says neither."""
    return _TRUTH.get(str(value).strip().lower())


def is_marked_to_learn(fields: Mapping[str, Any], names: list[str], place: str) -> bool:
    """Return whether to learn a row or a reply, which is so unless one of the marks of these `names` says no."""
    marks = {name: fields[name] for name in names if fields.get(name) not in (None, "")}
    for name, value in marks.items():
        if truth_of(value) is None:
            raise InputError(
                f"{place}: {name} is {value!r:.40}, and sft takes only 1 or true to learn, and 0 or false not to; mend "
                "it, or rename it if it is no such mark"
            )
    return all(map(truth_of, marks.values()))


def _message(item: Any, place: str, column: str) -> Message:
    fields = {name: value for name, value in item.items() if value is not None} if isinstance(item, dict) else {}
    role = fields.pop("role" if "role" in fields else "from", None)
    content = fields.pop("content" if "content" in fields else "value", None)
    role = role.strip().lower() if isinstance(role, str) else None
    if role in _CALLING_ROLES:
        role, content, fields = "assistant", "", fields | read_calling_turn(content, place)
    elif calls := fields.pop("tool_calls", None) or fields.pop("function_call", None):
        if _ROLES.get(role or "") != "assistant":
            raise InputError(f"{place}: a message of the role {role} calls a tool, as only the assistant can; mend it")
        content, fields = content or "", fields | {"tool_calls": read_calls(calls, place)}
    content = _as_text(content, is_result=_ROLES.get(role or "") == "tool")
    if role is None or not isinstance(content, str):
        raise InputError(
            f'{place}: {column} must list messages such as {{"role": "user", "content": "..."}}; mend that row'
        )
    if role not in _ROLES:
        way_out = suggestion(role, _ROLES) or "; use system, user, assistant or tool"
        raise InputError(f"{place}: the role {role!r} is not known{way_out}")
    if fields.get("train_detail"):
        raise InputError(f"{place}: train_detail marks parts of a message, and sft learns whole ones; remove it")
    cell(Row(place, {column: content}), column)  # which refuses text that can't be encoded
    is_learnt = _ROLES[role] == "assistant" and _is_turn_to_learn(fields, place)
    return Message({"role": _ROLES[role], "content": content, **fields}, is_learnt)


def _as_text(content: Any, is_result: bool) -> Any:
    """Join OpenAI's parts of text, and write a tool's structured result as JSON."""
    parts = content if isinstance(content, list) else []
    if parts and all(isinstance(part, dict) and part.get("type") == "text" and "text" in part for part in parts):
        return "".join(str(part["text"]) for part in parts)
    is_structured = is_result and not isinstance(content, str | None)
    return json.dumps(content, ensure_ascii=False, default=str) if is_structured else content


def _is_turn_to_learn(fields: Mapping[str, Any], place: str) -> bool:
    marks = {name.strip().lower(): value for name, value in fields.items()}
    if "mask" in marks:
        raise InputError(f"{place}: a reply's mask could mean either to learn it or not to; write train instead")
    is_masked = truth_of(marks.get("masked"))  # torchtune's mark, whose sense is the opposite
    return is_marked_to_learn(marks, LEARN_MARKS, place) and not is_masked
