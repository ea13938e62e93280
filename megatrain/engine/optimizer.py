"""The optimizer that an engine steps. It unscales, clips and judges the gradient, and hands each group to its rule."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor, nn

from megatrain.config.settings import OptimizerSettings, PhaseSettings
from megatrain.engine.shards import shape_of
from megatrain.errors import InputError
from megatrain.models.compile import hidden_matrices
from megatrain.optim.adam import Adam
from megatrain.optim.contract import RuleInputs, Shard, UpdateRule
from megatrain.optim.registry import OPTIMIZERS
from megatrain.parallel.placement import Placement
from megatrain.utils import torch_private


class ParamGroups:
    """The chosen optimizer's rule updates the parameters that it takes, and Adam updates any others."""

    def __init__(
        self,
        module: nn.Module,
        parameters: Mapping[str, nn.Parameter],
        settings: PhaseSettings,
        adam: Adam,
        precision: str,
        placement: Placement,
        rate_scales: Mapping[Tensor, float],
    ) -> None:
        self.adam = adam
        self._placement = placement
        self._experts = placement.experts
        self._expert_group = placement.mesh.expert_group_name
        self._trainable = {name: parameter for name, parameter in parameters.items() if parameter.requires_grad}
        self._weight_decay = settings.optimizer.weight_decay
        self._rate_scales = rate_scales
        self._shards: list[Shard] = []

        chosen = settings.optimizer.optimizer
        optimizer = OPTIMIZERS[chosen]
        inputs = RuleInputs(settings.rule, precision, placement.mesh, placement.cuts, self._shards, adam)
        self._rule: UpdateRule = resolve_name(optimizer.rule)(inputs) if optimizer.rule else adam
        self._taken = set(parameters)
        self.name = self._rule.name
        if optimizer.takes_whole_matrices:
            matrices = set(map(module.get_parameter, hidden_matrices(module)))
            self._taken = {name for name, parameter in parameters.items() if parameter in matrices}
            if not self._taken:
                raise InputError(
                    f"--optimizer {chosen} has nothing to train: no matrix in the model's blocks does; use adam"
                )
            self.name = f"{self._rule.name} for {len(self._taken)} matrices, and {adam.name}"

    def for_torch(self) -> list[dict[str, Any]]:
        """Return torch's parameter groups. As in Megatron, vectors (biases and norms' gains) do not decay."""
        members: defaultdict[tuple[bool, bool, bool, float], list[Tensor]] = defaultdict(list)
        for name, parameter in self._trainable.items():
            scale = self._rate_scales.get(parameter, 1.0)
            members[name in self._experts, name in self._taken, len(shape_of(parameter)) < 2, scale].append(parameter)
        return [
            {
                "params": members[is_expert, is_taken, is_vector, scale],
                "lr_scale": scale,
                "weight_decay": 0.0 if is_vector else self._weight_decay,
                "is_left_to_adam": not is_taken,
                "moe": is_expert,  # DeepSpeed reads this key and the next
                "name": self._expert_group if is_expert else "",
            }
            for is_expert, is_taken, is_vector, scale in sorted(members)
        ]

    def adopt(self, shards: Sequence[Shard]) -> None:
        """Tell the rules how the engine has cut the parameters."""
        self._shards[:] = shards
        self.adam.adopt(shards, self._placement)

    def moments(self, shard: Shard) -> dict[str, Tensor]:
        """Return the optimizer's state for a shard, by name."""
        rule = self._rule if shard.name in self._taken else self.adam
        return {kind: shard.within(flat) for kind, flat in rule.moments(shard.master).items()}

    def step(self, groups: Sequence[dict[str, Any]], lr: float, steps_taken: int) -> None:
        alike = defaultdict(list)
        for group in groups:
            alike[not group["is_left_to_adam"], group["lr_scale"]].append(group)
        for (is_taken, scale), members in sorted(alike.items()):
            (self._rule if is_taken else self.adam).step(members, lr * scale, steps_taken)


@dataclass
class StepArgs:
    """The orders for one iteration's step, and the norm that it found."""

    lr: float
    unscale: float  # turns DeepSpeed's gradient into the loss's
    accept: Callable[[float], bool]
    measure: Callable[[], float]  # the global norm of DeepSpeed's gradient
    around_update: Callable[[Sequence[Tensor]], AbstractContextManager[Any]] = nullcontext  # is given the masters
    norm: float | None = None
    accepted: bool = False


class GuardedOptimizer(torch.optim.Optimizer):
    """To skip an iteration, DeepSpeed's step is still called and this does nothing: ZeRO 1 and 2 keep gradients until
    that call, so leaving it out would add them to the next iteration.

    Outside a turn it does nothing too, since stage 0 takes a step of its own while it starts in low precision.
    """

    def __init__(self, groups: ParamGroups, settings: OptimizerSettings) -> None:
        super().__init__(groups.for_torch(), {"lr": 0.0})
        self._groups = groups
        self._clip = settings.clip_grad
        self._largest_element = settings.clip_grad_value
        self.state = groups.adam.state  # where DeepSpeed's own tools look for the moments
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
        masters = [master for group in self.param_groups for master in group["params"]]
        gradients = self.gradients() if step_args.accepted else []
        with step_args.around_update(masters):
            if step_args.accepted:
                self._update(gradients, step_args, step_args.norm)

    def _update(self, gradients: list[Tensor], step_args: StepArgs, norm: float) -> None:
        factor = step_args.unscale * (min(1.0, self._clip / (norm + 1e-6)) if self._clip else 1.0)
        if factor != 1 and gradients:
            torch_private.foreach_mul_(gradients, factor)
        if most := self._largest_element:
            for gradient in gradients:
                gradient.clamp_(-most, most)
        self._groups.step(self.param_groups, step_args.lr, self.steps_taken)

    def gradients(self) -> list[Tensor]:
        masters = [master for group in self.param_groups for master in group["params"]]
        for master in masters:
            if master.grad is None:
                master.grad = torch.zeros_like(master)
        return [master.grad for master in masters]
