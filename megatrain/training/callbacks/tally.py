"""The sums behind one log line. They are saved, so a line reads the same whether or not a resume lay inside it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from megatrain.engine.balancing import ExpertLoad
from megatrain.engine.contract import StepResult

Sums = dict[str, list[float]]  # by name: a total over iterations, and their number


@dataclass
class Tally:
    loss: float = 0.0
    applied: int = 0
    skipped: int = 0
    nan: int = 0
    terms: Sums = field(default_factory=dict)
    metrics: Sums = field(default_factory=dict)
    phase_losses: Sums = field(default_factory=dict)
    phase_skips: dict[str, int] = field(default_factory=dict)
    chosen: list[list[float]] = field(default_factory=list)  # these three are the sums of `ExpertLoad`
    dropped: float = 0.0
    imbalance: float = 0.0

    def add(self, result: StepResult) -> None:
        """What a skipped step measured does not count."""
        for name, phase in result.phases.items():
            self.phase_skips[name] = self.phase_skips.get(name, 0) + phase.skipped
            if not phase.skipped:
                _add(self.phase_losses, {name: phase.loss})
                _add(self.terms, phase.terms, f"{name}/")
                _add(self.metrics, phase.metrics, f"{name}/")
        if result.skipped:
            self.skipped += 1
            self.nan += not (math.isfinite(result.loss) or result.left_out)
            return
        self.loss, self.applied = self.loss + result.loss, self.applied + 1
        if not result.phases:
            _add(self.terms, result.terms)
            _add(self.metrics, result.metrics)
        if result.experts:
            self._add_experts(result.experts)

    def details(self, last: StepResult) -> dict[str, Any]:
        """The keys of a record that only some runs have."""
        losses = _means(self.phase_losses)
        phases = {
            name: {
                "loss": losses.get(name, phase.loss),
                "lr": phase.lr,
                "grad_norm": phase.grad_norm,
                "loss_scale": phase.loss_scale,
                "skipped": self.phase_skips[name],
            }
            for name, phase in last.phases.items()
        }
        named = {"losses": _means(self.terms), "metrics": _means(self.metrics), "phases": phases}
        return {key: values for key, values in named.items() if values} | self._experts()

    def _add_experts(self, load: ExpertLoad) -> None:
        self.chosen = np.add(self.chosen or 0, load.chosen).tolist()
        self.dropped, self.imbalance = self.dropped + load.dropped, self.imbalance + load.imbalance

    def _experts(self) -> dict[str, Any]:
        if not self.chosen:
            return {}
        chosen = np.array(self.chosen)
        return {
            "balancing_loss": self.imbalance / self.applied,
            "dropped_share": float(self.dropped / chosen.sum()),
            "expert_load": (chosen / chosen.sum(1, keepdims=True)).round(5).tolist(),
        }


def _add(sums: Sums, values: Mapping[str, float], prefix: str = "") -> None:
    for name, value in values.items():
        total, count = sums.get(prefix + name, (0.0, 0))
        sums[prefix + name] = [total + value, count + 1]


def _means(sums: Sums) -> dict[str, float]:
    return {name: total / count for name, (total, count) in sums.items()}
