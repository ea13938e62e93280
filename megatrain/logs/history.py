"""A log as one run: which records stand after its restarts, what each covers, and which are its warm-up."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from megatrain.logs.log import ColumnStore, Log
from megatrain.logs.nesting import PAUSES, parents_of

_WARM_UP_FACTOR = 1.5
_ROWS_AT_ONCE = 2**13
_COUNTS = {"iteration", "epoch", "consumed_samples", "consumed_tokens", "global_batch_size", "skipped", "nan"}
_COUNTS |= {"slowest_rank", "rank", "since"}
_NOT_OF_A_RECORD = {"train_iters", "skipped_so_far", "allocated_mb", "max_allocated_mb"}


class History:
    """A log's records as arrays. `standing` masks out those that a restart undid, and `steady` also the warm-up.

    In a log of 1 GB an array may take 100 MB, so callers should hold at most two of their own at once.
    """

    def __init__(self, log: Log) -> None:
        self.log = log
        self.table = log.train or log.steps
        self.dialect = log.dialect or ("deepspeed" if log.steps else "unknown")
        self.iteration = self.table.column("iteration")
        self.standing = not_undone(self.iteration)
        announced = {start.row: start.iteration for start in log.starts if start.row < len(log.train)}
        # The first record of each start.
        self.firsts = np.union1d(np.flatnonzero(np.diff(self.iteration) <= 0) + 1, [0, *announced]).astype(int)
        self.span = self._spans(announced)

        has_own_timers = any(name.startswith("timers_") for name in self.table.columns())
        self._timed = self.table if has_own_timers else log.steps
        named = (name.partition(".") for name in self._timed.columns())
        self.timers = list(dict.fromkeys(name for group, _, name in named if group.startswith("timers_") and name))
        self.parents = parents_of(self.timers, log.parents, self.dialect)
        self.iteration_ms = self._iteration_ms()
        self.warm_up = self._warm_up()
        self.steady = self.standing & ~self.warm_up
        if not self.steady.any():
            self.steady = self.standing

    def column(self, name: str) -> np.ndarray:
        if name == "skipped" and "skipped_so_far" in self.table:
            counts = np.fmax.accumulate(np.nan_to_num(self.table.column("skipped_so_far")))
            return np.diff(counts, prepend=0)
        if name == "iteration_ms":
            return self.iteration_ms
        if name.startswith("timers_ms."):
            return self.timer(name.removeprefix("timers_ms."))
        return self.table.column(name)

    def since(self) -> np.ndarray:
        """Return, for each standing record, the iteration after which its mean loss and its counts begin.

        megatrain's begin at a multiple of the log interval: a resume, a branch or an epoch's end does not clear them.
        """
        iterations = self.iteration[self.standing]
        logged = self.table.column("since")[self.standing]
        if np.isfinite(logged).all():
            return logged
        since = iterations - self.span[self.standing]
        if self.dialect == "megatrain":
            intervals = self._intervals()[self.standing]
            before = [start.changed.get("log_interval") for start in self.log.starts if start.row == 0]
            since[0] -= np.nan_to_num(since[0] % next(filter(None, map(_interval, [*before, intervals[0]])), np.nan))
            since[1:] = np.where(iterations[:-1] % intervals[:-1] > 0, since[0], iterations[:-1])
            np.maximum.accumulate(since, out=since)
        np.copyto(since, logged, where=np.isfinite(logged))
        return since

    def total(self, name: str) -> int:
        """Return the sum of a count. A record does not add to it if the next one counts the same iterations again."""
        counts = self.column(name)[self.standing]
        if (counts > 0).any() and self.dialect == "megatrain":
            counts = counts[np.diff(self.since(), append=np.inf) != 0]
        return int(np.sum(counts, where=np.isfinite(counts)))

    def rate(self, name: str) -> float:
        """Return the mean of a rate over the steady time. A mean over iterations would flatter an uneven run."""
        rates = self.column(name)
        among = self.steady & np.isfinite(rates) & (self.iteration_ms > 0)
        if not among.any():
            return self.mean(rates)
        return self.seconds(rates * self.iteration_ms, among) / self.seconds(self.iteration_ms, among)

    def rows_that_change(self, settings: Collection[str]) -> list[int]:
        """Return the first row of each start that changed one of the settings."""
        return [start.row for start in self.log.starts if not start.changed.keys().isdisjoint(settings)]

    def timer(self, name: str) -> np.ndarray:
        """Return a timer's milliseconds per iteration. If only the ranks' extremes are logged, return the maximum."""
        key = f"timers_ms.{name}" if f"timers_ms.{name}" in self._timed else f"timers_max_ms.{name}"
        if self._timed is self.table:
            return self.table.column(key)
        # DeepSpeed's, from each step, averaged over the trainer's intervals.
        steps = self._timed.column("iteration")
        kept = not_undone(steps) & np.isfinite(values := self._timed.column(key))
        ends = [np.searchsorted(steps[kept], edge, "right") for edge in (self.iteration - self.span, self.iteration)]
        totals = np.concatenate([[0], np.cumsum(values[kept])])
        return (totals[ends[1]] - totals[ends[0]]) / np.where(ends[1] > ends[0], ends[1] - ends[0], np.nan)

    def mean(self, values: np.ndarray, among: np.ndarray | None = None) -> float:
        """Return the mean over the steady iterations that have a value, or NaN if none has."""
        chosen = (self.steady if among is None else among) & np.isfinite(values)
        return self._over_spans(values, chosen) / float(np.sum(self.span, where=chosen)) if chosen.any() else np.nan

    def seconds(self, ms_an_iteration: np.ndarray, among: np.ndarray | None = None) -> float:
        chosen = (self.steady if among is None else among) & np.isfinite(ms_an_iteration)
        return self._over_spans(ms_an_iteration, chosen) / 1000

    def memory(self) -> ColumnStore:
        return self.log.memory or self.log.steps

    def record_keys(self) -> list[str]:
        names = [name for name in self.table.columns() if name not in _NOT_OF_A_RECORD]
        if "skipped_so_far" in self.table:
            names.append("skipped")
        if self.timers:
            names.append("iteration_ms")
        return list(dict.fromkeys([*names, *(f"timers_ms.{name}" for name in self.timers)]))

    def records(self) -> Iterator[dict[str, Any]]:
        """Yield the records that no restart undid, as `train` records of metrics.jsonl."""
        readers: dict[str, Callable[[int, int], np.ndarray]] = {}
        for name in self.record_keys():
            stored = name if name in self.table else name.replace("timers_ms.", "timers_max_ms.")
            is_stored = stored in self.table
            readers[name] = partial(self.table.column, stored) if is_stored else partial(_part, self.column(name))
        return ({"event": "train", **record} for record in _records(readers, self.standing) if not self.log.is_empty)

    def _over_spans(self, values: np.ndarray, chosen: np.ndarray) -> float:
        """Return the sum over the chosen records' iterations. It works in chunks, to avoid another full array."""
        parts = (slice(start, start + _ROWS_AT_ONCE) for start in range(0, len(values), _ROWS_AT_ONCE))
        return float(sum(np.sum(values[part] * self.span[part], where=chosen[part]) for part in parts))

    def _spans(self, announced: dict[int, int]) -> np.ndarray:
        """Return how many iterations each record covers. If unknown, a start's first is assumed like the next."""
        if self.dialect == "deepspeed" and any(name.startswith("timers_") for name in self.table.columns()):
            return np.broadcast_to(1.0, len(self.table))
        span = np.diff(self.iteration, prepend=0)
        nexts = np.append(span, 0)[self.firsts + 1]
        usual = np.median(span[span > 0]) if (span > 0).any() else 1
        span[self.firsts] = np.minimum(self.iteration[self.firsts], np.where(nexts > 0, nexts, usual))
        if 0 not in announced and self.dialect == "megatrain" and "time" in self.table:
            span[0] = self.iteration[0]  # metrics.jsonl holds the whole run
        for row, iteration in announced.items():
            span[row] = self.iteration[row] - iteration
        return np.maximum(span, 1)

    def _intervals(self) -> np.ndarray:
        """Return the --log-interval of each record. With no settings, it is the commonest step between two."""
        usual = _interval(self.log.settings.get("log_interval"))
        if usual is None:
            steps, counts = np.unique(self.span[:_ROWS_AT_ONCE], return_counts=True)
            usual = steps[counts.argmax()]
            usual = usual if np.mean(self.iteration % usual == 0) > 0.5 else np.nan
        intervals = np.full(len(self.iteration), usual)
        for start in reversed(self.log.starts):
            if before := _interval(start.changed.get("log_interval")):
                intervals[: start.row] = before
        return intervals

    def _iteration_ms(self) -> np.ndarray:
        if "iteration_ms" in self.table or not self.timers:
            return self.table.column("iteration_ms")
        total = np.zeros(len(self.table))
        for name in self.timers:
            if name not in self.parents and name not in PAUSES:
                times = self.timer(name)
                np.add(total, times, out=total, where=np.isfinite(times))
        total[total <= 0] = np.nan
        return total

    def _warm_up(self) -> np.ndarray:
        """Return a mask of the slow records after each start, in which the run compiles and fills caches and pools."""
        warm_up = np.zeros(len(self.iteration), bool)
        later = np.isfinite(self.iteration_ms)
        later[self.firsts] = False
        if later.any():
            median, usual_most = np.percentile(self.iteration_ms[later], [50, 90], overwrite_input=True)
            is_slow = self.iteration_ms > max(_WARM_UP_FACTOR * median, usual_most)
            rows = self.firsts
            for _ in range(3):
                rows = rows[rows < len(warm_up)]
                rows = rows[is_slow[rows]]
                warm_up[rows] = True
                rows = rows + 1
        return warm_up


def not_undone(iteration: np.ndarray) -> np.ndarray:
    """Return a mask of the records that still count. A later record of the same or an earlier iteration undoes one."""
    least_later = np.minimum.accumulate(iteration[::-1])[::-1][1:]
    return np.append(iteration[:-1] < least_later, iteration[-1:] < np.inf)


def standing_scores(log: Log, table: ColumnStore) -> np.ndarray:
    """Return a mask of the validations that still count. A resume or a rollback undoes those past its checkpoint."""
    iterations = table.column("iteration")
    standing = not_undone(iterations)
    for start in log.starts:
        standing[: start.scores_row] &= iterations[: start.scores_row] <= start.iteration
    return standing


def latest_scores(log: Log, table: ColumnStore) -> list[dict[str, Any]]:
    """Return the validations that no restart undid."""
    readers = {name: partial(table.column, name) for name in table.columns()}
    return list(_records(readers, standing_scores(log, table)))


def _interval(setting: Any) -> float | None:
    """Return a log interval as a number, or None if it is invalid. A text log gives it as a string."""
    with suppress(TypeError, ValueError, OverflowError):
        return float(setting) if 1 <= float(setting) < np.inf else None
    return None


def _part(values: np.ndarray, start: int, stop: int) -> np.ndarray:
    return values[start:stop]


def _records(readers: Mapping[str, Callable[[int, int], np.ndarray]], chosen: np.ndarray) -> Iterator[dict[str, Any]]:
    """Yield rows for JSON. A missing or infinite number becomes null, or is left out of a nested object."""
    groups = {name.partition(".")[0] for name in readers if "." in name}
    names = [name for name in readers if name not in groups]
    places = [(*name.partition(".")[::2], name in _COUNTS) for name in names]
    for start in range(0, len(chosen), _ROWS_AT_ONCE):
        among = chosen[start : start + _ROWS_AT_ONCE]
        block = np.column_stack([readers[name](start, start + len(among))[among] for name in names])
        for row in np.where(np.isfinite(block), block, None).tolist():  # type: ignore[call-overload]
            record: dict[str, Any] = {}
            for (key, inner, is_count), value in zip(places, row, strict=True):
                if not inner:
                    record[key] = int(value) if is_count and value is not None else value
                elif value is not None:
                    record.setdefault(key, {})[inner] = value
            yield record
