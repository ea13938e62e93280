"""A mixture of experts in place of a feed-forward layer: Switch's with one choice, and Mixtral's with two.

Shapes: T tokens, E experts, K choices for each token, W the hidden size.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from megatrain.config.settings import ModelSettings
from megatrain.models.layers import FeedForward, Linear


class Routing(NamedTuple):
    """Where the router sent the tokens in one call of a mixture."""

    chosen: Tensor  # how often each expert was chosen
    dropped: Tensor
    imbalance: Tensor  # the balancing loss of Fedus and others (2021), which is 1 for an even load


class Experts(nn.ModuleList):
    def forward(self, rows: Tensor, counts: Tensor) -> Tensor:
        """Run each expert on its number of `rows`, in order. One with none runs too, so that it has a gradient."""
        return torch.cat([expert(part) for expert, part in zip(self, rows.split(counts.tolist()), strict=True)])


class Mixture(nn.Module):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        self.router = Linear(settings.hidden_size, settings.num_experts, bias=False)
        self.experts = Experts(FeedForward(settings) for _ in range(settings.num_experts))
        self.choices = settings.topk
        self.capacity = settings.expert_capacity

    def forward(self, x: Tensor) -> tuple[Tensor, Routing]:
        tokens = x.flatten(0, -2)
        experts = len(self.experts)
        probabilities = self.router(tokens).float().softmax(-1)  # (T, E)
        gates, choices = probabilities.topk(self.choices)  # (T, K)
        if self.choices > 1:  # a lone gate would become 1, and the router would learn nothing
            gates = gates / gates.sum(-1, keepdim=True)

        # Each expert's queue has the first choices before the second.
        wanted, order = choices.T.flatten().sort(stable=True)
        chosen = (wanted[:, None] == torch.arange(experts, device=x.device)).sum(0)
        counts, taken = chosen, order
        if self.capacity and self.training:
            most = math.ceil(self.capacity * len(order) / experts)
            counts = chosen.clamp(max=most)
            is_dropped = torch.arange(len(order), device=x.device) - (chosen.cumsum(0) - chosen)[wanted] >= most
            taken = order[is_dropped.byte().argsort(stable=True)].narrow(0, 0, counts.sum().tolist())
        imbalance = experts * (chosen / len(order) * probabilities.mean(0)).sum()

        outputs = self.experts(tokens[taken % len(tokens)], counts)
        # The outputs are copied to their places and then summed: a GPU's scatter-add has no fixed order.
        placed = outputs.new_zeros(len(order), outputs.shape[1]).index_copy(0, taken, outputs)
        mixed = (placed.view(self.choices, *tokens.shape) * gates.T[..., None].to(placed.dtype)).sum(0)
        return mixed.view_as(x), Routing(chosen, len(order) - counts.sum(), imbalance)
