"""The order of a pipeline rank's passes: one forward, one backward (1F1B), with Megatron's interleaving.

Each rank holds one or more chunks of layers. Chunk c of rank r is virtual stage `c x stages + r`.
"""

from bisect import bisect_right
from collections import deque
from functools import lru_cache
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


def receiver_of(step: Step, rank: int, stages: int, chunks: int) -> tuple[int, Step] | None:
    """Return the rank and the step that take what a step sends, if it sends anything."""
    chunk, other = divmod(step.chunk * stages + rank + (1 if step.is_forward else -1), stages)
    return (other, step._replace(chunk=chunk)) if 0 <= chunk < chunks else None


@lru_cache(maxsize=16)
def timetable(batches: int, stages: int, chunks: int, rank: int, is_training: bool) -> list[tuple[Step, int]]:
    """Return a rank's steps, each with the index of the later step before which its tensors are sent.

    A GPU is busy with a send until the receiver asks for it. If ranks sent at once, and each then waited for its whole
    GPU, as `torch.cuda.synchronize()` does, all could be waiting for one another. So tensors are sent only before the
    step during which they will be asked for, and whatever a rank waits for lies earlier than the end of its step.
    """
    steps = [
        training_steps(batches, stages, chunks, each) if is_training else forward_steps(batches, stages, chunks)
        for each in range(stages)
    ]
    starts = _starts(steps, chunks)
    ends = [starts[rank, step] + _duration(step) for step in steps[rank]]
    receivers = [receiver_of(step, rank, stages, chunks) for step in steps[rank]]
    return [
        (step, bisect_right(ends, starts[receiver]) if receiver else len(ends))
        for step, receiver in zip(steps[rank], receivers, strict=True)
    ]


def _duration(step: Step) -> int:
    return 1 if step.is_forward else 2


def _starts(steps_by_rank: list[list[Step]], chunks: int) -> dict[tuple[int, Step], int]:
    """Return when each rank's steps would start, if all chunks took equally long."""
    stages = len(steps_by_rank)
    takers = {receiver_of(step, rank, stages, chunks) for rank, steps in enumerate(steps_by_rank) for step in steps}
    arrivals: dict[tuple[int, Step] | None, int] = {}
    starts: dict[tuple[int, Step], int] = {}
    free_at, left = [0] * stages, list(map(deque, steps_by_rank))
    while any(left):
        for rank, steps in enumerate(left):
            while steps and ((rank, steps[0]) in arrivals or (rank, steps[0]) not in takers):
                step = steps.popleft()
                starts[rank, step] = max(free_at[rank], arrivals.get((rank, step), 0))
                free_at[rank] = arrivals[receiver_of(step, rank, stages, chunks)] = starts[rank, step] + _duration(step)
    return starts


def most_unconfirmed(stages: int) -> int:
    """Return how many steps a rank may run past one whose tensors have not been received."""
    return 4 * stages


def idle_share(batches: int, stages: int, chunks: int) -> float:
    """Return the share of an iteration for which each rank waits, if all chunks take equally long."""
    return (stages - 1) / (batches * chunks + stages - 1)
