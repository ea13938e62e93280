"""An option is a dataclass field that knows its help, its limits and how to read a value."""

import dataclasses
import math
import os
import typing
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import MISSING, dataclass
from functools import cache
from typing import Any, Literal, TypeVar

from megatrain.config.named_class import NamedClass
from megatrain.errors import InputError, suggestion
from megatrain.storage.paths import check_url
from megatrain.utils.reading import could_have_thousands, with_decimal_point

Section = TypeVar("Section")
# What a setting does to the weights: it shapes their curve, changes only their rounding, or leaves every bit alone. A
# control leaves them alone too, and only says where a run reads and writes, what it shows, and when it stops.
Effect = Literal["curve", "rounding", "none", "control"]


def option(default: Any, help: str, **traits: Any) -> Any:
    """Declare a field of a settings section, with the `traits` of an `Option`. `MISSING` makes it required."""
    return dataclasses.field(default=default, metadata={"help": help, **traits})


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class Choice:
    """A value and where it came from, so that an error can name both sides of a conflict."""

    value: Any
    origin: str
    kind: Literal["given", "kept", "implied"] = "given"  # by the user, by a resume from its run, or by the program

    def __str__(self) -> str:
        return self.origin


Choices = dict[str, Choice]


@dataclass(frozen=True)
class Option:
    name: str
    kind: type
    many: bool
    default: Any
    help: str
    metavar: str | None = None
    aliases: Sequence[str] = ()
    positional: bool = False
    bare: str | None = None  # the value of a flag that is given with none
    paper: Any = None  # a recipe's default under `--preset paper`
    free_text: bool = False  # only this, and a path that `takes_url`, may hold a URL: others would take it for a path
    takes_url: bool = False
    takes_class: bool = False  # from Python, beside its FILE.py:NAME
    is_hidden: bool = False  # from `--help` and the reference, since it only gives a stored run its earlier default
    effect: Effect = "curve"
    choices: Sequence[Any] = ()
    least: float | None = None
    above: float | None = None
    below: float | None = None

    @property
    def flag(self) -> str:
        return flag_of(self.name)

    @property
    def required(self) -> bool:
        return self.default is MISSING

    def read(self, value: Any, label: str) -> Any:
        """Turn a flag's text, a run file's value or a keyword into this option's type. `label` names it in errors."""
        if not self.many:
            return self._read_one(value, label)
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(self._read_one(item, label) for item in items)

    def _read_one(self, given: Any, label: str) -> Any:
        value: Any = NamedClass.of(given, label) if self.takes_class else _convert(given, self.kind)
        if value is None:
            wanted = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}[self.kind]
            raise InputError(f"{label} must be {wanted}, not {given!r}")
        if isinstance(value, str) and not self.free_text:
            check_url(value, label, self.takes_url)
        if self.choices and isinstance(value, str) and value.strip().lower() in self.choices:
            value = value.strip().lower()
        if self.choices and value not in self.choices:
            known = [str(choice) for choice in self.choices]
            raise InputError(f"{label} must be one of {', '.join(known)}, not {given!r}{suggestion(str(value), known)}")
        if self.least is not None and value < self.least:
            raise InputError(f"{label} must be at least {self.least}, not {given}")
        if self.above is not None and value <= self.above:
            raise InputError(f"{label} must be above {self.above}, not {given}")
        if self.below is not None and value >= self.below:
            raise InputError(f"{label} must be below {self.below}, not {given}")
        return value


def _convert(value: Any, kind: type) -> Any:
    """Return `value` as a `kind`, or None if it is not one."""
    if kind is bool:
        return {"true": True, "false": False}.get(str(value).strip().lower())
    if isinstance(value, bool):
        return None
    if kind is str:
        return str(value) if isinstance(value, str | os.PathLike | int | float) else None
    if kind is int and isinstance(value, str) and could_have_thousands(value, "."):
        return None  # 10.000 is not 10
    try:
        number = float(with_decimal_point(value) if isinstance(value, str) and kind is float else value)
    except (TypeError, ValueError, OverflowError):
        return None
    if not math.isfinite(number) or (kind is int and not number.is_integer()):
        return None
    # Digits go straight to int: a float would round a 64-bit seed.
    return int(value) if kind is int and str(value).isdecimal() else kind(number)


@cache
def options_of(*sections: type) -> dict[str, Option]:
    """Return the options of some sections by name, in the order declared."""
    options = {}
    for section in sections:
        for field in dataclasses.fields(section):
            kind: Any = (typing.get_args(field.type) or [field.type])[0]
            many = typing.get_origin(field.type) is tuple
            options[field.name] = Option(field.name, kind, many, field.default, **field.metadata)
    return options


def build(section: type[Section], choices: Mapping[str, Choice], **derived: Any) -> Section:
    """Build a section from its chosen values, its defaults for the rest, and `derived` above both."""
    chosen = {name: choices[name].value for name in options_of(typing.cast(type, section)) if name in choices}
    return section(**(chosen | derived))


def agree(choices: Choices, name: str, choice: Choice) -> None:
    """Add a choice, unless it contradicts one that is there."""
    earlier = choices.setdefault(name, choice)
    if earlier.value != choice.value:
        raise InputError(f"{earlier} contradicts {choice}; remove one, or make them agree")


def refuse_any(asked: Choices, names: Iterable[str], why: str) -> None:
    """Raise if one of these settings is turned on. One that a resume has only kept may lose its effect."""
    for name in names:
        if name in asked and asked[name].value and asked[name].kind != "kept":
            raise InputError(f"{asked[name]} {why}")
