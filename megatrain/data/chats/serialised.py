"""Reads chats and tools that a cell holds as text: as JSON, or as Python prints them, which `to_csv` writes."""

import ast
import json
import re
import warnings
from dataclasses import replace
from typing import Any

from megatrain.data.chats.messages import is_role
from megatrain.data.columnar import decoded
from megatrain.data.tables.table import Row, Table
from megatrain.errors import InputError
from megatrain.utils.reading import check_nesting

_START = re.compile(r"""\s*(\[\s*['"]?)?\{\s*\\?['"]""")
_ROLE = re.compile(r"""['"](?:role|from)\\?['"]\s*:\s*\\?['"]\s*(\w+)""", re.IGNORECASE)
_CONTENT = re.compile(r"""['"](content|value|tool_calls)\\?['"]\s*:""")
_TEXT = r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\""""
# NumPy prints an array with no commas between its items, and one inside it as array([...], dtype=object).
_NUMPY = re.compile(rf"""(?P<item>{_TEXT}|[\]}}])(?P<gap>\s+(?=['"{{\[]))?|(?P<wrapping>\barray(?=\()|,\s*dtype=\w+)""")


def with_chats(table: Table) -> Table:
    """Parse each cell that spells out messages.

    JSON and Parquet can hold messages as such. There a text is parsed only if all its column's texts are messages.
    """
    chats: set[str] = set()
    texts: set[str] = set()
    for row in table.rows:
        for name, value in row.cells.items():
            if isinstance(value, str) and value.strip():
                (chats if _spells_messages(value) else texts).add(name)
    if not (names := chats if table.delimiter else chats - texts):
        return table
    return table.with_rows(
        replace(row, cells=row.cells | {name: _messages(row, name) for name in names if name in row.cells})
        for row in table.rows
    )


def parsed(text: str) -> Any:
    """Return what a text spells, in JSON or as Python's literals. Nothing is executed. Raise ValueError if neither."""
    try:
        value = json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return _literal(text)
    return _with_items_parsed(value)


def _literal(text: str) -> Any:
    def as_python(found: re.Match[str]) -> str:
        return "" if found["wrapping"] else found["item"] + ("," if found["gap"] else "")

    source = _NUMPY.sub(as_python, text := text.strip())
    try:
        with warnings.catch_warnings(action="error"):
            value = ast.literal_eval(source)
        value = json.loads(json.dumps(value))  # which refuses sets, bytes and the ... of a shortened array
    except (SyntaxError, TypeError, MemoryError, RecursionError, Warning) as error:
        raise ValueError(error) from None
    return _with_items_parsed(value if source == text else decoded(value, None))  # an array's nulls are Arrow's


def _with_items_parsed(value: Any) -> Any:
    """Parse the items of a list that are JSON texts, which is how `datasets` writes a list of its `Json` feature."""
    is_coded = isinstance(value, list) and all(isinstance(item, str) and item.startswith("{") for item in value)
    return [json.loads(item) for item in value] if is_coded else value


def _spells_messages(text: str) -> bool:
    """Return whether a text spells messages, even ones cut short. JSON that merely contains messages does not."""
    if not (_START.match(text) and _CONTENT.search(text) and any(map(is_role, _ROLE.findall(text)))):
        return False
    try:
        value = parsed(text)
    except ValueError:
        return True
    items = value if isinstance(value, list) else [value]
    return any(isinstance(item, dict) and item.keys() & {"role", "from"} for item in items)


def _messages(row: Row, column: str) -> Any:
    if not (isinstance(text := row.cells[column], str) and _spells_messages(text)):
        return text
    try:
        value = parsed(text)
    except ValueError:
        raise InputError(
            f"{row.place}: {column} looks like messages, and is neither whole JSON nor a whole Python list; mend that "
            "row, or save the table as JSON Lines"
        ) from None
    check_nesting(value, row.place)
    return value
