"""Names the causes of slowness that megatrain's own records can tell apart, with the rank, the onset and the cost."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from megatrain.logs.episodes import Episode, Timeline, episode_in, largest_sums
from megatrain.logs.finding import Finding
from megatrain.logs.history import History
from megatrain.logs.nesting import PAUSES
from megatrain.logs.peers import beyond_peers, members_of, stage_levels
from megatrain.logs.rank_history import Frame, RankHistory, mean_of

LOOK_AT_THE_HOST = (
    "Look at that rank's host for another process, a slow disk or a throttled card, or leave the host out."
)
READ_FASTER = "Raise --num-workers, tokenise ahead of the run, and keep the data on a local disk."
_MOST_SLOW_RANKS = 3  # findings
_LEAST_RISE = 0.4  # of the time in collectives, which varies with other traffic
_MOSTLY = 0.6  # of its iterations, in which a rank is late if it is not so only now and then
_NOT_WORK = {f"timers_ms.{name}" for name in ("communication", "pipeline bubble", "batch generator", *PAUSES)}
_GPU = {"gpu.clock_mhz": "MHz", "gpu.temperature_c": "°C", "gpu.power_w": "W"}


@dataclass(frozen=True)
class _Cause:
    kind: str
    title: str
    waiting: str
    advice: str


_CAUSES = {
    "garbage collection": _Cause(
        "garbage-collection",
        "Pauses for garbage collection",
        "for Python's garbage collector",
        "Keep --manual-gc on, raise --manual-gc-interval, and look for code that keeps many small objects.",
    ),
    "data": _Cause("data", "Waiting for data", "for the data loader", READ_FASTER),
    "lengths": _Cause(
        "uneven-lengths",
        "Uneven sequence lengths",
        "for the rank with the longest sequences",
        "Give each rank more samples with a larger --global-batch-size, or cut or divide the longest.",
    ),
    "experts": _Cause(
        "uneven-experts",
        "Uneven expert loads",
        "for the rank with the busiest experts",
        "Raise --moe-loss-coeff, or lower --expert-parallel-size so that each rank has more experts.",
    ),
}


def slowness_findings(history: History) -> list[Finding] | None:
    """Return the findings, or None if the log has too few of the records that they need."""
    ranks = history.log.ranks
    has_causes = history.steady & np.isfinite(history.column("causes_ms.data")) & np.isfinite(history.iteration_ms)
    if ranks is None or has_causes.sum() < 4:
        return None
    found = [_from_a_cause(name, history, has_causes, ranks) for name in _CAUSES]
    found += [_slow_link(history, has_causes), _uneven_stages(ranks), *_slow_ranks(ranks)]
    return list(filter(None, found))


def _of_records(history: History, among: np.ndarray) -> Timeline:
    start = history.firsts[history.firsts <= among.argmax()][-1]
    before = int(history.iteration[start] - history.span[start])
    return Timeline(before, history.iteration[among], history.span[among], history.iteration_ms[among])


def _of_frames(ranks: RankHistory) -> Timeline:
    ends, spans, times = np.array([(frame.iteration, frame.span, frame.iteration_ms) for frame in ranks.steady]).T
    return Timeline(ranks.frames[0].since, ends, spans, times)


def _finding(cause: _Cause, episode: Episode, rank: int | None, more: str = "") -> Finding:
    when = "From the start" if episode.is_from_the_start else f"From iteration {episode.first:,}"
    when += "" if episode.last is None else f" to iteration {episode.last:,}"
    without = max(episode.iteration_ms - episode.ms, episode.iteration_ms / 100)
    speedup = episode.iteration_ms / without
    evidence = (
        f"{when}, an iteration of {episode.iteration_ms:,.1f} ms waits {episode.ms:,.1f} ms {cause.waiting}.{more} "
        f"Without that it would take {without:,.1f} ms, which is {speedup:.2f} times as fast."
    )
    return Finding(
        cause.kind, cause.title, episode.seconds, evidence, cause.advice, rank, episode.first, speedup=speedup
    )


def _from_a_cause(name: str, history: History, among: np.ndarray, ranks: RankHistory) -> Finding | None:
    delays = np.nan_to_num(history.column(f"causes_ms.{name}")[among])
    if not (episode := episode_in(delays, _of_records(history, among))):
        return None
    last = episode.last or np.inf
    frames = [frame for frame in ranks.steady if frame.iteration >= episode.first and frame.since < last]
    size = len(ranks.places.hosts)
    excess = beyond_peers(mean_of(frames, f"causes_ms.{name}", size), [0] * size) if frames else np.zeros(1)
    if excess.max() < 0.75 * episode.ms:
        return _finding(_CAUSES[name], episode, None, " No one rank stands out." if size > 1 else "")
    rank = int(excess.argmax())
    return _finding(_CAUSES[name], episode, rank, f" It is mostly {_named(rank, ranks)}.")


def _slow_link(history: History, among: np.ndarray) -> Finding | None:
    """Find collectives that take longer than they did earlier in the same job. Nothing tells how long they should."""
    sizes = history.column("global_batch_size")
    among = among & np.isfinite(transfers := history.column("causes_ms.transfer")) & (sizes == sizes[-1])
    among[: history.firsts[-1]] = False
    if among.sum() < 8:
        return None
    transfers, timeline = transfers[among], _of_records(history, among)
    rough = episode_in(transfers - _at_its_best(transfers), timeline)
    if rough is None or len(before := transfers[: rough.records.start]) < 2:
        return None
    usual = float(np.median(before))
    episode = episode_in(transfers - usual, timeline)
    if episode is None or episode.ms < max(_LEAST_RISE * usual, 3 * before.std()):
        return None
    advice = "Look for a link that flaps or has lost speed, for other jobs' traffic, and on CPUs for busy cores."
    more = f" Even the last rank to arrive spends that much more in collectives than the {usual:,.1f} ms before."
    return _finding(_Cause("slow-link", "The network has slowed", "for the network", advice), episode, None, more)


def _at_its_best(values: np.ndarray) -> float:
    """Return the lowest level of a series, in a way that noise does not lower much."""
    return min(float(np.median(part)) for part in np.array_split(values, min(8, max(1, len(values) // 4))))


def _uneven_stages(ranks: RankHistory) -> Finding | None:
    stages = members_of(ranks.places.stages)
    if len(stages) < 2:
        return None
    levels, timeline = stage_levels(ranks.of("work_ms"), ranks.places.stages), _of_frames(ranks)
    # A stage's share of the work does not change, so it is judged by its best. A rise is its ranks' doing.
    excess = levels - levels.mean(0)
    stage = int(np.argmax([_at_its_best(row) for row in excess]))
    episode = episode_in(excess[stage], timeline, len(stages))
    if not (episode and _at_its_best(excess[stage]) > episode.ms / 2):
        return None
    works = levels[:, episode.records].mean(1)
    more = f" It works {works[stage]:,.1f} ms, and stage {works.argmin()} only {works.min():,.1f}."
    advice = (
        "Choose a --pipeline-model-parallel-size that leaves the stages more alike: the last also has the output layer."
    )
    if len(stages[stage]) == 1:
        more += f" It has one rank, so that may instead be slow: {_named(stages[stage][0], ranks)}."
    cause = _Cause("uneven-stages", "Uneven pipeline stages", f"for stage {stage}", advice)
    return _finding(cause, episode, int(stages[stage][0]), more)


def lateness_of(ranks: RankHistory) -> np.ndarray:
    """Return the milliseconds by which each rank works longer than its peers in each frame, for no known reason.

    A stage's only rank is compared with the other stages, and with how it stood to them at its best.
    """
    work, stages = ranks.of("work_ms"), ranks.places.stages
    if len(set(stages)) < len(stages):
        return np.nan_to_num(beyond_peers(work, stages))
    return np.nan_to_num(beyond_peers(work - [[_at_its_best(row)] for row in work], [0] * len(stages)))


def _slow_ranks(ranks: RankHistory) -> Iterator[Finding]:
    lateness, timeline, hosts = lateness_of(ranks), _of_frames(ranks), np.array(ranks.places.hosts)
    suspicion = largest_sums((lateness - timeline.floor) * timeline.spans).max(1)
    for _ in range(_MOST_SLOW_RANKS):
        rank = int(suspicion.argmax())
        if suspicion[rank] <= 0:
            return
        suspicion[rank] = 0
        if episode := episode_in(lateness[rank], timeline, len(hosts)):
            means = np.average(lateness[:, episode.records], axis=1, weights=timeline.spans[episode.records])
            suspicion[is_late := means > episode.ms / 2] = 0
            yield _slow_rank(rank, is_late, episode, ranks)


def _slow_rank(rank: int, is_late: np.ndarray, episode: Episode, ranks: RankHistory) -> Finding:
    frames, hosts = ranks.steady[episode.records], np.array(ranks.places.hosts)
    is_there = hosts == hosts[rank]
    is_host = bool(is_late[is_there].all()) and is_there.sum() > 1
    share = mean_of(frames, "late_share", len(hosts))[rank]
    is_now_and_then = 0 < share < _MOSTLY
    more = f" It is late in {share:.0%} of the iterations." if is_now_and_then else ""
    more += _where_it_is_late(rank, frames, episode, ranks)
    others = np.flatnonzero(is_late & ~(is_there if is_host else np.arange(len(hosts)) == rank))
    if len(others):
        more += f" Also late are ranks {', '.join(map(str, others[:8]))}{', ...' if len(others) > 8 else ''}."
    kind, subject = ("slow-host", f"Host {hosts[rank]}") if is_host else ("slow-rank", f"Rank {rank}")
    waiting = f"for all {is_there.sum()} ranks of {hosts[rank]}" if is_host else f"for {_named(rank, ranks)}"
    cause = _Cause(kind, f"{subject} is slow{' now and then' if is_now_and_then else ''}", waiting, LOOK_AT_THE_HOST)
    return _finding(cause, episode, int(is_there.argmax()) if is_host else rank, more)


def _where_it_is_late(rank: int, frames: list[Frame], episode: Episode, ranks: RankHistory) -> str:
    """Return sentences on the timer in which a rank loses most, and on how its GPU differs."""
    size = len(ranks.places.hosts)
    means = {name: mean_of(frames, name, size) for name in ranks.names if name not in _NOT_WORK}
    excess = {name: beyond_peers(values, ranks.places.stages)[rank] for name, values in means.items()}
    timers = {name.removeprefix("timers_ms."): ms for name, ms in excess.items() if name.startswith("timers_ms.")}
    text = ""
    if timers and timers[name := max(timers, key=timers.__getitem__)] > episode.ms / 4:
        text += f" It takes {timers[name]:,.1f} ms longer than its peers in {name}."
    readings = [
        f"{means[name][rank]:,.0f} {unit} (theirs {means[name][rank] - excess[name]:,.0f})"
        for name, unit in _GPU.items()
        if np.isfinite(excess.get(name, np.nan))
    ]
    return text + (f" Its GPU is at {', '.join(readings)}." if readings else "")


def _named(rank: int, ranks: RankHistory) -> str:
    return f"rank {rank} on {ranks.places.hosts[rank]}"
