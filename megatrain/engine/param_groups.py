"""Sorts a phase's parameters into groups, by the rule that updates them and by their weight decay."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from megatrain.config.settings import PhaseSettings
from megatrain.engine.shards import Shard, shape_of
from megatrain.errors import InputError
from megatrain.models.compile import hidden_matrices
from megatrain.optim.adam import Adam
from megatrain.optim.contract import RuleInputs
from megatrain.optim.table import OPTIMIZERS
from megatrain.parallel.placement import Placement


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
    ) -> None:
        self.adam = adam
        self._experts = placement.experts
        self._expert_group = placement.mesh.expert_group_name
        self._trainable = {name: parameter for name, parameter in parameters.items() if parameter.requires_grad}
        self._weight_decay = settings.optimizer.weight_decay
        self._shards: list[Shard] = []

        chosen = settings.optimizer.optimizer
        optimizer = OPTIMIZERS[chosen]
        self._rule = optimizer.build(RuleInputs(settings.rule, precision, placement.mesh, self._shards, adam))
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

    def groups(self) -> list[dict[str, Any]]:
        """Return torch's parameter groups. As in Megatron, vectors (biases and norms' gains) do not decay."""
        members: defaultdict[tuple[bool, bool, bool], list[Tensor]] = defaultdict(list)
        for name, parameter in self._trainable.items():
            members[name in self._experts, name in self._taken, len(shape_of(parameter)) < 2].append(parameter)
        return [
            {
                "params": members[is_expert, is_taken, is_vector],
                "weight_decay": 0.0 if is_vector else self._weight_decay,
                "is_left_to_adam": not is_taken,
                "moe": is_expert,  # DeepSpeed reads this key and the next
                "name": self._expert_group if is_expert else "",
            }
            for is_expert, is_taken, is_vector in sorted(members)
        ]

    def adopt(self, shards: Sequence[Shard]) -> None:
        """Tell the rule how the engine has cut the parameters."""
        self._shards[:] = shards

    def moments(self, shard: Shard) -> dict[str, Tensor]:
        """Return the optimizer's state for a shard, by name."""
        rule = self._rule if shard.name in self._taken else self.adam
        return {kind: shard.within(flat) for kind, flat in rule.moments(shard.master).items()}

    def step(self, groups: Sequence[dict[str, Any]], lr: float, steps_taken: int) -> None:
        if others := [group for group in groups if group["is_left_to_adam"]]:
            self.adam.step(others, lr, steps_taken)
        if taken := [group for group in groups if not group["is_left_to_adam"]]:
            self._rule.step(taken, lr, steps_taken)
