"""Counts the places where a text's tokens are not simply that text, for the log."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from megatrain.errors import InputError
from megatrain.utils.wording import counted

Kind = Literal["as_tokens", "as_text", "unknown", "line_breaks"]

MOST_EXAMPLES = 6
ALLOW_UNKNOWN = "choose a model or tokenizer that has them, or accept the loss with --allow-unknown-tokens"

_LONGEST_EXAMPLE = 30
_MOST_UNKNOWN = 0.2  # of a file's tokens
_WORDING: dict[Kind, tuple[str, str]] = {
    "as_tokens": ("special tokens in the text are read as tokens", "; --special-tokens-as text reads them as text"),
    "as_text": ("special tokens in the text are read as text", "; --special-tokens-as tokens reads them as tokens"),
    "unknown": ("text is lost to the unknown token", ""),
    "line_breaks": ("line breaks are lost, as the tokenizer has no token for them", ""),
}


@dataclass
class Finding:
    count: int
    place: str  # of the first
    examples: list[str]


@dataclass
class Findings:
    """Counts the special tokens that a text spells and what its tokenizer loses, with the first place of each."""

    found: dict[Kind, Finding] = field(default_factory=dict)

    def add(self, kind: Kind, count: int, place: str, examples: Iterable[str] = ()) -> None:
        if count:
            own = self.found.setdefault(kind, Finding(0, place, []))
            own.count += count
            shortened = (example[:_LONGEST_EXAMPLE] for example in examples)
            own.examples = list(dict.fromkeys([*own.examples, *shortened]))[:MOST_EXAMPLES]

    def update(self, other: "Findings", as_one: bool = False) -> None:
        """Add the findings of a later part. With `as_one` each kind counts once, as for a row."""
        for kind, finding in other.found.items():
            self.add(kind, 1 if as_one else finding.count, finding.place, finding.examples)

    def count(self, kind: Kind) -> int:
        return self.found[kind].count if kind in self.found else 0

    def facts(self, unit: str) -> list[str]:
        """Describe each kind. `unit` is what was counted, such as a row."""
        return [
            f"{_WORDING[kind][0]} ({counted(each.count, unit)}{_such_as(each.examples)}, first in {each.place}"
            f"{_WORDING[kind][1]})"
            for kind, each in self.found.items()
        ]

    def check_most_is_known(self, unknown: int, tokens: int) -> None:
        """Refuse a file so much of which is unknown that the tokenizer is for another language or script."""
        if unknown > _MOST_UNKNOWN * tokens:
            first = self.found["unknown"]
            raise InputError(
                f"{first.place}: {unknown / tokens:.0%} of the tokens are the unknown token, since the tokenizer "
                f"lacks words or characters{_such_as(first.examples)}; {ALLOW_UNKNOWN}"
            )

    def as_json(self) -> dict[str, list[object]]:
        return {kind: [each.count, each.place, each.examples] for kind, each in self.found.items()}

    @classmethod
    def from_json(cls, stored: dict[Kind, tuple[int, str, list[str]]]) -> "Findings":
        return cls({kind: Finding(*fields) for kind, fields in stored.items()})


def _such_as(examples: list[str]) -> str:
    return f", such as {' '.join(map(repr, examples))}" if examples else ""
