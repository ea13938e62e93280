"""Ranks runs by their best validation score."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from megatrain.logs.directions import direction_of
from megatrain.logs.history import History, not_undone
from megatrain.logs.log import Log

_NO_SCORES = ("iteration", "time", "duration_ms")


@dataclass(frozen=True)
class Place:
    run: int  # among the logs, from 0
    log: str
    value: float
    iteration: int


@dataclass(frozen=True)
class Ranking:
    score: str
    mode: str
    places: list[Place]  # the best first, and without the runs that lack the score


def score_curve(log: Log, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the iterations and the values of a validation score, whether it was taken by epochs or by iterations."""
    table, column = (log.epochs, f"scores.{name}") if log.epochs else (log.validations, name)
    iterations, values = table.column("iteration"), table.column(column)
    among = not_undone(iterations) & np.isfinite(values) & np.isfinite(iterations)
    return iterations[among], values[among]


def selecting_score(log: Log) -> tuple[str, str] | None:
    """Return the name of the score that selects a run's best, and whether its "max" or its "min" does."""
    of_epochs = (name.removeprefix("scores.") for name in log.epochs.columns() if name.startswith("scores."))
    names = [*of_epochs, *(name for name in log.validations.columns() if name not in _NO_SCORES)]
    if not names:
        return None
    first = "loss" if "loss" in log.validations else names[0]
    name = asked if (asked := log.settings.get("validation_metric")) in names else first
    mode = log.settings.get("validation_mode") or direction_of(name)
    return (name, mode) if mode in ("max", "min") else None


def rank(histories: Sequence[History]) -> Ranking | None:
    """Rank by the score that the first run with one selects by. That of pretrained weights does not count."""
    if (selected := next(filter(None, (selecting_score(each.log) for each in histories)), None)) is None:
        return None
    name, mode = selected
    sign = 1 if mode == "min" else -1
    places = []
    for run, history in enumerate(histories):
        iterations, values = score_curve(history.log, name)
        if (trained := iterations > 0).any():
            best = (sign * values[trained]).argmin()
            places.append(Place(run, history.log.name, float(values[trained][best]), int(iterations[trained][best])))
    return Ranking(name, mode, sorted(places, key=lambda place: sign * place.value)) if places else None
