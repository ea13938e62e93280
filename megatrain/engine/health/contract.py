"""What a stepper tells whatever watches its passes and its update."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from megatrain.contracts import MicroBatch
from megatrain.optim.contract import Shard


class Observer(Protocol):
    def around_pass(self, batch: MicroBatch) -> AbstractContextManager[None]:
        """Wraps each forward pass of training, apart from a filler's."""

    def after_passes(self) -> None:
        """Called on every rank before each step, so it may hold a collective."""

    def around_update(self, shards: Sequence[Shard], unscale: float, is_taken: bool) -> AbstractContextManager[None]:
        """Wraps the update of some shards, of which a step may have several. At first their gradients are unclipped."""
