"""ranks.jsonl: each rank's figures through a run, in a file of bounded size. docs/formats.md describes it."""

import base64
import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from pathlib import Path

import numpy as np

from megatrain.storage.paths import content_of
from megatrain.utils.files import check_format_version, write_atomically
from megatrain.utils.reading import print_note

FILE_NAME = "ranks.jsonl"
FORMAT_VERSION = 1
_MOST_CELLS = 2**19  # frames x ranks
_FEWEST_FRAMES, _MOST_FRAMES = 32, 1024


@dataclass(frozen=True)
class Places:
    """Each rank's host and pipeline stage."""

    hosts: list[str]
    stages: list[int]


@dataclass(frozen=True)
class Frame:
    """Each rank's means over the iterations after `since`, up to `iteration`."""

    since: int
    iteration: int
    is_warm_up: bool
    iteration_ms: float
    figures: dict[str, np.ndarray]

    @property
    def span(self) -> int:
        return self.iteration - self.since


@dataclass(frozen=True)
class RankHistory:
    places: Places
    frames: list[Frame]  # that no restart has undone

    @cached_property
    def steady(self) -> list[Frame]:
        return [frame for frame in self.frames if not frame.is_warm_up] or self.frames

    @cached_property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for frame in self.steady for name in frame.figures))

    def of(self, name: str) -> np.ndarray:
        """Return a figure by rank and steady frame."""
        return np.stack([_figure(frame, name, len(self.places.hosts)) for frame in self.steady], axis=1, dtype=float)


def read_rank_history(path: Path) -> RankHistory | None:
    """Return a file's history, without any damaged line, or None if there is none."""
    try:
        first, *lines = content_of(path).splitlines()
        header = json.loads(first)
        version = int(header["format_version"])
        places = Places(list(map(str, header.get("hosts", ()))), list(map(int, header.get("stages", ()))))
    except OSError:
        return None
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
        print_note(f"the first line of {path} is damaged, so the ranks' history in it is left out")
        return None
    check_format_version(path, version, FORMAT_VERSION)
    frames: list[Frame] = []
    for line in lines:
        with suppress(ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
            frame = _parsed(line, len(places.hosts))
            while frames and frames[-1].iteration > frame.since:
                frames.pop()
            frames.append(frame)
    return RankHistory(places, frames) if frames and len(places.hosts) == len(places.stages) > 0 else None


class RankHistoryWriter:
    """Appends frames, and merges the older ones when there are too many. Other `places` begin a new history."""

    def __init__(self, path: Path, places: Places) -> None:
        self._path = path
        self._places = places
        self._most = min(max(_MOST_CELLS // len(places.hosts), _FEWEST_FRAMES), _MOST_FRAMES)
        self._count: int | None = None  # of the frames in the file, once this has rewritten it

    def add(self, frame: Frame) -> None:
        if self._count is None or self._count >= self._most:
            self._count = self._rewrite()
        with self._path.open("a") as file:
            file.write(_line(frame))
        self._count += 1

    def _rewrite(self) -> int:
        earlier = read_rank_history(self._path)
        frames = earlier.frames if earlier and earlier.places == self._places else []
        if len(frames) >= self._most:
            quarter = self._most // 4
            frames = [*_coarser(frames[:-quarter], quarter), *frames[-quarter:]]
        header = {"format_version": FORMAT_VERSION, "hosts": self._places.hosts, "stages": self._places.stages}
        write_atomically(self._path, "".join([json.dumps(header) + "\n", *map(_line, frames)]))
        return len(frames)


def mean_of(frames: Sequence[Frame], name: str, ranks: int) -> np.ndarray:
    """Return each rank's mean of a figure over the frames' iterations. It is NaN for a GPU that gave no reading."""
    values = np.stack([_figure(frame, name, ranks) for frame in frames])
    weights = np.where(np.isfinite(values), np.array([[frame.span] for frame in frames]), 0)
    totals = weights.sum(0)
    return np.divide(np.nansum(values * weights, 0), totals, out=np.full(ranks, np.nan), where=totals > 0)


def _figure(frame: Frame, name: str, ranks: int) -> np.ndarray:
    """Return a frame's figure. A timer is absent from the frames in which it did not run."""
    return frame.figures[name] if name in frame.figures else np.full(ranks, np.nan if name.startswith("gpu.") else 0.0)


def _coarser(frames: Sequence[Frame], count: int) -> Iterable[Frame]:
    """Merge frames into at most `count` of about one length, and drop those of a warm-up."""
    first, length = frames[0].since, frames[-1].iteration - frames[0].since
    steady = (frame for frame in frames if not frame.is_warm_up)
    for _, group in groupby(steady, lambda frame: (frame.since - first) * count // length):
        own = list(group)
        names = {name: len(values) for frame in own for name, values in frame.figures.items()}
        ms = float(np.average([frame.iteration_ms for frame in own], weights=[frame.span for frame in own]))
        yield Frame(
            own[0].since, own[-1].iteration, False, ms, {name: mean_of(own, name, names[name]) for name in names}
        )


def _line(frame: Frame) -> str:
    figures = {
        name: base64.b64encode(values.astype("<f4").tobytes()).decode() for name, values in frame.figures.items()
    }
    return json.dumps({**vars(frame), "figures": figures}) + "\n"


def _parsed(line: bytes, ranks: int) -> Frame:
    record = json.loads(line)
    figures = {name: np.frombuffer(base64.b64decode(text), "<f4") for name, text in record["figures"].items()}
    frame = Frame(
        int(record["since"]),
        int(record["iteration"]),
        bool(record["is_warm_up"]),
        float(record["iteration_ms"]),
        figures,
    )
    if not 0 <= frame.since < frame.iteration < 2**53 or any(len(values) != ranks for values in figures.values()):
        raise ValueError("the frame is damaged")
    return frame
