"""A mixture of experts in place of a feed-forward layer.

Shapes: T tokens, E experts, K choices for each token, W the hidden size.
"""

import math
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatrain.config.model import ModelSettings
from megatrain.models.experts.grouped import grouped_linear, placed_ends
from megatrain.models.experts.queues import ALIGNMENT, Queues, places_in_line
from megatrain.models.layers import FeedForward, Linear


class Routing(NamedTuple):
    """Where the router sent the tokens in one call of a mixture."""

    choices: Tensor  # (T, K)
    probabilities: Tensor  # (T, E), in fp32
    dropped: Tensor  # how many of the choices


class Experts(nn.ModuleList):
    def forward(self, tokens: Tensor, choices: Tensor) -> Tensor:
        """Return the output (T, K, W) of each chosen expert. A choice of E stands for none, and gives zeros."""
        experts = [each for each in self if isinstance(each, FeedForward)]  # a split model has placeholders too
        queues = Queues.of(choices, len(experts), ALIGNMENT)
        ends = placed_ends(queues.ends, experts)
        x = grouped_linear(queues.dispatch(tokens), [expert.up for expert in experts], ends)
        x = grouped_linear(experts[0].activate(x), [expert.out for expert in experts], ends)
        return queues.collect(x)


class PreciseRouter(Linear):
    """A router whose logits are computed in fp32, as DeepSeek-V3's are.

    Its bias steers the choice by less than 16 bits can tell apart, so rounded logits would choose other experts.
    """

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) if x.dtype == torch.float32 else F.linear(x.float(), self.weight.float())


class Mixture(nn.Module):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        width = settings.hidden_size
        shared = settings.moe_shared_expert_intermediate_size
        self._settings = settings
        router = Linear if settings.moe_router_score_function == "softmax" else PreciseRouter
        self.router = router(width, settings.num_experts, bias=False)
        self.experts = Experts(FeedForward(settings, settings.expert_size) for _ in range(settings.num_experts))
        self.shared = FeedForward(settings, shared) if shared else None
        self.shared_gate = Linear(width, 1, bias=False) if shared and settings.moe_shared_expert_gate else None
        bias = torch.zeros(settings.num_experts, dtype=torch.float32)  # whatever the weights' type
        self.expert_bias = nn.Buffer(bias) if settings.moe_router_enable_expert_bias else None

    def forward(self, x: Tensor) -> tuple[Tensor, Routing]:
        settings = self._settings
        tokens = x.flatten(0, -2)
        logits = self.router(tokens).float()
        is_softmax = settings.moe_router_score_function == "softmax"
        scores = logits.softmax(-1) if is_softmax else logits.sigmoid()
        choices = self._choose(scores.detach())
        gates = scores.gather(1, choices)
        gates = (_shares(gates) if settings.normalises_gates else gates) * settings.moe_router_topk_scaling_factor

        taken = self._within_capacity(choices) if settings.expert_capacity and self.training else choices
        outputs = self.experts(tokens, taken)
        mixed = (outputs * gates[..., None].to(outputs.dtype)).sum(1)
        if self.shared is not None:
            shared = self.shared(tokens)
            mixed = mixed + (shared if self.shared_gate is None else shared * self.shared_gate(tokens).sigmoid())
        return mixed.view_as(x), Routing(choices, scores if is_softmax else _shares(scores), (taken != choices).sum())

    def _choose(self, scores: Tensor) -> Tensor:
        settings = self._settings
        if self.expert_bias is not None:
            scores = scores + self.expert_bias
        if settings.moe_router_group_topk < settings.moe_router_num_groups:
            groups = scores.unflatten(1, (settings.moe_router_num_groups, -1))
            best = groups.topk(min(2, groups.shape[2])).values.sum(2).topk(settings.moe_router_group_topk).indices
            closed = groups.new_full(groups.shape[:2], -math.inf).scatter(1, best, 0.0)
            scores = (groups + closed[..., None]).flatten(1)
        return scores.topk(settings.topk).indices

    def _within_capacity(self, choices: Tensor) -> Tensor:
        experts = self._settings.num_experts
        most = math.ceil(cast(float, self._settings.expert_capacity) * choices.numel() / experts)
        return choices.where(places_in_line(choices, experts)[0] < most, experts)


def _shares(scores: Tensor) -> Tensor:
    return scores / scores.sum(-1, keepdim=True).clamp(min=1e-20)
