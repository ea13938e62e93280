"""Balances the built-in model's experts, by a loss (Fedus and others, 2021) or a bias (Wang and others, 2024).

The loss is the sum over the experts of the share of tokens that each got, times its mean probability. Over the global
batch, those shares are known only once every pass has run, so the last iteration's stand in, and the first iteration
counts its own beforehand. Nothing then depends on which tokens share a pass.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from megatrain.config.model import ModelSettings
from megatrain.contracts import Batch
from megatrain.engine.balancing.contract import FIXED_POINT, Balancing, ExpertLoad
from megatrain.models.backbone import Block
from megatrain.models.calling import settings_of, text_mask
from megatrain.models.experts.mixture import Mixture, Routing
from megatrain.parallel.context import padded
from megatrain.parallel.mesh import Mesh


class BuiltInBalancing(Balancing):
    """Balances the built-in mixture. Its tensors are (L, E), for the L layers with E experts of the whole model."""

    def __init__(self, model: Any, settings: ModelSettings, mesh: Mesh) -> None:
        self._settings = settings
        self._mesh = mesh
        self._share = model.share
        layers = (model.blocks[layer] for layer in settings.expert_layers)
        self._blocks = {row: block for row, block in enumerate(layers) if isinstance(block, Block)}
        self._weight = 0.0 if settings.balancing_type == "none" else settings.moe_loss_coeff
        self._last_load = torch.zeros(len(settings.expert_layers), settings.num_experts, dtype=torch.float64)
        self._has_load = False
        self._penalties: list[Tensor] = []
        self.begin()

    @classmethod
    def of(cls, model: nn.Module, mesh: Mesh) -> Balancing | None:
        own = settings_of(model)
        return cls(model, own, mesh) if own and own.expert_layers else None

    @property
    def needs_load(self) -> bool:
        """Whether the loss is over the global batch, and no iteration has given it the experts' shares yet."""
        return bool(self._weight) and self._settings.balancing_type == "global_aux_loss" and not self._has_load

    def begin(self, examples: float = 1) -> None:
        device = self._mesh.world.device
        self._examples = examples
        self._chosen, self._probabilities = torch.zeros(2, *self._last_load.shape, dtype=torch.int64, device=device)
        self._dropped = self._chosen.new_zeros(())
        # The loss for each unit of probability. `_last_load` is per example, so a short batch weighs as a full one.
        choices = self._last_load.sum(1, keepdim=True)
        tokens = examples * choices / self._settings.topk
        shares = self._last_load / choices
        if self._settings.moe_balance_across_layers:
            shares = shares.mean(0)
        costs = (self._settings.num_experts * shares / tokens).nan_to_num(0)
        self._costs = costs.float().to(device, non_blocking=True)

    @contextmanager
    def watching(self, batch: Batch, share: float) -> Iterator[None]:
        routings: dict[int, list[Routing]] = {row: [] for row in self._blocks}
        for row, block in self._blocks.items():
            block.routings = routings[row]
        try:
            yield
        finally:
            for block in self._blocks.values():
                block.routings = None
        is_by_pass = self._settings.balancing_type == "aux_loss"
        is_text = None if is_by_pass else text_mask(batch)
        is_text = None if is_text is None else self._share.of(padded(is_text, self._share))
        self._penalties = []
        for row, calls in routings.items():
            for call in calls:
                chosen, probabilities = _sums_of(call, is_text)
                if is_by_pass:
                    shares = chosen / call.choices.numel()
                    costs = len(chosen) * shares / len(call.choices) * share / len(calls)
                else:  # the context ranks' gradients are averaged
                    costs = self._costs[row] * (self._mesh.context.size if share else 0)
                self._penalties.append((probabilities * costs).sum())
                if share:
                    self._chosen[row] += chosen.long()
                    self._probabilities[row] += (probabilities.detach() * FIXED_POINT).long()
                    self._dropped += call.dropped.long()

    def added_to(self, objective: Tensor, scale: float) -> Tensor:
        """Add this rank's part of the loss, since the tensor ranks sum their routers' gradients."""
        penalties, self._penalties = self._penalties, []
        loss = sum(penalties) * self._weight / self._mesh.tensor.size if self._weight else 0.0
        return objective + scale * loss

    def own_sums(self) -> Sequence[Tensor]:
        sums = [self._dropped, self._chosen, self._probabilities]
        return sums if self._mesh.tensor.is_first else list(map(torch.zeros_like, sums))

    def load(self, totals: Sequence[float]) -> ExpertLoad:
        sums = torch.tensor(totals[1:], dtype=torch.float64).view(2, *self._last_load.shape)
        shares, probabilities = (sums / sums.sum(2, keepdim=True)).nan_to_num(0)
        imbalance = self._settings.num_experts * (shares * probabilities).sum(1).mean().item()
        return ExpertLoad(sums[0].tolist(), totals[0], imbalance)

    def remember(self, load: ExpertLoad) -> None:
        self._last_load = torch.tensor(load.chosen, dtype=torch.float64) / self._examples
        self._has_load = True

    def adjust(self, load: ExpertLoad) -> None:
        self.remember(load)
        if not self._settings.moe_router_enable_expert_bias:
            return
        chosen = torch.tensor(load.chosen, dtype=torch.float64)
        steps = self._settings.moe_router_bias_update_rate * (chosen.mean(1, keepdim=True) - chosen).sign()
        steps = steps.float().to(self._mesh.world.device, non_blocking=True)
        for row, block in self._blocks.items():
            assert isinstance(block.feed_forward, Mixture) and block.feed_forward.expert_bias is not None
            block.feed_forward.expert_bias.add_(steps[row])

    def state_dict(self) -> dict[str, Any]:
        return {"expert_load": self._last_load.tolist()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._last_load = self._last_load.new_tensor(state.get("expert_load", 0)).expand_as(self._last_load)
        self._has_load = bool(self._last_load.any())


def _sums_of(call: Routing, is_text: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return how often each expert was chosen, and the sum of its probabilities. Padding counts in neither."""
    tokens, choices = call.choices.shape
    is_known = is_text is not None and is_text.numel() == tokens  # not if the task calls the model on parts of a batch
    counts = is_text.flatten().float() if is_text is not None and is_known else call.probabilities.new_ones(tokens)
    chosen = counts.new_zeros(call.probabilities.shape[1])
    chosen.index_add_(0, call.choices.flatten(), counts.repeat_interleave(choices))
    return chosen, (call.probabilities * counts[:, None]).sum(0)
