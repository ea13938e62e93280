"""All that is said of one log."""

from dataclasses import dataclass

import numpy as np

from megatrain.logs.findings import Finding, findings_of
from megatrain.logs.history import History, standing_of
from megatrain.logs.log import Log
from megatrain.logs.summary import Summary, summarise

Curve = tuple[np.ndarray, np.ndarray]  # iterations, and values


@dataclass(frozen=True)
class Report:
    history: History
    summary: Summary
    findings: list[Finding]

    @classmethod
    def of(cls, log: Log) -> "Report":
        history = History(log)
        summary = summarise(history)
        return cls(history, summary, findings_of(history, summary))

    @property
    def name(self) -> str:
        return self.history.log.name

    def curve(self, name: str, most: int) -> Curve:
        """A column of the records, or `validation`, or `allocated_mb`, in at most so many points."""
        history = self.history
        if name in ("validation", "allocated_mb"):
            table = history.log.validations if name == "validation" else history.memory()
            iterations, values = table.column("iteration"), table.column("loss" if name == "validation" else name)
            among = standing_of(iterations)
        else:
            iterations, values = history.iteration, history.column(name)
            among = history.steady if name.startswith("timers_ms.") or name == "iteration_ms" else history.standing
        among = among & np.isfinite(values)
        values = values[among]  # and the whole column is freed before the next is made
        return _thinned(iterations[among], values, most)


def _thinned(iterations: np.ndarray, values: np.ndarray, most: int) -> Curve:
    """The lowest and the highest point of each stretch, so that no spike is lost."""
    if len(values) <= most:
        return iterations, values
    edges = np.linspace(0, len(values), most // 2 + 1).astype(int)
    stretches = zip(edges[:-1], np.split(values, edges[1:-1]), strict=True)
    kept = np.unique([start + place for start, part in stretches for place in (part.argmin(), part.argmax())])
    return iterations[kept], values[kept]
