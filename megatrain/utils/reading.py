"""Reads users' text and JSON files, whatever their compression, encoding or line ends."""

import io
import json
import os
import re
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import lru_cache, partial
from itertools import filterfalse
from pathlib import Path
from typing import IO, Any

from xopen import xopen

from megatrain.errors import InputError
from megatrain.storage.paths import Stamp, is_remote, stamp_of

LONGEST_LINE = 2**28  # characters
DEEPEST_NESTING = 100

_UNDECODED = re.compile("[\udc80-\udcff]")  # the stand-ins for bytes that the encoding lacks
_UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]
# What editors and spreadsheets save in. With rarer ones to choose from, a file with few accents is misread.
_ONE_BYTE_PAGES = [*(f"cp{number}" for number in range(1250, 1258)), "cp874", "iso8859-2", "koi8-r", "mac-roman"]
_ASIAN_PAGES = ["gb18030", "big5", "cp932", "euc-jp", "cp949"]
_SAMPLE_BYTES = 2**17
_CHUNK_BYTES = 2**20
_COMPRESSIONS = (".gz", ".zst", ".xz", ".bz2")
_JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
_TEXT_SUFFIXES = (".txt", ".text", ".md")
_LONGEST_FIRST_LINE = 2**20

Record = tuple[str, int, Any]  # "line" or "item", its number from 1, and its value

_PART = 2**16  # characters of an array that are read at a time
_SPACE = re.compile(r"\s*")
_decode = json.JSONDecoder(strict=False).raw_decode  # on a short line, twice as fast as `decode`


def holds_json(path: Path) -> bool:
    """Return whether a file is JSON, by its suffix or else by whether its first line is a JSON object."""
    if suffix_of(path) in (*_TEXT_SUFFIXES, *_JSON_SUFFIXES) or is_columnar(path):
        return suffix_of(path) in _JSON_SUFFIXES
    with closing(read_lines(path, _LONGEST_FIRST_LINE)) as lines:
        first = next((line for _, line in lines if not line.isspace()), "")
    try:
        return isinstance(json.loads(first), dict)
    except (ValueError, RecursionError):
        return len(first) == _LONGEST_FIRST_LINE and first.startswith('{"')


def suffix_of(path: Path) -> str:
    """Return a file's suffix in lower case, ignoring a compression suffix such as `.gz`."""
    name = Path(path.name.lower())
    return Path(name.stem).suffix if name.suffix in _COMPRESSIONS else name.suffix


def is_columnar(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq", ".arrow")


def read_lines(
    path: Path, longest: int | None = None, on_read: Callable[[int], Any] | None = None
) -> Generator[tuple[int, str], None, None]:
    """Yield each line's number and text, with its line feed. A line of over `longest` characters comes in parts.

    `on_read` is told how many more bytes of the file have been used.
    """
    number, used = 1, 0
    try:
        encoding = _encoding_of(path, stamp_of(path))
        with _opened(path) as (file, content), io.TextIOWrapper(content, encoding, "surrogateescape") as text:
            while line := text.readline(longest or LONGEST_LINE + 1):
                if len(line) > LONGEST_LINE or "\0" in line or not line.isascii():
                    _check_line(line, encoding, f"{path}, line {number}")
                yield number, line
                number += line.endswith("\n")
                if on_read and (number % 512 == 0 or len(line) > 4096):
                    on_read(file.tell() - used)
                    used = file.tell()
            if on_read:
                on_read(file.tell() - used)
    except InputError:
        raise
    except Exception as error:  # each decompressor has errors of its own
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"{path}: {error.strerror}; check the file") from None
        raise InputError(f"{path} is damaged near line {number} ({error}); copy it again") from None


def read_text(path: Path, longest: int | None = None) -> str:
    """Return a file's text. Reading stops soon after `longest` characters, so that a huge file costs no memory."""
    text = ""
    for _, line in read_lines(path, longest):
        text += line
        if longest and len(text) > longest:
            break
    return text


def read_chunks(path: Path, start: int) -> Iterator[bytes]:
    """Yield a file's decompressed bytes from `start` on. An archive that is cut short or still growing is no error."""
    with _opened(path) as (_, content):
        try:
            content.seek(start)
            while chunk := content.read1(_CHUNK_BYTES):
                yield chunk
                start += len(chunk)
            return
        except EOFError:
            dropped = content.tell() - start
    if dropped > 0:  # the read that reached the cut has discarded what lay before it, so ask for just that
        with _opened(path) as (_, content):
            content.seek(start)
            yield content.read1(dropped)


@contextmanager
def _opened(path: Path) -> Iterator[tuple[IO[bytes], Any]]:
    """Yield a local or remote file, and its decompressed content."""
    with path.open("rb") as raw:
        file = io.BufferedReader(raw) if is_remote(path) else raw  # fsspec's files lack `peek` and `read1`
        with xopen(file, "rb", threads=0) as content:
            yield file, content


def detect_encoding(sample: bytes, code_pages: Sequence[str] = ()) -> str:
    """Return the encoding that chardet finds in a sample, among Unicode's and these code pages."""
    if _is_plain(sample):
        return "utf-8"
    import chardet  # it takes as long to import as the command line does

    known = [*_UNICODE, *code_pages]
    fallback = "cp1252" if code_pages else "utf-8"
    found = chardet.detect(
        sample, max_bytes=len(sample), compat_names=False, include_encodings=known, no_match_encoding=fallback
    )
    return found["encoding"] or "utf-8"


def _is_plain(sample: bytes) -> bool:
    return sample.isascii() and b"\0" not in sample


@lru_cache(maxsize=2**12)
def _encoding_of(path: Path, stamp: Stamp) -> str:
    """Return the encoding of a file's first stretch that is not plain ASCII. `stamp` only renews the cache."""
    with _opened(path) as (_, content):
        sample = next(filterfalse(_is_plain, iter(partial(content.read, _SAMPLE_BYTES), b"")), b"")
        sample += content.readline(_SAMPLE_BYTES)
    encoding = detect_encoding(sample, [*_ONE_BYTE_PAGES, *_ASIAN_PAGES])
    if encoding not in _UNICODE and not sample.isascii():
        lines = sample.decode(encoding, "replace").splitlines()
        shown = next((line for line in lines if not line.isascii()), "")
        print_note(f"{path} is not UTF-8, and is read as {encoding}: {shown[:60]!r}")
    return encoding


def _check_line(line: str, encoding: str, place: str) -> None:
    if len(line) > LONGEST_LINE:
        raise InputError(f"{place}: longer than {LONGEST_LINE:,} characters; divide it")
    if "\0" in line:
        raise InputError(f"{place}: not text, for it holds a NUL byte; check the file")
    if encoding in _ONE_BYTE_PAGES:
        with suppress(UnicodeDecodeError):
            line.encode(encoding, "surrogateescape").decode("utf-8")
            raise InputError(f"{place} is UTF-8, and other lines are not; mend those, and save the file as UTF-8")
    if stray := _UNDECODED.search(line):
        raise InputError(
            f"{place}: not {encoding.upper()} text, for it holds the byte {ord(stray[0]) & 0xFF:#x}; mend that line, "
            "and save the file as UTF-8"
        )


def print_note(text: str) -> None:
    """Tell the user how a file was understood, once on each host."""
    if os.environ.get("LOCAL_RANK", "0") == "0":
        print(f"note: {text}", file=sys.stderr)


def check_nesting(value: Any, place: str, deepest: int = DEEPEST_NESTING) -> None:
    """Raise if parsed JSON or YAML is nested too deeply. YAML's aliases can repeat one part without end."""
    level = [value]
    for _ in range(deepest + 1):
        containers = {id(each): each for each in level if isinstance(each, list | dict)}.values()
        if not containers:
            return
        level = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]
    raise InputError(f"{place}: it is nested more than {deepest} deep; flatten it")


def with_decimal_point(text: str) -> str:
    """Rewrite a decimal comma, as in 0,5 or 1.234,5, as Python reads it. 1,234 is ambiguous, and stays unchanged."""
    found = re.fullmatch(r"([+-]?(?:\d*|\d{1,3}(?:\.\d{3})+)),(\d+(?:[eE][+-]?\d+)?)", text.strip())
    if not found or could_have_thousands(text):
        return text
    return f"{found[1].replace('.', '')}.{found[2]}"


def could_have_thousands(text: str, separator: str = ",") -> bool:
    return re.fullmatch(rf"[+-]?[1-9]\d{{0,2}}([{separator}]\d{{3}})+", text.strip()) is not None


def read_records(path: Path, on_read: Callable[[int], Any] | None = None) -> Iterator[Record]:
    with closing(read_lines(path, _PART)) as parts:
        start = next((part.lstrip() for _, part in parts if not part.isspace()), "")
    if start.startswith("["):
        return _items(path, (part for _, part in read_lines(path, _PART, on_read)))
    return _lines(path, read_lines(path, on_read=on_read))


def _lines(path: Path, lines: Iterator[tuple[int, str]]) -> Iterator[Record]:
    for number, line in lines:
        if not (line := line.strip()):
            continue
        try:
            value, end = _decode(line)
            if end < len(line):
                raise ValueError("Extra data")
        except (ValueError, RecursionError) as error:
            raise _invalid(path, number, getattr(error, "msg", error)) from None
        yield "line", number, value


def _items(path: Path, parts: Iterator[str]) -> Iterator[Record]:
    array = _Window(path, parts)
    array.take("[")
    number = 0
    while array.next_character() != "]":
        if number:
            array.take(",")
        number += 1
        yield "item", number, array.take_value()
    array.take("]")
    if array.next_character():
        raise array.invalid("Extra data after the array")


class _Window:
    """A sliding buffer over a file's text, which reads more on demand and drops what has been parsed."""

    def __init__(self, path: Path, parts: Iterator[str]) -> None:
        self._path = path
        self._parts = parts
        self._text = ""
        self._position = 0
        self._lines_forgotten = 0

    def next_character(self) -> str:
        """Skip any space, and return what follows it. That is nothing at the end of the file."""
        while True:
            space = _SPACE.match(self._text, self._position)
            assert space is not None
            self._position = space.end()
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def take(self, character: str) -> None:
        if self.next_character() != character:
            raise self.invalid(f"Expecting {character!r}")
        self._position += 1

    def take_value(self) -> Any:
        self.next_character()
        while True:
            try:
                value, end = _decode(self._text, self._position)
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if may_be_cut and self._read_more():
                    continue
                self._position = error.pos
                raise self.invalid(error.msg) from None
            except (ValueError, RecursionError) as error:
                raise self.invalid(error) from None
            if end < len(self._text) or not self._read_more():  # a number may go on in the next part
                self._position = end
                return value

    def invalid(self, why: object) -> InputError:
        return _invalid(self._path, self._lines_forgotten + self._text.count("\n", 0, self._position) + 1, why)

    def _read_more(self) -> bool:
        """Read on, and return whether there was more. The text doubles, so that a long value is parsed few times."""
        left = len(self._text) - self._position
        if left > LONGEST_LINE:
            raise self.invalid(f"an item is longer than {LONGEST_LINE:,} characters")
        more, size = [], 0
        while size <= max(left, _PART) and (part := next(self._parts, "")):
            more.append(part)
            size += len(part)
        if more:
            self._lines_forgotten += self._text.count("\n", 0, self._position)
            self._text = "".join([self._text[self._position :], *more])
            self._position = 0
        return bool(more)


def _invalid(path: Path, line: int, why: object) -> InputError:
    return InputError(
        f"{path}, line {line}: not valid JSON ({why}); give one object on each line, or one array of them"
    )
