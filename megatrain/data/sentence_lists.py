"""Tells a plain list of sentences from a table, since the commas of running text divide no columns."""

import re
from collections.abc import Collection

from megatrain.data.delimited import Lines, unwrapped
from megatrain.data.headers import column_name

_TIGHT_DELIMITER = re.compile(r"[,;|](?=\S)|[,;|]$")
_DELIMITER = re.compile("[,;|]")
_LINES_TO_JUDGE_BY = 200


def sentences_in(lines: Lines, usual_names: Collection[str], labels: Collection[str]) -> Lines | None:
    """Return each line's sentence, or None if most lines look like rows or end in one of the `labels`."""
    filled = [(number, line.strip()) for number, line in lines if not line.isspace()]
    sample = [line for _, line in filled[:_LINES_TO_JUDGE_BY]]
    unquoted = [re.sub(r'"[^"]*"', '""', line) for line in sample]
    has_open_quote = any(line.startswith('"') and line.count('"') % 2 for line in sample)
    if not sample or has_open_quote or any("\t" in line or line.lower().startswith("sep=") for line in sample):
        return None
    if any(_is_header(line, usual_names) for line in sample[:10]):
        return None
    known = {label.casefold() for label in labels}
    like_rows = sum(
        bool(_TIGHT_DELIMITER.search(line)) or _has_label(_DELIMITER.split(line), known) for line in unquoted
    )
    if 2 * like_rows > len(sample):
        return None
    if column_name(unwrapped(sample[0])) in usual_names:
        filled = filled[1:]
    return [(number, unwrapped(line)) for number, line in filled]


def _is_header(line: str, usual_names: Collection[str]) -> bool:
    names = [column_name(unwrapped(cell.strip())) for cell in _DELIMITER.split(line)]
    return len(names) > 1 and all(" " not in name for name in names) and any(name in usual_names for name in names)


def _has_label(cells: list[str], labels: Collection[str]) -> bool:
    return len(cells) > 1 and any(cell.strip().casefold() in labels for cell in (cells[0], cells[-1]))
