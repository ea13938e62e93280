"""Something that is wrong with a run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    kind: str
    title: str
    seconds_lost: float
    evidence: str
    advice: str
    rank: int | None = None
    iteration: int | None = None  # at which it began
    layer: str | None = None
    speedup: float | None = None  # how many times as fast the run would have been without it, while it lasted
