"""How far two curves differ, and whether that passes."""

import math
from collections.abc import Sequence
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
    loss = max(_difference(own.loss, other.loss) for own, other in pairs)
    norm = max(_difference(own.grad_norm, other.grad_norm) for own, other in pairs)
    return Comparison(name, loss, norm, loss <= tolerance and norm <= _NORM_LEEWAY * tolerance)


def _difference(own: float, other: float) -> float:
    """Absolute, and relative for numbers above 1."""
    if math.isfinite(own) and math.isfinite(other):
        return abs(own - other) / max(1.0, abs(other))
    return math.inf if math.isfinite(own) or math.isfinite(other) else 0.0
