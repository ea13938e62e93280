"""Where the pieces of each tensor lie, in a form whose size does not grow with the ranks that share a tensor.

Equally long pieces that follow one another, in the files of evenly spaced ranks, are listed once: with their `count`
and the `rank_step` from one file to the next.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from megatrain.contracts import Piece

Entry = dict[str, Any]


class Index(NamedTuple):
    """The manifest's entries for the files of some ranks."""

    tensors: dict[str, Entry]
    files: dict[str, Entry]


def file_name(rank: int, number: int) -> str:
    return f"rank{rank:05d}-{number:03d}.safetensors"


def entry_of(piece: Piece, file: str, key: str) -> Entry:
    place: Entry = {"file": file, "start": piece.start, "stop": piece.start + len(piece.values)}
    if key != piece.name:
        place["key"] = key
    if piece.columns:
        place["columns"] = [piece.columns.start, piece.columns.stop]
    return {"shape": list(piece.shape), "dtype": str(piece.values.dtype).removeprefix("torch."), "pieces": [place]}


def merged(indexes: Iterable[Index]) -> Index:
    whole = Index({}, {})
    for index in indexes:
        whole.files.update(index.files)
        for name, entry in index.tensors.items():
            whole.tensors.setdefault(name, {**entry, "pieces": []})["pieces"] += entry["pieces"]
    for entry in whole.tensors.values():
        runs: list[Entry] = []
        for piece in sorted(entry["pieces"], key=lambda piece: (piece.get("columns", []), piece["start"])):
            if runs and (joined := _joined(runs[-1], piece)):
                runs[-1] = joined
            else:
                runs.append(piece)
        entry["pieces"] = runs
    return whole


def overlapping(pieces: Iterable[Entry], start: int, stop: int) -> Iterator[Entry]:
    """Yield, one by one, the pieces that hold some of the elements from `start` to `stop`."""
    for run in pieces:
        if not (length := run["stop"] - run["start"]) or start == stop:
            continue
        first = max(0, (start - run["start"]) // length)
        for index in range(first, min(run.get("count", 1), -((run["start"] - stop) // length))):
            place = {"start": run["start"] + index * length, "stop": run["stop"] + index * length}
            if index:
                rank, number = _numbers_of(run)
                place["file"] = file_name(rank + index * run["rank_step"], number)
            yield run | place


def _joined(run: Entry, more: Entry) -> Entry | None:
    """Return one run for both, if `more` continues `run`."""
    length = run["stop"] - run["start"]
    count = run.get("count", 1)
    (rank, number), (next_rank, next_number) = _numbers_of(run), _numbers_of(more)
    step, uneven = divmod(next_rank - rank, count)
    is_alike = all(run.get(name) == more.get(name) for name in ("key", "columns")) and number == next_number
    follows = (more["start"], more["stop"]) == (run["start"] + count * length, run["stop"] + count * length)
    if not (is_alike and follows) or uneven or not run.get("rank_step", step) == more.get("rank_step", step) == step:
        return None
    return run | {"count": count + more.get("count", 1), "rank_step": step}


def _numbers_of(run: Entry) -> tuple[int, int]:
    rank, number = map(int, re.findall(r"\d+", run["file"]))
    return rank, number
