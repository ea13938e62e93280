"""The contract of an optimizer. It imports no torch, so that `--help` can list every optimizer's flags quickly."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from torch import Tensor

    from megatrain.engine.shards import Shard
    from megatrain.parallel.mesh import Mesh
    from megatrain.parallel.tensor import Cut


class UpdateRule(Protocol):
    """Updates fp32 master weights in place. Under ZeRO, a master is this rank's flat part of several parameters."""

    name: str  # for the log

    def moments(self, master: "Tensor") -> "dict[str, Tensor]":
        """Return the state of a master by name, in tensors of its shape. Checkpoints store and reshard them."""

    def step(self, groups: Sequence[dict[str, Any]], lr: float, steps_taken: int) -> None:
        """Update each group's "params" by their unscaled and clipped `.grad`, with its "weight_decay"."""


@dataclass(frozen=True)
class RuleInputs:
    """What an update rule may be built from."""

    settings: Any  # an instance of the optimizer's own settings class
    precision: str
    mesh: "Mesh"
    cuts: "Mapping[str, Cut]"  # by name, this tensor rank's part of each parameter that those ranks divide
    shards: "Sequence[Shard]"  # which part of which parameter each master holds; filled before the first step
    adam: UpdateRule  # the fastest Adam that this machine has


@dataclass(frozen=True)
class Optimizer:
    settings: type | None  # a dataclass of its own flags
    build: Callable[[RuleInputs], UpdateRule]  # imports its code, and so torch
    moments: int  # numbers of state for each weight, for `megatrain plan`
    takes_whole_matrices: bool = False  # if so, it trains only the blocks' matrices, and Adam trains the rest
    width_power: Callable[[Any], float] = lambda settings: 1.0  # a matrix's best rate falls as this power of its width
