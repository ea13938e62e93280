"""The gated delta net of Qwen3-Next and Qwen3.5, which takes the place of a block's attention.

Every tensor's rows are in the order of the key heads, each with its value heads, so any run of heads is one range.
Shapes: B samples, S positions, K key heads, G value heads for each, D features of a key and E of a value.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from megatrain.config.model import ModelSettings
from megatrain.models.attention import AttentionContext, KeyValueCache
from megatrain.models.delta.chunks import FORGET, Tokens, run_in_chunks
from megatrain.models.delta.rule import delta_rule
from megatrain.models.layers import Linear
from megatrain.models.masks import Visibility

Result = TypeVar("Result")

_EPSILON = 1e-6  # of the lengths of queries and keys, whatever the norms have


class GatedDeltaNet(nn.Module):
    """`qkvz` and `ba` project to the heads, `mixer` mixes the positions, and `out` projects back.

    The names are those of `transformers`: z gates a head's output, b gives its beta, and a its decay.
    """

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        sizes = self.sizes = settings.delta_sizes
        width = settings.hidden_size
        self.qkvz = Linear(width, sizes.mixed_features + sizes.value_features, bias=False)
        self.ba = Linear(width, 2 * sizes.value_heads, bias=False)
        self.a_log = nn.Parameter(torch.empty(sizes.value_heads))
        self.dt_bias = nn.Parameter(torch.empty(sizes.value_heads))
        self.mixer: nn.Module = Mixer(settings)
        self.norm = nn.RMSNorm(sizes.value_size, settings.layernorm_epsilon)  # one weight for all heads, never 1 + it
        self.out = Linear(sizes.value_features, width, bias=False)

    def forward(self, x: Tensor, context: AttentionContext) -> Tensor:
        sizes = self.sizes
        parts = [sum(sizes.parts_of_a_head), sizes.group * sizes.value_size]
        qkv, z = self.qkvz(x).unflatten(-1, (-1, sum(parts))).split(parts, dim=-1)
        b, a = self.ba(x).float().unflatten(-1, (-1, 2, sizes.group)).unbind(-2)
        rates, offsets = (each.float().view(-1, sizes.group) for each in (self.a_log, self.dt_bias))
        log_decays = -rates.exp() * F.softplus(a + offsets)
        documents = context.visible.documents if isinstance(context.visible, Visibility) else None
        mixed = self.mixer(qkv, log_decays, b.sigmoid(), documents, context.cache)
        return self.out(_not_kept(self._gated, mixed, z))

    def _gated(self, mixed: Tensor, z: Tensor) -> Tensor:
        return (self.norm(mixed) * F.silu(z.view_as(mixed))).flatten(2)


class Mixer(nn.Module):
    """All that mixes positions: a short convolution, and then the delta rule. Both start afresh at each document."""

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        sizes = self._sizes = settings.delta_sizes
        self.weight = nn.Parameter(torch.empty(sizes.mixed_features, 1, sizes.taps))  # as that of an `nn.Conv1d`

    def forward(
        self,
        qkv: Tensor,
        log_decays: Tensor,
        betas: Tensor,
        documents: Tensor | None,
        cache: KeyValueCache | None,
        first_head: int = 0,
    ) -> Tensor:
        """Return (B, S, K, G, E), given `qkv` (B, S, K, 2 D + G E) and the others (B, S, K, G).

        These may be only some of the key heads that it has weights for, from `first_head` on. `documents` numbers the
        cached tokens too.
        """
        _, length, heads, features = qkv.shape
        taps = self.weight.view(-1, features, self._sizes.taps)[first_head : first_head + heads]
        follows = None if documents is None else _follows(documents, length, max(1, self._sizes.taps - 1))
        if follows is not None:
            log_decays = log_decays.where(follows[0], FORGET)
        tokens = Tokens(*_not_kept(self._heads, qkv, taps, follows, cache), log_decays[..., None], betas[..., None])
        if cache is None:
            return delta_rule(tokens)
        outputs, states = run_in_chunks(tokens, cache.state)
        cache.state = states[-1]
        return outputs

    def _heads(
        self, qkv: Tensor, taps: Tensor, follows: list[Tensor] | None, cache: KeyValueCache | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the rule's queries, keys and values."""
        sizes, earlier = self._sizes, self._sizes.taps - 1
        inputs = F.pad(qkv, (0, 0, 0, 0, earlier, 0)) if cache is None else cache.after_latest(qkv, earlier)
        queries, keys, values = F.silu(_convolved(inputs, taps, follows)).split(sizes.parts_of_a_head, dim=-1)
        return (
            (_unit(queries) * sizes.key_size**-0.5).to(qkv.dtype)[..., None, :],
            _unit(keys).to(qkv.dtype)[..., None, :],
            values.to(qkv.dtype).unflatten(-1, (sizes.group, -1)),
        )


def _not_kept(function: Callable[..., Result], *inputs: Any) -> Result:
    """Call a cheap function. Code that is compiled for a GPU calls it again in the backward pass, and keeps nothing."""
    if torch.compiler.is_compiling() and inputs[0].is_cuda:
        return checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False)
    return function(*inputs)


def _follows(documents: Tensor, length: int, most: int) -> list[Tensor]:
    """Return whether each of the last `length` tokens has 1, 2, ... `most` before it in its document: (B, S, 1, 1)."""
    goes_on = F.pad(documents[:, 1:] == documents[:, :-1], (most, 0))[:, -(length + most - 1) :, None, None]
    follows = [goes_on[:, most - 1 :]]
    for back in range(1, most):
        follows.append(follows[-1] & goes_on[:, most - 1 - back : -back])
    return follows


def _convolved(inputs: Tensor, taps: Tensor, follows: list[Tensor] | None) -> Tensor:
    """Return, in fp32, each feature's weighted sum over the latest positions. The inputs begin with earlier ones."""
    inputs = inputs.float()
    last, *earlier = reversed(taps.float().permute(2, 0, 1).contiguous().unbind())
    total = inputs[:, len(earlier) :] * last
    for back, tap in enumerate(earlier, 1):
        term = inputs[:, len(earlier) - back : -back] * tap
        total = total + (term if follows is None else term.where(follows[back - 1], 0))
    return total


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + _EPSILON).rsqrt()
