"""Sequence parallelism as in Ulysses (Jacobs and others, 2023).

Each rank has some positions of all heads, but attends over all positions of some heads. Every rank ends with the whole
loss, and with gradients whose mean over the ranks is the true one, as ZeRO expects. A call with a cache is not split.
"""

import torch.nn.functional as F
from torch import Tensor, nn

from megatrain.distributed.ranks import Ranks
from megatrain.models.attention import Cache
from megatrain.models.backbone import Backbone, Block
from megatrain.models.masks import Mask
from megatrain.models.rotary import Rotation
from megatrain.parallel.mesh import exchanged, spans, summed


class UlyssesAttention(nn.Module):
    """Wraps the core of attention in the all-to-all exchanges from some positions to some heads, and back."""

    def __init__(self, core: nn.Module, ranks: Ranks) -> None:
        super().__init__()
        self.core = core
        self._ranks = ranks

    def forward(
        self, queries: Tensor, keys: Tensor, values: Tensor, rotation: Rotation | None, mask: Mask, cache: Cache | None
    ) -> Tensor:
        if cache is not None:
            return self.core(queries, keys, values, rotation, mask, cache)
        ranks = self._ranks
        heads = queries.shape[1]
        if keys.shape[1] % ranks.size:  # the groups would straddle the ranks
            keys, values = (each.repeat_interleave(heads // each.shape[1], dim=1) for each in (keys, values))
        attended = self.core(*(_by_heads(each, ranks) for each in (queries, keys, values)), rotation, mask, None)
        by_rank = attended.unflatten(2, (ranks.size, -1)).permute(2, 1, 0, 3, 4).flatten(0, 1)
        counts = [len(span) for span in spans(heads, ranks.size)]
        return exchanged(by_rank, [counts[ranks.rank]] * ranks.size, counts, ranks).transpose(0, 1)


def split_attention(model: Backbone, ranks: Ranks) -> None:
    for block in model.blocks:
        if isinstance(block, Block):
            block.core = UlyssesAttention(block.core, ranks)


def padded(values: Tensor | None, ranks: Ranks, value: int = 0) -> Tensor | None:
    """Pad (B, S) on the right to a multiple of the ranks. No token sees the padding, unless a GLM's span there is 0."""
    return None if values is None else F.pad(values, (0, -values.shape[1] % ranks.size), value=value)


def own_positions(values: Tensor | None, ranks: Ranks) -> Tensor | None:
    return None if values is None else values.chunk(ranks.size, dim=1)[ranks.rank]


def gather_positions(x: Tensor, ranks: Ranks) -> Tensor:
    """Join the ranks' (B, S / ranks, W) into (B, S, W) on every rank."""
    one_each = [1] * ranks.size
    return exchanged(x.expand(ranks.size, *x.shape), one_each, one_each, ranks).transpose(0, 1).flatten(1, 2)


def split_loss(head: nn.Module, x: Tensor, labels: Tensor, ranks: Ranks) -> Tensor:
    """Return the summed loss of all tokens, of which each rank scores its share."""
    x, labels = (each.tensor_split(ranks.size)[ranks.rank] for each in (x.flatten(0, -2), labels.flatten()))
    return summed(head(x, labels), ranks, value=True, gradient=True)


def _by_heads(x: Tensor, ranks: Ranks) -> Tensor:
    """Exchange (B, H, S / ranks, D) for (B, H / ranks, S, D)."""
    counts = [len(span) for span in spans(x.shape[1], ranks.size)]
    arrived = exchanged(x.transpose(0, 1), counts, [counts[ranks.rank]] * ranks.size, ranks)
    return arrived.unflatten(0, (ranks.size, -1)).permute(2, 1, 0, 3, 4).flatten(2, 3)
