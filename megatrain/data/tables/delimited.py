"""Parses TSV and CSV files: finds the delimiter and the header, and tells a table from a list of sentences."""

import csv
import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from megatrain.data.disk_list import DiskList
from megatrain.errors import InputError
from megatrain.utils.reading import LONGEST_LINE, suffix_of

_NUMBER = re.compile(r"[+-]?[\d.,]*\d(e[+-]?\d+)?")
_ONE_WORD = re.compile(r"|[^\W\d][\w-]*")
_WORDS_OF_NAMES = {"phrase", "source", "translation", "original", "summary", "title", "description", "message"}
_MOST_WORDS_IN_A_NAME = 4
_ROWS_TO_JUDGE_BY = 10_000
_CHARACTERS_TO_JUDGE_BY = 128  # of a cell

Lines = Sequence[tuple[int, str]]
Record = tuple[int, list[str]]  # with the number of its first line
Records = Sequence[Record]

_MOST_TITLE_LINES = 10

_TIGHT_DELIMITER = re.compile(r"[,;|](?=\S)|[,;|]$")
_DELIMITER = re.compile("[,;|]")
_ONE_TEXT = re.compile(r'"[^"]*"|[\s$£€]\d{1,3}(,\d{3})+\b')  # in quotes, or a number with thousands
_LINES_TO_JUDGE_BY = 200
_FEWEST_LINES_TO_JUDGE = 4


def column_name(cell: str) -> str:
    return unicodedata.normalize("NFC", cell).strip().lower()


def is_header(rows: Iterable[Sequence[str]], usual_names: Collection[str]) -> bool | None:
    """Return whether the first of these equally wide rows is a header, or None if it could be either."""
    gists = ([_gist(cell) for cell in row] for row in islice(rows, _ROWS_TO_JUDGE_BY))
    first = next(gists)
    usual = [name for name in first if name in usual_names]
    if len(set(usual)) >= min(2, len(first)):
        return True
    # Joined files repeat their header.
    below = [names for names in gists if names != first]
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


def _gist(cell: str) -> str:
    """Return a cell as a name. The end of a long one is replaced by a checksum, which keeps different cells apart."""
    name = column_name(cell)
    rest = name[_CHARACTERS_TO_JUDGE_BY:]
    return f"{name[:_CHARACTERS_TO_JUDGE_BY]}{zlib.crc32(rest.encode())}" if rest else name


def _by_its_words(
    first: list[str], columns: list[list[str]], usual_names: Collection[str], is_short: bool
) -> bool | None:
    """Judge by its words whether a first row of text is a header. None of its cells recurs in its column."""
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
    """Return whether a column has so few distinct values, rare typos aside, that a new one would stand out."""
    lone = sum(count == 1 for count in Counter(cells).values())
    return len(cells) > 3 and 10 * lone < len(cells)


def _counts_up(cells: list[str]) -> bool:
    numbers = [int(cell) for cell in cells if re.fullmatch(r"[0-9]{1,9}", cell)]
    return len(numbers) == len(cells) > 2 and numbers == list(range(numbers[0], numbers[0] + len(cells)))


def _are_numbers(cells: list[str]) -> bool:
    filled = list(filter(None, cells))
    return bool(filled) and all(map(_NUMBER.fullmatch, filled))


@dataclass(frozen=True)
class Delimited:
    records: Records  # all as wide
    has_title: bool  # which is left out
    delimiter: str


def split_records(
    path: Path, lines: Lines, usual_names: Collection[str], delimiter: str = "", cache: str | None = None
) -> Delimited:
    lines = lines[next((place for place, (_, line) in enumerate(lines) if not line.isspace()), len(lines)) :]
    if lines and (declared := re.fullmatch(r'"?sep=(.)"?\s*', lines[0][1], re.IGNORECASE)):  # as Excel writes it
        delimiter, lines = declared[1], lines[1:]
    elif not delimiter:
        delimiter = _delimiter(path, "".join(line[: 2**16] for _, line in lines[:200]), usual_names)
    records = _records(path, lines, delimiter, usual_names, cache)
    title_length = _title_length(records, usual_names)
    records = records[title_length:]
    line, first = records[0] if records else (0, [])
    width = 0
    for number, cells in records:
        if len(cells) != len(first):
            raise InputError(
                f"{path}, line {number}: {len(cells)} fields, where line {line} has {len(first)}; "
                f"put a text that holds {delimiter!r} in double quotes, and remove any title or line that is no row"
            )
        width = max([width, *(place + 1 for place, cell in enumerate(cells) if cell.strip())])
    if width < len(first):
        records = DiskList(((number, cells[:width]) for number, cells in records), cache)
    return Delimited(records, title_length > 0, delimiter)


def _delimiter(path: Path, opening: str, usual_names: Collection[str]) -> str:
    """Guess the delimiter: a tab if the first row has one, or else the one that most rows have equally often."""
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


def _records(path: Path, lines: Lines, delimiter: str, usual_names: Collection[str], cache: str | None) -> Records:
    """Parse the lines, first trying a TSV without quoting: most have none, and their texts hold stray quotes."""
    plain = DiskList(_unquoted_records(lines) if delimiter == "\t" else [], cache)
    start = _title_length(plain, usual_names)
    has_open_quote = any(cells[-1].count('"') % 2 for _, cells in plain[:start])
    # One column is as wide in every line, also where a quoted list runs over several.
    has_open_quote |= any(len(cells) == 1 and cells[0].startswith(('"[', '"{')) for _, cells in plain)
    if len({len(cells) for _, cells in plain[start:]}) == 1 and not has_open_quote:
        return plain
    return DiskList(_quoted_records(path, lines, delimiter), cache)


def _title_length(records: Records, usual_names: Collection[str]) -> int:
    """Return the number of title lines. Lines count as a title only above a row that is certainly a header."""
    rows = [cells for _, cells in records[: _MOST_TITLE_LINES + 2]]
    for count, row in enumerate(rows[:-1]):
        names = len({column_name(cell) for cell in row} & {*usual_names})
        is_full = len(row) == len(rows[count + 1]) and any(cell.strip() for cell in row[1:])
        are_short = all(len(each) < len(row) or not "".join(each[1:]).strip() for each in rows[:count])
        as_wide = (cells for _, cells in records[count:] if len(cells) == len(row))
        if is_full and (names >= 2 or (are_short and is_header(as_wide, usual_names))):
            return count
        if names and len(row) > 1:
            break
    return 0


def unwrapped(cell: str) -> str:
    """Undo a spreadsheet's quoting, which wraps a text that holds a quote and doubles that quote."""
    wrapped = re.fullmatch(r'"((?:[^"]|"")*)"', cell)
    return wrapped[1].replace('""', '"') if wrapped else cell


def _unquoted_records(lines: Lines) -> Iterator[Record]:
    for number, line in lines:
        if line.replace('""', "").strip():
            yield number, [unwrapped(cell) for cell in line.removesuffix("\n").split("\t")]


def _quoted_records(path: Path, lines: Lines, delimiter: str) -> Iterator[Record]:
    csv.field_size_limit(LONGEST_LINE)
    texts = (line for _, line in lines)
    reader = csv.reader(texts, delimiter=delimiter, strict=True, skipinitialspace=delimiter != "\t")
    first = number = lines[0][0] if lines else 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield number, cells
            number = first + reader.line_num
    except csv.Error as error:
        raise InputError(f"{path}, line {number}: {error}; close its quotes, and double any inside a text") from None


def is_sentence_list(path: Path, lines: Lines, usual_names: Collection[str], labels: Collection[str]) -> bool:
    """Return whether a file has a text on each line. It has not if they look like rows, or most end in a label."""
    sample = list(islice((line.strip() for _, line in lines if not line.isspace()), _LINES_TO_JUDGE_BY))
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


def read_sentences(
    path: Path, lines: Lines, usual_names: Collection[str], header: bool | None, cache: str | None
) -> Lines:
    """Return each line's sentence, without a header and any title above that."""
    sentences = DiskList(((number, unwrapped(line.strip())) for number, line in lines if not line.isspace()), cache)
    for count, (_, text) in enumerate(sentences[:_MOST_TITLE_LINES], 1):
        if column_name(text) in usual_names:
            return sentences[count:]
    (line, first), others = sentences[0], sentences[1:]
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
    """Return whether every line after the first begins with a number, or begins or ends with one of a few words."""
    rows = rows[1:]
    if len(rows) < _FEWEST_LINES_TO_JUDGE or any(len(cells) < 2 for cells in rows):
        return False
    firsts, lasts = {cells[0] for cells in rows}, {cells[-1] for cells in rows}
    has_classes = any(2 * len(ends) <= len(rows) and not any(" " in end for end in ends) for ends in (firsts, lasts))
    return has_classes or all(map(str.isdecimal, firsts))
