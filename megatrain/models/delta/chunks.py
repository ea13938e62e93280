"""The gated delta rule (Yang and others, 2025) in plain torch, as matrix products over chunks of positions.

Each value head has a state, a matrix from keys to values. A token decays it, corrects what it gives for the token's key
towards the token's value, and then reads it with the query:

    state = exp(log_decay) * state
    state = state + outer(key, beta * (value - key @ state))
    output = query @ state

A chunk's corrections depend on one another through a triangular system, which does not depend on the state. So only
three products for each chunk must run in order.

Shapes: B samples, S positions, K key heads, G value heads for each, D features of a key and E of a value, N chunks of C
positions. A state is (B, K, G, D, E), in fp32.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

FORGET = -40.0  # a log decay of this or less leaves nothing of the state
CHUNK = 64
# The positions whose chunks are worked on together. A CPU's should stay in its cache, and a GPU needs few launches.
SEGMENTS = {"cpu": 4 * CHUNK, "cuda": 32 * CHUNK}


class Tokens(NamedTuple):
    """What the rule takes, or the gradients of that."""

    queries: Tensor  # (B, S, K, 1, D)
    keys: Tensor  # the same, and no longer than 1
    values: Tensor  # (B, S, K, G, E)
    log_decays: Tensor  # (B, S, K, G, 1), in fp32
    betas: Tensor  # the same

    def empty_state(self) -> Tensor:
        samples, _, heads, group, width = self.values.shape
        return self.log_decays.new_zeros(samples, heads, group, self.keys.shape[-1], width)

    def spans(self) -> Iterator[slice]:
        """Yield the positions of each segment."""
        step = segment_length(self.values)
        return (slice(start, start + step) for start in range(0, self.values.shape[1], step))


def segment_length(like: Tensor) -> int:
    return SEGMENTS["cpu" if like.is_cpu else "cuda"]


def run_in_chunks(tokens: Tokens, state: Tensor | None = None) -> tuple[Tensor, list[Tensor]]:
    """Return the outputs (B, S, K, G, E), and the states before each segment and after the last."""
    states = [tokens.empty_state() if state is None else state]
    outputs = []
    with torch.autocast(tokens.values.device.type, enabled=False):
        for span in tokens.spans():
            segment = Segment(tokens, span, states[-1])
            output = segment.faded_queries @ segment.states + segment.reads @ segment.corrections
            outputs.append(segment.by_position(output))
            states.append(segment.last_state)
    return torch.cat(outputs, dim=1), states


class Segment:
    """Some chunks of the tokens, run from a state. Every tensor is (N, B, K, G or 1, rows, columns).

    The products are in the values' type. The decays, the triangular system and the running state are in fp32.
    """

    def __init__(self, tokens: Tokens, span: slice, state: Tensor) -> None:
        self._length = tokens.values[:, span].shape[1]
        self._chunk = min(CHUNK, self._length)
        self.queries, self.keys, self.values, log_decays, self.betas = (self.by_chunk(each[:, span]) for each in tokens)
        dtype = self.values.dtype
        self.causal = log_decays.new_ones(self._chunk, self._chunk).tril()
        self.earlier = self.causal.tril(-1)

        # Each sum has only its own terms. A difference of running sums would lose digits to a document's start.
        terms = log_decays.mT * self.causal
        self.between = _decay(terms @ self.earlier) * self.causal  # from the column's position to the row's
        self.since_start = _decay(terms.sum(-1, keepdim=True))
        self.until_end = self.between[..., -1:, :].mT
        self.over_the_chunk = self.since_start[..., -1:, :]
        self.faded_queries = self.queries * self.since_start.to(dtype)
        self.faded_keys = self.keys * self.since_start.to(dtype)
        self.lasting_keys = self.keys * self.until_end.to(dtype)
        self.reads = ((self.queries @ self.keys.mT) * self.between).to(dtype)  # of the chunk's own corrections

        # The decays factor out of the system's inverse, which so has no vanishingly small numbers.
        self.overlaps = (self.keys @ self.keys.mT) * self.earlier
        identity = self.causal - self.earlier
        inverse = torch.linalg.solve_triangular(self.betas * self.overlaps, identity, upper=False, unitriangular=True)
        self.inverse = (inverse * self.between).to(dtype)
        self._scan(state)

    def _scan(self, state: Tensor) -> None:
        """Run the chunks in order. `errors` are what the state before a chunk gets wrong of the chunk's values."""
        states, errors, corrections = [], [], []
        solutions = self.inverse * self.betas.mT.to(self.values.dtype)
        for chunk, values in enumerate(self.values):
            states.append(state.to(values.dtype))
            errors.append(values - self.faded_keys[chunk] @ states[-1])
            corrections.append(solutions[chunk] @ errors[-1])
            written = self.lasting_keys[chunk].mT @ corrections[-1]
            state = torch.addcmul(written, state, self.over_the_chunk[chunk])
        self.states, self.corrections = torch.stack(states), torch.stack(corrections)
        self.errors = errors
        self.last_state = state

    def by_chunk(self, x: Tensor) -> Tensor:
        """Turn the segment's (B, positions, K, G, features) into chunks. The zeros that fill the last do nothing."""
        if missing := -self._length % self._chunk:
            x = F.pad(x, (0, 0, 0, 0, 0, 0, 0, missing))
        return x.unflatten(1, (-1, self._chunk)).permute(1, 0, 3, 4, 2, 5).contiguous()

    def by_position(self, x: Tensor) -> Tensor:
        return x.permute(1, 0, 4, 2, 3, 5).flatten(1, 2)[:, : self._length]


def _decay(logs: Tensor) -> Tensor:
    """Return the exponentials, with 0 from `FORGET` down. A CPU is many times slower on those that underflow."""
    return F.threshold(logs.clamp(min=FORGET - 1).exp(), 1.01 * math.exp(FORGET), 0.0)
