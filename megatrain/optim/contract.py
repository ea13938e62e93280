"""The contract of an optimizer's update rule."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from megatrain.parallel.cuts import Cut
from megatrain.parallel.mesh import Mesh


@dataclass(frozen=True)
class Shard:
    """Elements `start` to `start + length` of a parameter, which lie at `offset` in `master`."""

    name: str
    shape: tuple[int, ...]
    start: int
    length: int
    master: Tensor
    offset: int
    replicated: bool  # every rank holds the same
    trainable: bool

    @property
    def values(self) -> Tensor:
        return self.within(self.master)

    @property
    def gradient(self) -> Tensor:
        """Return the gradient of the whole master, which exists only during a step."""
        assert self.master.grad is not None
        return self.master.grad

    def within(self, flat: Tensor) -> Tensor:
        """Return this shard's slice of the master, or of a tensor that is laid out as the master is."""
        return flat.detach().view(-1)[self.offset : self.offset + self.length]


class UpdateRule(Protocol):
    """Updates fp32 master weights in place. Under ZeRO, a master is this rank's flat part of several parameters."""

    name: str  # for the log

    def moments(self, master: Tensor) -> dict[str, Tensor]:
        """Return the state of a master by name, in tensors of its shape. Checkpoints store and reshard them."""

    def step(self, groups: Sequence[dict[str, Any]], lr: float, steps_taken: int) -> None:
        """Update each group's "params" by their unscaled and clipped `.grad`, with its "weight_decay"."""


@dataclass(frozen=True)
class RuleInputs:
    """What an update rule may be built from."""

    settings: Any  # an instance of the optimizer's own settings class
    precision: str
    mesh: Mesh
    cuts: Mapping[str, Cut]  # by name, this tensor rank's part of each parameter that those ranks divide
    shards: Sequence[Shard]  # which part of which parameter each master holds; filled before the first step
    adam: UpdateRule  # the fastest Adam that this machine has
