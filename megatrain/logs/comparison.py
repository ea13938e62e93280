"""Several runs side by side, each against the first."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from megatrain.logs.history import History
from megatrain.logs.summary import Summary

_MOVED = 0.1  # of a timer, if that is also a hundredth of the iteration


@dataclass(frozen=True)
class Parting:
    """Where a run's loss leaves the first run's. Only records that cover the same iterations are compared."""

    log: str
    compared: int
    iteration: int | None = None
    losses: tuple[float, float] | None = None


@dataclass(frozen=True)
class Comparison:
    timers_ms: dict[str, list[float]]  # with the whole iteration first; NaN where a run lacks one
    moved: list[str]  # the timers that moved most come first
    settings: dict[str, list[Any]]  # those that differ, among the runs whose settings are known
    partings: list[Parting]


def compare(histories: Sequence[History], summaries: Sequence[Summary], tolerance: float) -> Comparison:
    means = [{"iteration": each.iteration_ms} | {timer.name: timer.mean for timer in each.timers} for each in summaries]
    timers = {name: [run.get(name, math.nan) for run in means] for run in means for name in run}
    least = {name: max(_MOVED * times[0], summaries[0].iteration_ms / 100) for name, times in timers.items()}
    moves = {name: max(np.nan_to_num(abs(time - times[0])) for time in times) for name, times in timers.items()}
    moved = sorted(
        (name for name in timers if name != "iteration" and moves[name] > least[name]), key=moves.__getitem__
    )
    partings = [_parting(histories[0], other, tolerance) for other in histories[1:]]
    return Comparison(timers, moved[::-1], _differences([_settings(each) for each in histories]), partings)


def _settings(history: History) -> dict[str, Any]:
    """The run's own record of them, or else what its lines give away."""
    lasts = {
        name: history.table.column(name, len(history.table) - 1)[0] for name in ("global_batch_size", "train_iters")
    }
    return {name: int(value) for name, value in lasts.items() if math.isfinite(value)} | history.log.settings


def _differences(runs: list[dict[str, Any]]) -> dict[str, list[Any]]:
    names = dict.fromkeys(name for run in runs for name in run if name != "save")
    known = {name: {str(run[name]) for run in runs if name in run} for name in names}
    return {name: [run.get(name, "?") for run in runs] for name in names if len(known[name]) > 1}


def _parting(first: History, other: History, tolerance: float) -> Parting:
    if not all("loss" in each.table for each in (first, other)):
        return Parting(other.log.name, 0)
    ours, theirs = (np.flatnonzero(each.standing) for each in (first, other))
    _, left, right = np.intersect1d(first.iteration[ours], other.iteration[theirs], True, return_indices=True)
    # A loss is the mean since the last record that stands, even across a resume.
    alike = np.diff(first.iteration[ours], prepend=0)[left] == np.diff(other.iteration[theirs], prepend=0)[right]
    ours, theirs = ours[left[alike]], theirs[right[alike]]
    losses = first.column("loss")[ours], other.column("loss")[theirs]
    apart = ~np.isclose(*losses, rtol=0, atol=tolerance, equal_nan=True)
    if not apart.any():
        return Parting(other.log.name, len(ours))
    at = apart.argmax()
    return Parting(other.log.name, len(ours), int(first.iteration[ours[at]]), (losses[0][at], losses[1][at]))
