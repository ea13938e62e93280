"""A mixture of experts in place of a feed-forward layer: Switch's with one choice, and Mixtral's with two.

Shapes: T tokens, E experts, K choices for each token, W the hidden size.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from megatrain.config.settings import ModelSettings
from megatrain.models.layers import FeedForward, Linear
from megatrain.utils import torch_private


@dataclass(frozen=True)
class Routing:
    """Where the router sent the tokens in one call of a mixture."""

    chosen: Tensor  # how often each expert was chosen
    dropped: int
    imbalance: Tensor  # the balancing loss of Fedus and others (2021), which is 1 for an even load


class Experts(nn.ModuleList):
    def forward(self, rows: Tensor, counts: list[int]) -> Tensor:
        """Run each expert on its number of `rows`, in order. One with none runs too, so that it has a gradient."""
        return torch.cat([expert(part) for expert, part in zip(self, rows.split(counts), strict=True)])


class Mixture(nn.Module):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        self.router = Linear(settings.hidden_size, settings.num_experts, bias=False)
        self.experts = Experts(FeedForward(settings) for _ in range(settings.num_experts))
        self.choices = settings.topk
        self.capacity = settings.expert_capacity
        self.routings: list[Routing] | None = None  # the engine sets a list here to record the calls

    @torch_private.never_compiled  # its shapes depend on the data
    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, -2)
        experts = len(self.experts)
        probabilities = self.router(tokens).float().softmax(-1)  # (T, E)
        gates, choices = probabilities.topk(self.choices)  # (T, K)
        if self.choices > 1:  # a lone gate would become 1, and the router would learn nothing
            gates = gates / gates.sum(-1, keepdim=True)

        # Each expert's queue has the first choices before the second.
        chosen = choices.flatten().bincount(minlength=experts)
        order = choices.T.flatten().argsort(stable=True)
        queues = order.split(chosen.tolist())
        if self.capacity and self.training:
            queues = tuple(queue[: math.ceil(self.capacity * len(order) / experts)] for queue in queues)
        taken = torch.cat(queues)
        imbalance = experts * (chosen / len(order) * probabilities.mean(0)).sum()
        if self.routings is not None:
            self.routings.append(Routing(chosen, len(order) - len(taken), imbalance))

        outputs = self.experts(tokens[taken % len(tokens)], [len(queue) for queue in queues])
        # The outputs are copied to their places and then summed: a GPU's scatter-add has no fixed order.
        placed = outputs.new_zeros(len(order), outputs.shape[1]).index_copy(0, taken, outputs)
        return (placed.view(self.choices, *tokens.shape) * gates.T[..., None].to(placed.dtype)).sum(0).view_as(x)
