"""How far two curves differ, and whether that passes."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from megatrain.engine.contract import StepResult

TOLERANCES = {"fp32": 1e-4, "fp16": 1e-2, "bf16": 5e-2}
_NORM_LEEWAY = 10  # a gradient's norm rounds more than a loss does


@dataclass(frozen=True)
class Comparison:
    name: str
    loss_difference: float
    grad_norm_difference: float
    passed: bool
    note: str = ""


def compare(name: str, steps: Sequence[StepResult], reference: Sequence[StepResult], tolerance: float) -> Comparison:
    if len(steps) != len(reference):
        return Comparison(name, math.inf, math.inf, False, f"it took {len(steps)} iterations, not {len(reference)}")
    pairs = list(zip(steps, reference, strict=True))
    if any(own.skipped != other.skipped for own, other in pairs):
        return Comparison(name, math.inf, math.inf, False, "it skipped other iterations")
    # An iteration that both skipped may have no numbers, as after an overflow in fp16.
    applied = [(own, other) for own, other in pairs if not own.skipped]
    loss = largest(_difference(own.loss, other.loss) for own, other in applied)
    norm = largest(_difference(own.grad_norm, other.grad_norm) for own, other in applied)
    return Comparison(name, loss, norm, loss <= tolerance and norm <= _NORM_LEEWAY * tolerance)


def largest(gaps: Iterable[float]) -> float:
    """The largest gap, which is infinite if one is NaN or there is none. Python's `max` passes over NaN."""
    return max((math.inf if math.isnan(gap) else gap for gap in gaps), default=math.inf)


def _difference(own: float, other: float) -> float:
    """Absolute, and relative for numbers above 1."""
    return abs(own - other) / max(1.0, abs(other))
