"""Judges whether a row of a TSV or CSV file names its columns."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence

_NUMBER = re.compile(r"[+-]?[\d.,]*\d(e[+-]?\d+)?")
_ONE_WORD = re.compile(r"|[^\W\d][\w-]*")
_WORDS_OF_NAMES = {"phrase", "source", "translation", "original", "summary", "title", "description", "message"}
_MOST_WORDS_IN_A_NAME = 4
_ROWS_TO_JUDGE_BY = 10_000


def column_name(cell: str) -> str:
    return unicodedata.normalize("NFC", cell).strip().lower()


def is_header(rows: Sequence[Sequence[str]], usual_names: Collection[str]) -> bool | None:
    """Return whether the first of these equally wide rows is a header, or None if it could be either."""
    first = [column_name(cell) for cell in rows[0]]
    usual = [name for name in first if name in usual_names]
    if len(set(usual)) >= min(2, len(first)):
        return True
    # Joined files repeat their header.
    below = [names for row in rows[1:_ROWS_TO_JUDGE_BY] if (names := [column_name(cell) for cell in row]) != first]
    columns = {place: [row[place] for row in below] for place, name in enumerate(first) if name}
    numeric = [place for place, cells in columns.items() if _are_numbers(cells)]
    recurring = [first[place] for place, cells in columns.items() if first[place] in cells]
    is_short = all(len(name.split()) <= _MOST_WORDS_IN_A_NAME for name in first)

    if first == [str(place) for place in range(len(first))] and below and len(numeric) < len(first):
        return True  # as pandas names columns that have no names
    if _counts_up(first) and not any(map(_counts_up, below)):
        return None  # as years do
    if any(_NUMBER.fullmatch(name) for name in first) and not usual:
        return False
    if any(not _NUMBER.fullmatch(first[place]) for place in numeric):
        return True if usual or not recurring else None
    if usual and is_short and not set(usual) & set(recurring):
        return None if recurring else True
    if recurring or numeric:
        return False
    return _by_its_words(first, list(columns.values()), usual_names, is_short)


def _by_its_words(
    first: list[str], columns: list[list[str]], usual_names: Collection[str], is_short: bool
) -> bool | None:
    """For a row of text, none of which comes again in its column."""
    has_classes = any(map(_are_classes, columns))
    words = {word for name in first for word in re.findall(r"[^\W_]+", name)} if is_short else set()
    has_usual_word = not words.isdisjoint(usual_names)
    if all(map(_ONE_WORD.fullmatch, first)):
        has_phrases = any(2 * sum(not _ONE_WORD.fullmatch(cell) for cell in cells) > len(cells) for cells in columns)
        return True if has_classes or has_phrases or has_usual_word else None
    if has_classes and has_usual_word:
        return True
    return None if has_classes or has_usual_word or words & _WORDS_OF_NAMES else False


def _are_classes(cells: list[str]) -> bool:
    """Whether a column has so few kinds of cell that one more would stand out. It may have a rare slip."""
    lone = sum(count == 1 for count in Counter(cells).values())
    return len(cells) > 3 and 10 * lone < len(cells)


def _counts_up(cells: list[str]) -> bool:
    numbers = [int(cell) for cell in cells if re.fullmatch(r"[0-9]{1,9}", cell)]
    return len(numbers) == len(cells) > 2 and numbers == list(range(numbers[0], numbers[0] + len(cells)))


def _are_numbers(cells: list[str]) -> bool:
    filled = list(filter(None, cells))
    return bool(filled) and all(map(_NUMBER.fullmatch, filled))
