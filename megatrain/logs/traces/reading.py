"""Finds and parses profiler traces, which are JSON in Chrome's trace format."""

import json
import math
import re
import sys
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from megatrain.errors import InputError
from megatrain.logs.source import IN_A_RUN
from megatrain.storage.paths import is_file, natural_key, path_of
from megatrain.utils.reading import detect_encoding, read_chunks, read_lines, suffix_of

_OPENING_BYTES = 2**20  # a large job's process groups are listed before the events
_OPENING = re.compile(r'\s*(\[\s*)?\{\s*(".*?)?"(traceEvents"\s*:\s*\[|ph"\s*:\s*")', re.DOTALL)
_EARLIER_CATEGORIES = {"memcpy": "gpu_memcpy", "memset": "gpu_memset", "operator": "cpu_op"}


class Event(NamedTuple):
    name: str
    start: float  # in microseconds
    end: float
    thread: str


@dataclass(frozen=True)
class Trace:
    name: str
    rank: int | None
    events: dict[str, list[Event]]  # by category


def traces_in(name: str) -> list[Path]:
    """Return the traces that a name stands for: itself, or those in a folder. A log or a run folder has none."""
    if name == "-":
        return []
    path = path_of(name)
    with suppress(Exception):  # each decompressor and each store has its own errors, which the reader of logs reports
        if not path.is_dir():
            return [path] if is_file(path) and _is_trace(path) else []
        if not any(is_file(path / each) for each in IN_A_RUN):
            files = (each for each in path.iterdir() if suffix_of(each) == ".json" and is_file(each))
            return sorted(filter(_is_trace, files), key=natural_key)
    return []


def _is_trace(path: Path) -> bool:
    opening = b""
    for chunk in read_chunks(path, 0):
        if len(opening := opening + chunk) >= _OPENING_BYTES:
            break
    return _OPENING.match(opening.decode(detect_encoding(opening[:256]), "replace")) is not None


def read_trace(path: Path) -> Trace:
    events: defaultdict[str, list[Event]] = defaultdict(list)

    def take_event(item: dict[str, Any]) -> dict[str, Any] | None:
        """Keep only what is needed of each event as it is parsed, since a trace may have millions."""
        if "ph" not in item:
            return item
        if item["ph"] == "X":
            category = str(item.get("cat")).lower()
            events[_EARLIER_CATEGORIES.get(category, category)].append(_event(item, path))
        return None

    try:
        text = "".join(line for _, line in read_lines(path, _OPENING_BYTES))
        content = json.loads(text, object_hook=take_event, strict=False)
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path} is cut short or damaged ({error}); copy it again, or record another") from None
    return Trace(str(path), _rank(content, path), dict(events))


def _event(item: dict[str, Any], path: Path) -> Event:
    with suppress(KeyError, TypeError, ValueError, OverflowError):
        start, length = float(item["ts"]), float(item.get("dur", 0))
        if math.isfinite(start + length):
            thread = sys.intern(f"{item.get('pid')}/{item.get('tid')}")
            return Event(sys.intern(str(item.get("name"))), start, start + max(0.0, length), thread)
    raise InputError(f"{path} has an event, {item.get('name')!r}, whose ts or dur is no number; record another trace")


def _rank(content: Any, path: Path) -> int | None:
    """Return the rank that the trace records, or else the one in its name."""
    with suppress(KeyError, TypeError, ValueError, OverflowError):
        return int(content["distributedInfo"]["rank"])
    return int(found[1]) if (found := re.search(r"rank[-_]?(\d{1,9})", path.name)) else None
