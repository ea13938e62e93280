"""The balancing loss of a mixture of experts, and the load on each expert."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from megatrain.contracts import Batch
from megatrain.models.experts import Mixture, Routing
from megatrain.models.transformer import Backbone
from megatrain.parallel.mesh import Mesh


@dataclass(frozen=True)
class ExpertLoad:
    """Of one iteration."""

    chosen: list[list[float]]  # for each layer with experts, how often each was
    dropped: float
    imbalance: float  # the balancing loss, as a mean over the layers


class Balancing:
    def __init__(self, model: Backbone, mesh: Mesh) -> None:
        self._settings, self._mesh = model.settings, mesh
        layers = (model.blocks[layer] for layer in model.settings.expert_layers)
        found = (getattr(block, "feed_forward", None) for block in layers)
        self._mixtures = {row: each for row, each in enumerate(found) if isinstance(each, Mixture)}
        self._penalties: list[Tensor] = []
        self.begin()

    @classmethod
    def of(cls, model: nn.Module, mesh: Mesh) -> "Balancing | None":
        return cls(model, mesh) if isinstance(model, Backbone) and model.settings.expert_layers else None

    def begin(self) -> None:
        # A row for each layer: its experts' counts, the dropped ones, and the imbalance.
        shape = (len(self._settings.expert_layers), self._settings.num_experts + 2)
        self._sums = torch.zeros(shape, device=self._mesh.world.device)

    @contextmanager
    def watching(self, batch: Batch, share: float) -> Iterator[None]:
        """A pass, which has this `share` of the iteration's examples."""
        routings: dict[int, list[Routing]] = {row: [] for row in self._mixtures}
        for row, mixture in self._mixtures.items():
            mixture.routings = routings[row]
        try:
            yield
        finally:
            for mixture in self._mixtures.values():
                mixture.routings = None
        self._penalties = []
        for row, calls in routings.items():
            for call in calls:
                self._penalties.append(call.imbalance * share / len(calls))
                if share:
                    self._sums[row, :-2] += call.chosen
                    self._sums[row, -2] += call.dropped
                    self._sums[row, -1] += self._penalties[-1].detach() / self._mesh.sequence.size

    def loss(self) -> Tensor | float:
        """Of the last pass. Tensor ranks add up their routers' gradients, so each takes a part of it."""
        penalties, self._penalties, weight = self._penalties, [], self._settings.moe_loss_coeff
        return sum(penalties) * weight / self._mesh.tensor.size if weight else 0.0

    def finish(self) -> ExpertLoad:
        own = self._sums * self._mesh.tensor.is_first
        sums = torch.tensor(self._mesh.world.sum(own.flatten().tolist()), dtype=torch.float64).view(own.shape)
        return ExpertLoad(sums[:, :-2].tolist(), sums[:, -2].sum().item(), sums[:, -1].mean().item())
