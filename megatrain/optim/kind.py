"""Declares an optimizer. It imports no torch, so that `--help` can list every optimizer's flags quickly."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Optimizer:
    settings: type | None  # a dataclass of its own flags
    rule: str | None  # MODULE:NAME of what makes an `UpdateRule` of `RuleInputs`. With none, Adam trains all
    moments: int  # numbers of state for each weight, for `megatrain plan`
    takes_whole_matrices: bool = False  # if so, it trains only the blocks' matrices, and Adam trains the rest
    width_power: Callable[[Any], float] = lambda settings: 1.0  # a matrix's best rate falls as this power of its width
