"""A run's validation scores: their curves, the one that selects its best, and the data that each was measured on."""

from dataclasses import dataclass

import numpy as np

from megatrain.logs.directions import direction_of
from megatrain.logs.history import standing_scores
from megatrain.logs.log import Log
from megatrain.logs.scored import Scored, inferred, recorded, settings_behind

Curve = tuple[np.ndarray, np.ndarray]  # iterations, and values

_NO_SCORES = ("iteration", "time", "duration_ms")


@dataclass(frozen=True)
class Score:
    """A score's curve on the data of its latest validation. It may hold NaN."""

    name: str
    mode: str | None  # "min" or "max", if it is known which is better
    iterations: np.ndarray
    values: np.ndarray
    earlier: Curve  # on other data, before a resume changed it
    scored: Scored | None  # as the records give it, if they do

    @property
    def metric(self) -> str:
        """The score's name, without the `SET/` before it."""
        return self.name.rpartition("/")[2]

    @property
    def curve(self) -> Curve:
        return self.iterations[np.isfinite(self.values)], self.values[np.isfinite(self.values)]

    @property
    def best(self) -> tuple[int, float] | None:
        """The iteration and the value of the best score. Iteration 0 does not count, and a tie keeps the earlier."""
        iterations, values = self.curve
        if self.mode is None or not (trained := iterations > 0).any():
            return None
        best = (values[trained] if self.mode == "min" else -values[trained]).argmin()
        return int(iterations[trained][best]), float(values[trained][best])


def score_names(log: Log) -> list[str]:
    """Return the names of a log's scores. The one that selects its best comes first."""
    if log.epochs:
        names = [name.removeprefix("scores.") for name in log.epochs.columns() if name.startswith("scores.")]
    else:
        names = [name for name in log.validations.columns() if name not in _NO_SCORES]
        names = [name for name in names if not name.startswith("corpora.")]
    return sorted(names, key=lambda name: name != log.settings.get("validation_metric"))


def selecting_score(log: Log) -> Score | None:
    return next((score_of(log, name) for name in score_names(log)), None)


def score_of(log: Log, name: str) -> Score:
    table = log.scores
    iterations, values = table.column("iteration"), table.column(f"scores.{name}" if log.epochs else name)
    standing = standing_scores(log, table) & np.isfinite(iterations)
    has_value = standing & np.isfinite(values)
    last = int(np.flatnonzero(has_value)[-1]) if has_value.any() else len(table) - 1
    is_alike, scored = _alike(log, name, last)
    mode = log.settings.get("validation_mode") if score_names(log)[:1] == [name] else None
    among, earlier = standing & is_alike, has_value & ~is_alike
    mode = mode if mode in ("min", "max") else direction_of(name)
    return Score(name, mode, iterations[among], values[among], (iterations[earlier], values[earlier]), scored)


def _alike(log: Log, name: str, last: int) -> tuple[np.ndarray, Scored | None]:
    """Return a mask of the rows that scored the same data as row `last`, and what that row records of the data."""
    stretches = {row: recorded(sets, name) if sets else None for row, sets in log.scored.items()}
    latest = next((stretches[row] for row in reversed(stretches) if row <= last), None)
    is_alike = np.ones(len(log.scores), bool)
    for row, own in stretches.items():
        is_alike[row:] = latest is None or own is None or _are_same(own, latest, name)
    # Rows from before the records said so are of the next one's data, unless a resume in between changed a setting.
    first = min(next(iter(stretches), last), last)
    is_alike[:first] = is_alike[first : first + 1].all()
    behind = settings_behind(log, inferred(log, name))
    for start in log.starts:
        is_told = latest is not None and latest.is_known and start.scores_row > first
        if is_told or behind.isdisjoint(start.changed):
            continue
        if start.scores_row > last:  # so config.json describes other data than any that was scored
            return is_alike, Scored()
        is_alike[: start.scores_row] = False
    return is_alike, latest


def _are_same(one: Scored, other: Scored, name: str) -> bool:
    if not (one.is_known and other.is_known):
        return one.is_known == other.is_known
    return one.context == other.context and one.difference(other, name.rpartition("/")[2]) is None
