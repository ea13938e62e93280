"""What the engine asks of a model's balancing."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from megatrain.contracts import Batch

FIXED_POINT = 2**24  # what is only logged is summed in these parts of 1, so that the order does not matter


@dataclass(frozen=True)
class ExpertLoad:
    """The load on the experts in one iteration."""

    chosen: list[list[float]]  # for each layer with experts, how often each was chosen
    dropped: float
    imbalance: float  # the balancing loss, which is 1 for an even load, as a mean over the layers


class Balancing:
    """The balancing of a model with no experts, which does nothing. A mixture's overrides what it needs."""

    @property
    def needs_load(self) -> bool:
        """Whether the next iteration's tokens must first be routed once, for `remember`."""
        return False

    def begin(self, examples: float = 1) -> None:
        """Start an iteration with this many `examples` on all ranks."""

    def watching(self, batch: Batch, share: float) -> AbstractContextManager[None]:
        """Record the routing of a pass, which has this `share` of the iteration's examples."""
        return nullcontext()

    def added_to(self, objective: Tensor, scale: float) -> Tensor:
        """Return the objective with the last pass's balancing loss, times `scale`."""
        return objective

    def own_sums(self) -> Sequence[Tensor]:
        return []

    def load(self, totals: Sequence[float]) -> ExpertLoad | None:
        """Return the iteration's load, given `own_sums` summed over all ranks."""
        return None

    def remember(self, load: ExpertLoad) -> None:
        """Take this load as the one to balance against."""

    def adjust(self, load: ExpertLoad) -> None:
        """Learn from an iteration whose step was taken."""

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass
