"""Cuts the lines of a TSV or CSV file into cells, and leaves out what is no row."""

import csv
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from megatrain.data.tables.headers import column_name, is_header
from megatrain.errors import InputError
from megatrain.utils.reading import LONGEST_LINE, suffix_of

Lines = list[tuple[int, str]]
Records = list[tuple[int, list[str]]]  # each with the number of its first line

_MOST_TITLE_LINES = 10


@dataclass(frozen=True)
class Delimited:
    records: Records  # all as wide
    has_title: bool  # which is left out
    delimiter: str


def split_records(path: Path, lines: Lines, usual_names: Collection[str], delimiter: str = "") -> Delimited:
    lines = lines[next((place for place, (_, line) in enumerate(lines) if not line.isspace()), len(lines)) :]
    if lines and (declared := re.fullmatch(r'"?sep=(.)"?\s*', lines[0][1], re.IGNORECASE)):  # as Excel writes it
        delimiter, lines = declared[1], lines[1:]
    elif not delimiter:
        delimiter = _delimiter(path, "".join(line[: 2**16] for _, line in lines[:200]), usual_names)
    records = _records(path, lines, delimiter, usual_names)
    title_length = _title_length(records, usual_names)
    records = records[title_length:]
    for number, cells in records:
        if len(cells) != len(records[0][1]):
            raise InputError(
                f"{path}, line {number}: {len(cells)} fields, where line {records[0][0]} has {len(records[0][1])}; "
                f"put a text that holds {delimiter!r} in double quotes, and remove any title or line that is no row"
            )
    width = max((place + 1 for _, cells in records for place, cell in enumerate(cells) if cell.strip()), default=0)
    return Delimited([(number, cells[:width]) for number, cells in records], title_length > 0, delimiter)


def _delimiter(path: Path, opening: str, usual_names: Collection[str]) -> str:
    """A tab in the first row, or else the one that most rows have equally often outside quotes."""
    rows = [row for row in re.sub(r'"[^"]*"', "", opening).split("\n") if row.strip()] or [""]
    if "\t" in rows[0]:
        return "\t"
    if rows[0].strip().lower() in usual_names:  # the header of one column
        return "\t" if suffix_of(path) == ".tsv" else ","

    def evenness(delimiter: str) -> tuple[int, bool, int]:
        counts = Counter(row.count(delimiter) for row in rows if delimiter in row)
        could_be_decimal = delimiter == "," and not any(re.search(r"(?<!\d),|,(?!\d)", row) for row in rows)
        return max(counts.values(), default=0), not could_be_decimal, rows[0].count(delimiter)

    other = max(",;\t|", key=evenness)
    if other not in rows[0] and 2 * evenness(other)[0] <= len(rows):
        other = ","
    names = {cell.strip().lower() for row in rows[:_MOST_TITLE_LINES] for cell in row.split(other) if other in row}
    return "\t" if suffix_of(path) == ".tsv" and names.isdisjoint(usual_names) else other


def _records(path: Path, lines: Lines, delimiter: str, usual_names: Collection[str]) -> Records:
    """Most TSV files use no quoting, and their texts hold stray quotes."""
    plain = _unquoted_records(lines) if delimiter == "\t" else []
    start = _title_length(plain, usual_names)
    has_open_quote = any(cells[-1].count('"') % 2 for _, cells in plain[:start])
    if len({len(cells) for _, cells in plain[start:]}) == 1 and not has_open_quote:
        return plain
    return _quoted_records(path, lines, delimiter)


def _title_length(records: Records, usual_names: Collection[str]) -> int:
    """Lines are a title only above a sure header."""
    rows = [cells for _, cells in records]
    for count, row in enumerate(rows[: min(_MOST_TITLE_LINES + 1, len(rows) - 1)]):
        names = len({column_name(cell) for cell in row} & {*usual_names})
        is_full = len(row) == len(rows[count + 1]) and any(cell.strip() for cell in row[1:])
        are_short = all(len(each) < len(row) or not "".join(each[1:]).strip() for each in rows[:count])
        as_wide = [each for each in rows[count:] if len(each) == len(row)]
        if is_full and (names >= 2 or (are_short and is_header(as_wide, usual_names))):
            return count
        if names and len(row) > 1:
            break
    return 0


def unwrapped(cell: str) -> str:
    """A spreadsheet wraps a text that holds a quote, and doubles that quote."""
    wrapped = re.fullmatch(r'"((?:[^"]|"")*)"', cell)
    return wrapped[1].replace('""', '"') if wrapped else cell


def _unquoted_records(lines: Lines) -> Records:
    records = [
        (number, line.removesuffix("\n").split("\t")) for number, line in lines if line.replace('""', "").strip()
    ]
    return [(number, [unwrapped(cell) for cell in cells]) for number, cells in records]


def _quoted_records(path: Path, lines: Lines, delimiter: str) -> Records:
    csv.field_size_limit(LONGEST_LINE)
    reader = csv.reader(
        (line for _, line in lines), delimiter=delimiter, strict=True, skipinitialspace=delimiter != "\t"
    )
    first = number = lines[0][0] if lines else 1
    records = []
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                records.append((number, cells))
            number = first + reader.line_num
    except csv.Error as error:
        raise InputError(f"{path}, line {number}: {error}; close its quotes, and double any inside a text") from None
    return records
