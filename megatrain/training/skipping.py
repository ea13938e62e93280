"""Which iterations move no weight."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass
class Skipping:
    """Ranges are of iterations, with both ends included."""

    largest_norm: float = math.inf
    asked: Sequence[tuple[int, int]] = ()  # by the user, who may yet think again
    ranges: list[tuple[int, int]] = field(default_factory=list)  # saved: those passed, and those of rollbacks

    def accepts(self, norm: float) -> bool:
        return math.isfinite(norm) and norm <= self.largest_norm

    def leave_out(self, iteration: int) -> bool:
        """Whether this iteration is to be left out. If so, that is now settled."""
        if found := any(first <= iteration <= last for first, last in [*self.ranges, *self.asked]):
            self.add(iteration, iteration)
        return found

    def add(self, first: int, last: int) -> None:
        """Ranges that touch become one."""
        touching = [(start, end) for start, end in self.ranges if start <= last + 1 and first <= end + 1]
        starts, ends = zip(*touching, (first, last), strict=True)
        self.ranges = sorted({*self.ranges} - {*touching} | {(min(starts), max(ends))})
