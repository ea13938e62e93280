"""Ranks runs by their best validation score, if they all measured one on the same data."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

from megatrain.logs.log import Log
from megatrain.logs.scored import Scored, inferred
from megatrain.logs.scores import Score, score_names, score_of
from megatrain.utils.wording import counted

_WAY_OUT = (
    "To compare them, score each on one file with `megatrain evaluate`, or train them with one --valid-data, and an "
    "--eval-iters that covers all of it."
)


@dataclass(frozen=True)
class Place:
    """A run's best value of a score."""

    run: int  # among the logs, from 0
    log: str
    score: str  # as that run names it
    value: float
    iteration: int


@dataclass(frozen=True)
class Ranking:
    score: str
    mode: str
    places: list[Place]  # the best first, and without the runs that have no score


@dataclass(frozen=True)
class Outcome:
    ranking: Ranking | None
    bests: list[Place]  # each run's own, in the order of the logs
    notes: list[str]  # why there is no ranking, or what to know about it


@dataclass(frozen=True)
class _Entry:
    run: int
    log: Log
    score: Score

    @property
    def place(self) -> Place:
        assert self.score.best is not None
        iteration, value = self.score.best
        return Place(self.run, self.log.name, self.score.name, value, iteration)


def letter(run: int) -> str:
    return chr(ord("A") + run) if run < 26 else str(run + 1)


def rank(logs: Sequence[Log]) -> Outcome:
    """Rank by the first score that all the runs share: one that selects a run's best, or else another of the first.

    If no run's log tells its data, they are ranked all the same, with a note that says so.
    """
    runs = []
    notes = []
    for run, log in enumerate(logs):
        scores = [score_of(log, name) for name in score_names(log)]
        if entries := [_Entry(run, log, score) for score in scores if score.best]:
            runs.append(entries)
        else:
            notes.append(f"{letter(run)} has no validation score to be ranked by.")
    selecting = [entries[0] for entries in runs]
    bests = [entry.place for entry in selecting]
    if len(runs) < 2:
        return Outcome(None, bests, ["No winner is named: it takes two runs with a validation score.", *notes])
    for wanted in [*selecting, *runs[0][1:]]:
        if chosen := _shared(wanted, runs):
            ranking = _ranking_of(chosen, wanted.score)
            if wanted is not selecting[0] or any(a is not b for a, b in zip(chosen, selecting, strict=True)):
                why = _obstacles(selecting)
                notes.append(f"They are ranked by {ranking.score}, which all measured on the same data. {why}".strip())
            return Outcome(ranking, bests, [*notes, *_caveats(chosen)])
    is_untold = not any(_data(entry)[0].is_known for entry in selecting)
    if is_untold and len({entry.score.metric for entry in selecting}) == 1:
        return Outcome(_ranking_of(selecting, selecting[0].score), bests, [_obstacles(selecting), *notes])
    return Outcome(None, bests, [f"No winner is named. {_obstacles(selecting)} {_WAY_OUT}", *notes])


def _ranking_of(entries: list[_Entry], score: Score) -> Ranking:
    sign = 1 if score.mode == "min" else -1
    places = sorted((entry.place for entry in entries), key=lambda place: sign * place.value)
    return Ranking(score.name, str(score.mode), places)


def _shared(wanted: _Entry, runs: list[list[_Entry]]) -> list[_Entry] | None:
    """Return each run's score that is comparable with the one wanted, whatever the run calls its set."""
    chosen = []
    for entries in runs:
        alike = [wanted] if entries[0].run == wanted.run else [e for e in entries if not _difference(wanted, e)]
        if not alike:
            return None
        chosen.append(min(alike, key=lambda entry: entry.score.name != wanted.score.name))
    return None if any(_difference(*pair) for pair in combinations(chosen, 2)) else chosen


def _data(*entries: _Entry) -> list[Scored]:
    """Return the data that each score was measured on: from the records if all name it, or else from config.json."""
    told = [entry.score.scored for entry in entries if entry.score.scored]
    if len(told) == len(entries):
        return told
    if not all(each.is_known for each in told):
        return [Scored()] * len(entries)
    return [inferred(entry.log, entry.score.name) for entry in entries]


def _difference(one: _Entry, other: _Entry) -> str | None:
    """Return a sentence that says why two scores can't be compared, or None if they can."""
    both = f"{letter(one.run)} and {letter(other.run)}"
    if one.score.metric != other.score.metric:
        return f"{both} select their best by different scores, {one.score.name} and {other.score.name}."
    ours, theirs = _data(one, other)
    if not (ours.is_known and theirs.is_known):
        return f"It is not known whether {both} validate on the same data, so their scores may not be comparable."
    difference = ours.difference(theirs, one.score.metric)
    return difference and f"The validation {one.score.metric} of {both} is not comparable: {difference}."


def _obstacles(entries: list[_Entry]) -> str:
    return " ".join(filter(None, (_difference(entries[0], other) for other in entries[1:])))


def _caveats(entries: list[_Entry]) -> list[str]:
    notes = []
    data = _data(*entries)
    if any(each.is_by_name for each in data):
        notes.append("Not every log records what it scored, so the validation file is known only by its name.")
    if len({each.context for each in data}) > 1:
        contexts = [f"{each.context} in {letter(entry.run)}" for entry, each in zip(entries, data, strict=True)]
        notes.append(f"They read it with different contexts, in tokens: {', '.join(contexts)}.")
    for entry in entries:
        if left_out := len(entry.score.earlier[0]):
            earlier = counted(left_out, "earlier score")
            notes.append(f"The validation data of {letter(entry.run)} changed at a resume, which leaves out {earlier}.")
    return notes
