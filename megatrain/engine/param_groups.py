"""Which rule updates each parameter, and with what decay."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from megatrain.config.settings import OptimizerSettings
from megatrain.engine.adam import Adam
from megatrain.engine.muon import Muon
from megatrain.engine.shards import Shard, shape_of
from megatrain.errors import InputError
from megatrain.models.compile import hidden_matrices
from megatrain.parallel.placement import Placement


class ParamGroups:
    """Adam, with Muon for the blocks' matrices if the settings ask for it."""

    def __init__(
        self,
        module: nn.Module,
        parameters: Mapping[str, nn.Parameter],
        settings: OptimizerSettings,
        adam: Adam,
        precision: str,
        placement: Placement,
    ) -> None:
        self.adam, self._experts, mesh = adam, placement.experts, placement.mesh
        self._expert_group = mesh.expert_group_name
        # By whether it is for experts, which fewer ranks share.
        self._muon = {
            False: Muon(settings, precision, mesh.replicas),
            True: Muon(settings, precision, mesh.expert_replicas),
        }
        matrices = set(map(module.get_parameter, hidden_matrices(module))) if settings.optimizer == "muon" else set()
        self._muons = {name for name, parameter in parameters.items() if parameter in matrices}
        if settings.optimizer == "muon" and not self._muons:
            raise InputError("--optimizer muon has nothing to train: no matrix in the model's blocks does; use adam")
        self.name = f"Muon for {len(self._muons)} matrices, and {adam.name}" if self._muons else adam.name
        self._trainable = {name: parameter for name, parameter in parameters.items() if parameter.requires_grad}
        self._weight_decay = settings.weight_decay

    def groups(self) -> list[dict[str, Any]]:
        """Megatron's rule: vectors, which are biases and norms' gains, do not decay."""
        members: defaultdict[tuple[bool, bool, bool], list[Tensor]] = defaultdict(list)
        for name, parameter in self._trainable.items():
            members[name in self._experts, name in self._muons, len(shape_of(parameter)) < 2].append(parameter)
        return [
            {"params": members[is_expert, is_muons, is_vector], "weight_decay": self._weight_decay * (not is_vector)}
            | {"is_muons": is_muons, "moe": is_expert, "name": self._expert_group * is_expert}
            for is_expert, is_muons, is_vector in sorted(members)
        ]

    def adopt(self, shards: Sequence[Shard]) -> None:
        for muon in self._muon.values():
            muon.shards = shards

    def moments(self, shard: Shard) -> dict[str, Tensor]:
        """The rule's state for a shard, by kind."""
        rule = self._muon[shard.name in self._experts] if shard.name in self._muons else self.adam
        return {kind: shard.within(flat) for kind, flat in rule.moments(shard.master).items()}

    def step(self, groups: Sequence[dict[str, Any]], lr: float, steps_taken: int) -> None:
        if adams := [group for group in groups if not group["is_muons"]]:
            self.adam.step(adams, lr, steps_taken)
        for group in groups:
            if group["is_muons"]:
                self._muon[group["moe"]].step(group, lr)
