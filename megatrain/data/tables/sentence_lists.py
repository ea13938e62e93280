"""Tells a plain list of sentences from a table, since the commas of running text divide no columns."""

import re
from collections.abc import Collection
from pathlib import Path

from megatrain.data.tables.delimited import Lines, unwrapped
from megatrain.data.tables.headers import column_name
from megatrain.errors import InputError
from megatrain.utils.reading import suffix_of

_TIGHT_DELIMITER = re.compile(r"[,;|](?=\S)|[,;|]$")
_DELIMITER = re.compile("[,;|]")
_ONE_TEXT = re.compile(r'"[^"]*"|[\s$£€]\d{1,3}(,\d{3})+\b')  # in quotes, or a number with thousands
_LINES_TO_JUDGE_BY = 200
_MOST_TITLE_LINES = 10
_FEWEST_LINES_TO_JUDGE = 4


def is_sentence_list(path: Path, lines: Lines, usual_names: Collection[str], labels: Collection[str]) -> bool:
    """Return False if the lines look like rows, or most end in one of the `labels`."""
    sample = [line.strip() for _, line in lines if not line.isspace()][:_LINES_TO_JUDGE_BY]
    has_open_quote = any(line.startswith('"') and line.count('"') % 2 for line in sample)
    if not sample or has_open_quote or any("\t" in line or line.lower().startswith("sep=") for line in sample):
        return False
    if any(_is_header(line, usual_names) for line in sample[:_MOST_TITLE_LINES]):
        return False

    bare = [_ONE_TEXT.sub(lambda found: _DELIMITER.sub(" ", found[0]), line) for line in sample]
    rows = [[cell.strip().casefold() for cell in _DELIMITER.split(line)] for line in bare]
    known = {label.casefold() for label in labels}
    labelled = sum(len(cells) > 1 and not known.isdisjoint([cells[0], cells[-1]]) for cells in rows)
    if 2 * labelled > len(rows) or _have_ids_or_classes(rows):
        return False
    is_tight = 2 * sum(bool(_TIGHT_DELIMITER.search(line)) for line in bare) > len(rows)
    is_even = any(mark in bare[-1] and len({line.count(mark) for line in bare}) == 1 for mark in ",;|")
    return not (is_tight and (is_even or suffix_of(path) == ".csv"))


def read_sentences(path: Path, lines: Lines, usual_names: Collection[str], header: bool | None) -> Lines:
    """Return each line's sentence, without a header and any title above that."""
    sentences = [(number, unwrapped(line.strip())) for number, line in lines if not line.isspace()]
    for count, (_, text) in enumerate(sentences[:_MOST_TITLE_LINES], 1):
        if column_name(text) in usual_names:
            return sentences[count:]
    (line, first), *others = sentences
    if header is None and first.isidentifier() and len(others) > 7 and all(" " in text for _, text in others):
        raise InputError(
            f"{path}, line {line}: {first!r} could name the column or be a text; remove it, or write a line that "
            "says text above it"
        )
    return others if header else sentences


def _is_header(line: str, usual_names: Collection[str]) -> bool:
    names = [column_name(unwrapped(cell.strip())) for cell in _DELIMITER.split(line)]
    return len(names) > 1 and all(" " not in name for name in names) and any(name in usual_names for name in names)


def _have_ids_or_classes(rows: list[list[str]]) -> bool:
    """Whether every line begins with a number, or begins or ends with one of a few words. The first may be a header."""
    rows = rows[1:]
    if len(rows) < _FEWEST_LINES_TO_JUDGE or any(len(cells) < 2 for cells in rows):
        return False
    firsts, lasts = {cells[0] for cells in rows}, {cells[-1] for cells in rows}
    has_classes = any(2 * len(ends) <= len(rows) and not any(" " in end for end in ends) for ends in (firsts, lasts))
    return has_classes or all(map(str.isdecimal, firsts))
