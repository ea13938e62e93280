"""Yes-or-no questions to all ranks, such as whether to stop, answered with no collective of their own."""

from collections.abc import Callable, Sequence

from megatrain.distributed.ranks import Ranks


class Votes:
    """A question passes if any rank says yes. The answers ride on the reduction that precedes the optimizer's step.

    They are collected again if the ranks have met since then, as they do to validate or to run a user's callback.
    """

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._questions: dict[str, Callable[[], bool]] = {}
        self._totals: dict[str, float] = {}
        self._counted_at: int | None = None

    def ask(self, name: str, question: Callable[[], bool]) -> None:
        """Put a question at each iteration from now on. Every rank must ask the same ones, in the same order."""
        self._questions[name] = question
        self.expire()

    def cast(self) -> list[float]:
        return [question() for question in self._questions.values()]

    def count(self, totals: Sequence[float]) -> None:
        """Record the sums of `cast` over the ranks."""
        self._totals = dict(zip(self._questions, totals, strict=True))
        self._counted_at = self._ranks.meetings[0]

    def expire(self) -> None:
        """Discard the answers. Every rank must call it."""
        self._counted_at = None

    def passed(self, name: str) -> bool:
        """Return whether any rank said yes. Every rank must call it."""
        if self._ranks.size == 1 or self._counted_at != self._ranks.meetings[0]:
            self.count(self._ranks.sum(self.cast()))
        return self._totals[name] > 0
