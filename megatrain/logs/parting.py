"""Finds the first logged iteration at which two runs' training losses differ."""

from dataclasses import dataclass

import numpy as np

from megatrain.logs.history import History

_PRINTED = 1e-6  # of a loss, which a log of text gives to seven digits
_LARGE_LOSS = 10  # above it the tolerance grows with the loss, as rounding does
_MOST_ROUNDING = 0.01  # of the mean loss
# The settings that leave a run's result as it is, but for rounding.
_ROUNDING = {
    *("ranks", "micro_batch_size", "gradient_accumulation_steps", "engine", "zero_stage", "deepspeed_config"),
    *("tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size", "expert_parallel_size"),
    *("precision", "tf32", "compile", "bitwise", "checkpoint_activations", "recompute_granularity"),
    *("sequence_parallel", "tp_comm_overlap"),
}
_NO_EFFECT = {
    *("config", "save", "load", "save_interval", "keep_last", "exit_interval", "num_workers", "data_cache_path"),
    *("log_interval", "eval_interval", "eval_iters", "tensorboard_dir", "wandb_exp_name"),
}


@dataclass(frozen=True)
class Parting:
    """Where a run's loss parts from the first run's. Losses are compared as means over the same iterations."""

    log: str
    compared: int  # intervals
    iteration: int | None = None
    losses: tuple[float, float] | None = None
    since: int | None = None  # those are the means of the iterations after this one
    largest: float | None = None  # difference in any interval
    is_rounding: bool = False  # they stay close, and only their layouts or precisions differ


@dataclass(frozen=True)
class _Means:
    """Each loss is the mean of `counts` iterations: those after `since` and up to `until` that were not skipped."""

    since: np.ndarray
    until: np.ndarray
    losses: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, history: History) -> "_Means":
        since, until = history.since(), history.iteration[history.standing]
        counts = until - since - np.nan_to_num(history.column("skipped")[history.standing])
        return cls(since, until, history.column("loss")[history.standing], np.maximum(counts, 0))

    def only(self, among: np.ndarray) -> "_Means":
        return _Means(self.since[among], self.until[among], self.losses[among], self.counts[among])

    def between(self, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean loss from each edge to the next, and whether the records cover all of that."""
        part = np.searchsorted(edges, self.until) - 1
        inside = (part >= 0) & (part < len(edges) - 1)
        inside[inside] = self.since[inside] >= edges[part[inside]]

        def total(values: np.ndarray) -> np.ndarray:
            return np.bincount(part[inside], values[inside], len(edges) - 1)

        means = total(np.where(self.counts > 0, self.losses * self.counts, 0)) / total(self.counts)
        return means, total(self.until - self.since) == np.diff(edges)


def parting(first: History, other: History, tolerance: float) -> Parting:
    if not all("loss" in each.table for each in (first, other)):
        return Parting(other.log.name, 0)
    since, until, ours, theirs = _over_the_same_iterations(_Means.of(first), _Means.of(other))
    allowed = tolerance * np.fmax(1, np.abs(ours) / _LARGE_LOSS)
    if not all(each.dialect == "megatrain" and "time" in each.table for each in (first, other)):
        allowed = allowed + _PRINTED * np.nan_to_num(np.abs(ours))
    gaps = np.where(np.isfinite(ours) | np.isfinite(theirs), np.abs(ours - theirs), 0)
    apart = ~(gaps <= allowed) | np.isinf(gaps)
    largest = float(gaps.max()) if len(gaps) else None
    if not apart.any():
        return Parting(other.log.name, len(until), largest=largest)
    at = apart.argmax()
    is_rounding = bool(gaps.max() < _MOST_ROUNDING * np.abs(ours).mean()) and _differ_in_layout(first, other)
    losses = float(ours[at]), float(theirs[at])
    return Parting(other.log.name, len(until), int(until[at]), losses, int(since[at]), largest, is_rounding)


def _over_the_same_iterations(one: _Means, other: _Means) -> tuple[np.ndarray, ...]:
    """Return the starts and ends of the intervals that both runs' records add up to, and each run's mean losses."""
    _, left, right = np.intersect1d(one.until, other.until, True, return_indices=True)
    alike = one.since[left] == other.since[right]
    left, right = left[alike], right[alike]
    matched = one.since[left], one.until[left], one.losses[left], other.losses[right]
    if len(left) == min(len(one.until), len(other.until)):
        return matched
    # A record at an epoch's end is followed by one that covers its iterations again.
    one, other = (each.only(np.diff(each.since, append=np.inf) != 0) for each in (one, other))
    edges = np.intersect1d(np.union1d(one.since, one.until), np.union1d(other.since, other.until), True)
    if len(edges) < 2:
        return matched
    (ours, covers), (theirs, also_covers) = one.between(edges), other.between(edges)
    new = covers & also_covers & ~np.isin(edges[1:], matched[1])
    merged = edges[:-1][new], edges[1:][new], ours[new], theirs[new]
    order = np.append(matched[1], merged[1]).argsort()
    return tuple(np.append(*pair)[order] for pair in zip(matched, merged, strict=True))


def _differ_in_layout(first: History, other: History) -> bool:
    """Return whether two runs on the same data have other layouts, and no other setting that bears on the loss."""
    ours, theirs = first.log, other.log
    differing = {name for name in ours.settings if ours.settings[name] != theirs.settings.get(name)} - _NO_EFFECT
    has_same_data = bool(ours.config) and ours.config.get("data") == theirs.config.get("data")
    return has_same_data and bool(differing) and differing <= _ROUNDING
