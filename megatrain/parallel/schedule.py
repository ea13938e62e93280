"""The order of a pipeline rank's passes: one forward, one backward (1F1B), with Megatron's interleaving.

Each rank holds one or more chunks of layers. Chunk c of rank r is virtual stage `c x stages + r`.
"""

from itertools import chain
from typing import NamedTuple


class Step(NamedTuple):
    is_forward: bool
    batch: int
    chunk: int


def forward_steps(batches: int, stages: int, chunks: int) -> list[Step]:
    """Take the micro-batches in rounds of `stages`, each of which goes through all chunks before the next."""
    return [
        Step(True, batch, chunk)
        for first in range(0, batches, stages)
        for chunk in range(chunks)
        for batch in range(first, min(first + stages, batches))
    ]


def warm_up_steps(stages: int, chunks: int, rank: int) -> int:
    """Return how many forward steps a rank takes before it begins to alternate."""
    later = stages - 1 - rank
    return later if chunks == 1 else 2 * later + (chunks - 1) * stages


def training_steps(batches: int, stages: int, chunks: int, rank: int) -> list[Step]:
    """Return a rank's steps for any number of micro-batches. A short last round leaves its missing steps out."""
    forwards = forward_steps(batches + -batches % stages, stages, chunks)
    backwards = [Step(False, step.batch, chunks - 1 - step.chunk) for step in forwards]
    ahead = min(len(forwards), warm_up_steps(stages, chunks, rank))
    steady = len(forwards) - ahead
    alternating = chain(*zip(forwards[ahead:], backwards[:steady], strict=True))
    return [step for step in [*forwards[:ahead], *alternating, *backwards[steady:]] if step.batch < batches]


def most_unconfirmed(stages: int) -> int:
    """Return how many steps a rank may run past one whose tensors have not been received."""
    return 4 * stages


def idle_share(batches: int, stages: int, chunks: int) -> float:
    """Return the share of an iteration for which each rank waits, if all chunks take equally long."""
    return (stages - 1) / (batches * chunks + stages - 1)
