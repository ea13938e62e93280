"""Compares each rank with its peers: the other ranks of its pipeline stage, which have the same work."""

from collections.abc import Sequence

import numpy as np

LATE_SHARE = 0.04  # of an iteration, by which a rank must be behind its peers to count as late


def beyond_peers(values: np.ndarray, stages: Sequence[int]) -> np.ndarray:
    """Return by how much each rank's row exceeds the median of its peers' rows. A rank with no peers has zeros.

    Of two middle values it takes the lower, so that a slow half of the ranks still stands out.
    """
    excess = np.zeros(values.shape)
    for members in members_of(stages):
        if len(members) > 1:
            own, middle = values[members], (len(members) - 2) // 2
            low, high = np.partition(own, [middle, middle + 1], axis=0)[middle : middle + 2]
            excess[members] = own - np.where(own <= low, high, low)
    return excess


def stage_levels(values: np.ndarray, stages: Sequence[int]) -> np.ndarray:
    """Return a row for each stage: the median of its ranks' rows."""
    return np.stack([np.quantile(values[members], 0.5, axis=0, method="lower") for members in members_of(stages)])


def members_of(stages: Sequence[int]) -> list[np.ndarray]:
    numbers = np.asarray(stages)
    return [np.flatnonzero(numbers == stage) for stage in np.unique(numbers)]
