"""The optimizer that an engine steps: it unscales, clips and judges the gradient before any rule sees it."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from megatrain.config.settings import OptimizerSettings
from megatrain.engine.param_groups import ParamGroups
from megatrain.utils import torch_private


@dataclass
class StepArgs:
    """The orders for one iteration's step, and the norm that it found."""

    lr: float
    unscale: float  # turns DeepSpeed's gradient into the loss's
    accept: Callable[[float], bool]
    measure: Callable[[], float]  # the global norm of DeepSpeed's gradient
    norm: float | None = None
    accepted: bool = False


class GuardedOptimizer(torch.optim.Optimizer):
    """To skip an iteration, DeepSpeed's step is still called and this does nothing: ZeRO 1 and 2 keep gradients until
    that call, so leaving it out would add them to the next iteration.

    Outside a turn it does nothing too, since stage 0 takes a step of its own while it starts in low precision.
    """

    def __init__(self, rules: ParamGroups, settings: OptimizerSettings) -> None:
        super().__init__(rules.groups(), {"lr": 0.0})
        self._rules, self._clip, self._largest_element = rules, settings.clip_grad, settings.clip_grad_value
        self.state = rules.adam.state  # where DeepSpeed's own tools look for the moments
        self.step_args: StepArgs | None = None
        self.steps_taken = 0

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """ZeRO calls this several times in a turn, each time with a part of the masters in `param_groups`."""
        step_args = self.step_args
        if step_args is None:
            return
        if step_args.norm is None:
            norm = step_args.measure() * step_args.unscale
            step_args.norm = norm if norm >= 0 else math.inf  # NaN, or the -1 that DeepSpeed puts for it
            step_args.accepted = step_args.accept(step_args.norm)
        if not step_args.accepted:
            return
        factor = step_args.unscale * (min(1.0, self._clip / (step_args.norm + 1e-6)) if self._clip else 1.0)
        gradients = self.gradients()
        if factor != 1 and gradients:
            torch_private.foreach_mul_(gradients, factor)
        if most := self._largest_element:
            for gradient in gradients:
                gradient.clamp_(-most, most)
        self._rules.step(self.param_groups, step_args.lr, self.steps_taken)

    def gradients(self) -> list[Tensor]:
        masters = [master for group in self.param_groups for master in group["params"]]
        for master in masters:
            if master.grad is None:
                master.grad = torch.zeros_like(master)
        return [master.grad for master in masters]
