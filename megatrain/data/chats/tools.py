"""Reads tools and their calls, from OpenAI's form or ShareGPT's, into the form that chat templates take."""

import json
import re
from typing import Any

from megatrain.data.columnar import decoded
from megatrain.errors import InputError

_THOUGHT = re.compile(r"\s*<think>(.*?)</think>(.*)", re.DOTALL)
_EXAMPLE = '{"name": "add", "arguments": {"a": 1}}'


def read_calls(value: Any, place: str) -> list[dict[str, Any]]:
    """Return one call or several, each with a `function` that has a `name`, and its `arguments` as an object."""
    calls = _parsed(value, place, "a tool call")
    if calls == []:
        raise InputError(f"{place}: a turn calls no tool; write a call as {_EXAMPLE}, or remove that turn")
    return [_call(call, place) for call in (calls if isinstance(calls, list) else [calls])]


def read_calling_turn(value: Any, place: str) -> dict[str, Any]:
    """Return the fields of ShareGPT's `function_call` turn, which may begin with a thought."""
    if isinstance(value, str) and (thought := _THOUGHT.fullmatch(value)):
        return {"reasoning_content": thought[1].strip("\n"), "tool_calls": read_calls(thought[2], place)}
    return {"tool_calls": read_calls(value, place)}


def as_functions(tools: list[Any]) -> list[Any]:
    """Wrap bare definitions, as ShareGPT and OpenAI's `functions` have them."""
    return [{"type": "function", "function": tool} if "name" in tool else tool for tool in tools]


def without_padding(tools: list[Any]) -> list[Any]:
    """Drop the nulls of definitions that have been through Arrow, which gave each the parameters of all the others.

    A parameter whose schema is null gives that away, since no such schema is valid.
    """
    is_padded = any(None in (_parameters(tool) or {}).values() for tool in tools)
    return decoded(tools, None) if is_padded else tools


def without_stray_nulls(calls: list[dict[str, Any]], tools: list[Any]) -> list[dict[str, Any]]:
    """Drop each null argument that its function does not take. Arrow has added it, for the sake of another function."""
    taken = {str(_function(tool).get("name")): _parameters(tool) for tool in tools}

    def mended(function: dict[str, Any]) -> dict[str, Any]:
        if (own := taken.get(function["name"])) is None:
            return function
        arguments = {key: value for key, value in function["arguments"].items() if value is not None or key in own}
        return function | {"arguments": arguments}

    return [call | {"function": mended(call["function"])} for call in calls]


def _function(tool: dict[str, Any]) -> dict[str, Any]:
    return tool["function"] if isinstance(tool.get("function"), dict) else tool


def _parameters(tool: dict[str, Any]) -> dict[str, Any] | None:
    schema = _function(tool).get("parameters")
    return found if isinstance(schema, dict) and isinstance(found := schema.get("properties"), dict) else None


def _call(call: Any, place: str) -> dict[str, Any]:
    outer = call if isinstance(call, dict) and "function" in call else {"type": "function", "function": call}
    function = outer["function"]
    if not (isinstance(function, dict) and isinstance(name := function.get("name"), str) and name.strip()):
        raise InputError(f"{place}: a tool call names no function; write it as {_EXAMPLE}")
    if "parameters" in function and "arguments" not in function:  # as Llama writes them
        function = {"arguments" if key == "parameters" else key: value for key, value in function.items()}
    given = function.get("arguments")
    arguments = {} if given in (None, "") else _parsed(given, place, f"the arguments' text in a call of {name}")
    if not isinstance(arguments, dict):
        raise InputError(f"{place}: the arguments of a call of {name} have no names; write it as {_EXAMPLE}")
    known = {key: value for key, value in outer.items() if value is not None}
    return known | {"function": function | {"arguments": arguments}}


def _parsed(value: Any, place: str, what: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise InputError(f"{place}: {what} is not valid JSON ({error}); mend that row") from None
