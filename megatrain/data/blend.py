"""Mixes several sources of samples by weight."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from megatrain.data.samples import Samples

Draw = tuple[int, int]  # which source, and which of its positions


@dataclass(frozen=True)
class Blend:
    sources: Sequence[Samples]
    weights: Sequence[float]

    @property
    def shares(self) -> np.ndarray:
        return np.array(self.weights, np.float64) / sum(self.weights)

    def draw(self, cursors: Sequence[int], count: int, since: Sequence[int] | int = 0) -> tuple[list[Draw], list[int]]:
        """The next `count` draws, given how many each source has supplied, and the cursors after them.

        Megatron's rule: each sample comes from the source that is furthest behind its share, the first on a tie.
        Shares are counted from the cursors `since`.
        """
        if len(self.sources) == 1:
            return [(0, cursors[0] + step) for step in range(count)], [cursors[0] + count]
        taken, start, shares, draws = np.array(cursors, np.int64), np.array(since, np.int64), self.shares, []
        unused, done = np.where(shares > 0, 0, -np.inf), int((taken - start).sum())
        for index in range(done, done + count):
            source = int(np.argmax(shares * max(index, 1) - (taken - start) + unused))
            draws.append((source, int(taken[source])))
            taken[source] += 1
        return draws, taken.tolist()

    def draw_once(self, most: int) -> list[Draw]:
        """Each source's share of `most` samples, for evaluation. A source with fewer gives all it has, once."""
        _, wanted = self.draw([0] * len(self.sources), most)
        return [
            (source, position)
            for source, samples in enumerate(self.sources)
            for position in range(min(wanted[source], len(samples)))
        ]

    def load(self, draws: Sequence[Draw]) -> list[Any]:
        return [self.sources[source].sample(position) for source, position in draws]
