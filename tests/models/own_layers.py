"""Layers as users write them: in plain torch, and some of them wrongly."""

import torch
import torch.nn.functional as F
from torch import nn

import megatrain


class SameAttention(megatrain.Attention):
    is_cacheable = True


class SameFeedForward(megatrain.FeedForward):
    pass


class Plain(nn.Module):
    """It has every kind of tensor, and a parameter that it never uses."""

    def __init__(self, settings):
        super().__init__()
        width = settings.hidden_size
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 2 * width)
        self.out = nn.Linear(2 * width, width, bias=False)
        self.gain = nn.Parameter(torch.tensor(0.5))
        self.unused = nn.Parameter(torch.full([3], 7.0))
        self.register_buffer("features", torch.randn(2 * width), persistent=False)
        self.is_kept = torch.arange(2 * width) % 3 > 0
        nn.init.constant_(self.up.bias, 0.25)

    def forward(self, x):
        return self.gain * self.out(F.gelu(self.up(self.norm(x))) * self.features * self.is_kept)


class Convolved(Plain):
    padding = (2, 0)

    def __init__(self, settings):
        super().__init__(settings)
        self.conv = nn.Conv1d(settings.hidden_size, settings.hidden_size, 3, groups=settings.hidden_size)

    def forward(self, x):
        return super().forward(self.conv(F.pad(x.mT, self.padding)).mT)


class Dropping(nn.Module):
    """It mixes its inner features, and draws noise."""

    def __init__(self, settings):
        super().__init__()
        self.up = megatrain.Linear(settings.hidden_size, 26)
        self.gate = megatrain.Linear(settings.hidden_size, 1)
        self.norm = nn.LayerNorm(13)
        self.out = megatrain.Linear(13, settings.hidden_size)
        self.noise = nn.Dropout(0.2)
        self.up.weight.data.mul_(10)

    def forward(self, x):
        gate, value = self.up(x).chunk(2, dim=-1)
        return self.noise(self.out(self.norm(gate.softmax(-1) * value))) * self.gate(x).sigmoid()


class ByHand(nn.Module):
    """Attention that knows nothing of a cache."""

    def __init__(self, settings):
        super().__init__()
        self.heads = settings.num_attention_heads
        self.qkv = nn.Linear(settings.hidden_size, 3 * settings.hidden_size)
        self.out = nn.Linear(settings.hidden_size, settings.hidden_size)

    def forward(self, x, context):
        queries, keys, values = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        scores = context.rotate(queries) @ context.rotate(keys).mT
        weights = scores.masked_fill(~context.mask, -torch.inf).softmax(-1)
        return self.out((weights @ values).transpose(1, 2).flatten(2))


class InPlace(megatrain.FeedForward):
    def forward(self, x):
        return self.out(self.up(x).mul_(3).tanh()[..., : self.out.in_features])


class Rescaled(megatrain.FeedForward):
    def forward(self, x):
        return super().forward(x / self.up.weight.norm())


class Peeking(Convolved):
    padding = (1, 1)


class Counting(Plain):
    def forward(self, x):
        self.features += self.training
        return super().forward(x)


class Narrow(megatrain.FeedForward):
    def forward(self, x):
        return self.up(x)


class ByPosition(megatrain.FeedForward):
    def forward(self, x):
        return super().forward(x * torch.arange(1, x.shape[1] + 1, device=x.device)[:, None].rsqrt())


class Recurrent(nn.Module):
    def __init__(self, settings, batch_first=True):
        super().__init__()
        self.cell = nn.GRU(settings.hidden_size, settings.hidden_size, batch_first=batch_first)
        self.out = nn.utils.parametrizations.weight_norm(nn.Linear(settings.hidden_size, settings.hidden_size))
        self.register_buffer("by_place", torch.ones(settings.max_position_embeddings, 1))

    def forward(self, x):
        return self.out(self.cell(x * self.by_place[: x.shape[1]])[0])


class AcrossSamples(Recurrent):
    def __init__(self, settings):
        super().__init__(settings, batch_first=False)


class AlwaysDropping(megatrain.FeedForward):
    def forward(self, x):
        return nn.functional.dropout(super().forward(x), 0.1)


class InAList(megatrain.FeedForward):
    def __init__(self, settings):
        super().__init__(settings)
        self.more = [nn.Linear(2, 2)]


class Routing(nn.Module):
    def __init__(self, settings):
        super().__init__()
        self.experts = nn.ModuleList(megatrain.FeedForward(settings) for _ in range(2))

    def forward(self, x):
        output = torch.zeros_like(x)
        for expert, is_chosen in zip(self.experts, [x[..., 0] > 0, x[..., 0] <= 0], strict=True):
            if is_chosen.any():
                output[is_chosen] = expert(x[is_chosen])
        return output
