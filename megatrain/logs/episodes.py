"""Finds the stretch of a run in which a delay was real: large, lasting, and more than the noise of the timers."""

import math
from dataclasses import dataclass

import numpy as np

from megatrain.logs.peers import LATE_SHARE

_LEAST_SHARE, _LEAST_MS = 0.05, 5  # of an iteration
_LEAST_RECORDS = 4
_LEAST_LOSS = 0.01  # of the whole time, for a delay that is over
_QUARTILE_OF_A_STEP = 0.45  # in deviations: the size of the step between two values of normal noise


@dataclass(frozen=True)
class Timeline:
    """Records in order, each of the `spans` iterations up to its end. They leave out the warm-up."""

    start: int  # the iteration before the first, with the warm-up
    ends: np.ndarray
    spans: np.ndarray
    iteration_ms: np.ndarray

    @property
    def floor(self) -> float:
        """The delay below which a record does not count as slow."""
        return max(_LEAST_MS / 2, LATE_SHARE * float(np.median(self.iteration_ms)))


@dataclass(frozen=True)
class Episode:
    records: slice
    first: int  # iteration
    last: int | None  # None if it goes on
    is_from_the_start: bool
    ms: float  # of delay in an iteration
    iteration_ms: float
    seconds: float


def episode_in(delays: np.ndarray, timeline: Timeline, series: int = 1) -> Episode | None:
    """Return the costliest episode, if any. The more `series` were searched for this one, the clearer it must be."""
    if len(delays) < _LEAST_RECORDS:
        return None
    spans = timeline.spans
    records = _costliest(delays - timeline.floor, spans)
    # Half its height parts an episode best from what lies around it.
    records = _costliest(delays - np.average(delays[records], weights=spans[records]) / 2, spans)
    own = delays[records]
    ms, iteration_ms = (
        float(np.average(each[records], weights=spans[records])) for each in (delays, timeline.iteration_ms)
    )
    if np.sum(own > timeline.floor) < _LEAST_RECORDS or ms < max(_LEAST_MS, _LEAST_SHARE * iteration_ms):
        return None

    noise = np.percentile(np.abs(np.diff(delays)), 25) / _QUARTILE_OF_A_STEP
    by_chance = 1 + math.sqrt(2 * math.log(series * len(delays)))
    seconds = ms * float(spans[records].sum()) / 1000
    goes_on = len(delays) - records.stop <= max(2, len(own) // 4)
    is_clear = own.mean() * math.sqrt(len(own)) >= max(by_chance * noise, 3 * own.std())
    if not (is_clear and (goes_on or 1000 * seconds >= _LEAST_LOSS * (timeline.iteration_ms @ spans))):
        return None
    is_from_the_start = records.start <= len(own) // 10
    first = timeline.start + 1 if is_from_the_start else _onset(delays, timeline, records.start, ms)
    last = None if goes_on else int(timeline.ends[records.stop - 1])
    return Episode(records, first, last, is_from_the_start, ms, iteration_ms, seconds)


def largest_sums(gains: np.ndarray) -> np.ndarray:
    """Return, for each place in the last dimension, the largest sum of a run of values that ends there."""
    totals = np.cumsum(gains, axis=-1)
    return totals - np.minimum.accumulate(totals - gains, axis=-1)


def _costliest(excess: np.ndarray, spans: np.ndarray) -> slice:
    gains = excess * spans
    stop = int(largest_sums(gains).argmax()) + 1
    return slice(stop - 1 - int(np.cumsum(gains[:stop][::-1]).argmax()), stop)


def _onset(delays: np.ndarray, timeline: Timeline, first: int, ms: float) -> int:
    """Return the iteration at which a delay began. A record shows as much of it as it has of slow iterations."""
    around = slice(first - 1, first + 1)
    slow = np.clip(delays[around] / ms, 0, 1) @ timeline.spans[around]
    return int(timeline.ends[first]) - max(1, round(slow)) + 1
