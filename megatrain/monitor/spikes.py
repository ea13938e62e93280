"""Tells a loss spike from noise."""

from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median

_WINDOW, _LEAST_HISTORY = 50, 10
_MAD_TO_DEVIATION = 1.4826  # for a normal distribution
_LEAST_RISE = 0.05  # of the loss, since a large batch has next to no noise


@dataclass
class Spike:
    """Detects loss spikes. One begins `threshold` deviations above the recent median and ends at half that height."""

    recent: list[float] = field(default_factory=list)  # outside spikes
    began: int | None = None
    length: int = 0

    def observe(self, iteration: int, loss: float, threshold: float) -> None:
        if loss < self._limit(threshold):  # which NaN is not
            self.recent = [*self.recent, loss][-_WINDOW:]
            self.began = None
            self.length = 0
        else:
            self.began = self.began or iteration
            self.length = self.length + 1

    def _limit(self, threshold: float) -> float:
        if len(self.recent) < _LEAST_HISTORY:
            return float("inf")
        # Noise is measured between neighbours, so that the steep fall of a young run does not pass for it.
        noise = _MAD_TO_DEVIATION * median(abs(after - before) for before, after in pairwise(self.recent)) / 2**0.5
        usual = median(self.recent)
        height = max(threshold * noise, _LEAST_RISE * abs(usual), 1e-12)
        return usual + (height / 2 if self.began else height)
