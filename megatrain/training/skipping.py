"""Which iterations move no weight."""

import math
from dataclasses import dataclass, field


@dataclass
class Skipping:
    largest_norm: float = math.inf
    ranges: list[tuple[int, int]] = field(default_factory=list)  # of iterations to leave out, both ends included

    def accepts(self, norm: float) -> bool:
        return math.isfinite(norm) and norm <= self.largest_norm

    def leaves_out(self, iteration: int) -> bool:
        return any(first <= iteration <= last for first, last in self.ranges)

    def add(self, first: int, last: int) -> None:
        """Ranges that touch become one."""
        touching = [(start, end) for start, end in self.ranges if start <= last + 1 and first <= end + 1]
        starts, ends = zip(*touching, (first, last), strict=True)
        self.ranges = sorted({*self.ranges} - {*touching} | {(min(starts), max(ends))})
