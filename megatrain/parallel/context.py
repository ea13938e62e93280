"""Context parallelism: each rank holds a run of every sample's positions.

To attend, the ranks exchange those for all positions of some heads, as in Ulysses (Jacobs and others, 2023). Ranks that
must share a head each take a stripe of its queries, such as every second, as in striped attention (Brandon and others,
2023). So all have the same work under a causal mask, a window or packed documents.

Every rank ends with the whole loss, and with gradients whose mean over the ranks is the true one, as ZeRO expects. A
call with a cache is not split. Shapes: B samples, S positions, P of them on a rank, H heads, D features in a head.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from megatrain.config.layouts import query_stripes
from megatrain.distributed.ranks import Ranks
from megatrain.models.attention import Cache
from megatrain.models.backbone import Backbone, Block
from megatrain.models.masks import Mask, Share
from megatrain.models.rotary import Rotation, rotate
from megatrain.models.token_losses import TokenLosses
from megatrain.parallel.collectives import exchanged, gathered, padded_rows, scattered, summed
from megatrain.parallel.mesh import Mesh, spans

_NO_LABEL = -100


class ContextParallelAttention(nn.Module):
    """Wraps the core of attention in the all-to-all exchanges from some positions to some heads, and back."""

    def __init__(self, core: nn.Module, ranks: Ranks, stripes: int) -> None:
        super().__init__()
        self.core = core
        self._ranks = ranks
        self._stripes = stripes

    def forward(
        self, queries: Tensor, keys: Tensor, values: Tensor, rotation: Rotation | None, mask: Mask, cache: Cache | None
    ) -> Tensor:
        if cache is not None:
            return self.core(queries, keys, values, rotation, mask, cache)
        if rotation is not None:
            queries, keys = rotate(queries, rotation), rotate(keys, rotation)
        heads, stripes = queries.shape[1], self._stripes
        group = heads // keys.shape[1]
        copies = group // math.gcd(group, *self._counts(heads))  # of each key head, so that no group straddles ranks
        keys, values = self._spread(keys, copies), self._spread(values, copies)
        striped = queries.unflatten(2, (-1, stripes)).permute(3, 1, 0, 2, 4)
        attended = self.core(self._by_heads(striped), keys, values, None, mask, None)
        return self._by_positions(attended, heads).permute(2, 1, 3, 0, 4).flatten(2, 3)

    def _spread(self, heads: Tensor, copies: int) -> Tensor:
        """Return all positions of the keys or values that this rank's queries need.

        What several ranks get would grow with the length. So compiled code fetches it again in the backward pass.
        """

        def fetch(heads: Tensor) -> Tensor:
            repeated = heads.transpose(0, 1)[None, :, None].expand(self._stripes, -1, copies, -1, -1, -1)
            return self._by_heads(repeated.flatten(1, 2))

        if copies * self._stripes > 1 and torch.compiler.is_compiling():
            return checkpoint(fetch, heads, use_reentrant=False, preserve_rng_state=False)
        return fetch(heads)

    def _by_heads(self, x: Tensor) -> Tensor:
        """Exchange (stripes, H, B, P, D) for one stripe's (B, some heads, ranks x P, D)."""
        ranks, counts = self._ranks, self._counts(x.shape[1])
        arrived = exchanged(x.flatten(0, 1), counts, [counts[ranks.rank]] * ranks.size, ranks)
        return arrived.unflatten(0, (ranks.size, -1)).permute(2, 1, 0, 3, 4).flatten(2, 3)

    def _by_positions(self, x: Tensor, heads: int) -> Tensor:
        """Do the reverse of `_by_heads`."""
        ranks, counts = self._ranks, self._counts(heads)
        by_rank = x.unflatten(2, (ranks.size, -1)).permute(2, 1, 0, 3, 4).flatten(0, 1)
        return exchanged(by_rank, [counts[ranks.rank]] * ranks.size, counts, ranks).unflatten(0, (self._stripes, -1))

    def _counts(self, heads: int) -> list[int]:
        """Return how many of the heads each rank attends with."""
        return [len(span) for span in spans(heads, self._ranks.size // self._stripes)] * self._stripes


def divide_samples(model: Backbone, mesh: Mesh) -> None:
    """Have the model's blocks work on this rank's share of each sample."""
    ranks = mesh.context
    stripes = query_stripes(model.settings, mesh.tensor.size, ranks.size)
    model.share = Share(ranks.rank, ranks.size, ranks.rank * stripes // ranks.size, stripes)
    for block in model.blocks:
        if isinstance(block, Block):
            block.core = ContextParallelAttention(block.core, ranks, stripes)


def padded(values: Tensor, share: Share, value: int = 0) -> Tensor:
    """Pad (B, S) on the right, so that it divides. No token sees the padding, unless a GLM's span there is 0."""
    return F.pad(values, (0, -values.shape[1] % (share.parts * share.stripes)), value=value)


def all_positions(x: Tensor, length: int, ranks: Ranks) -> Tensor:
    """Join the ranks' (B, P, W) into (B, S, W) on every rank."""
    return gathered(x.transpose(0, 1), length, ranks, sums_gradient=True).transpose(0, 1)


def own_picks(x: Tensor, picks: Tensor, length: int, ranks: Ranks) -> Tensor:
    """Return this rank's equal share of the picked rows, from whichever ranks' (B, P, W) have them."""
    samples, positions = picks // length, picks % length - ranks.rank * x.shape[1]
    is_here = (positions >= 0) & (positions < x.shape[1])
    rows = x[samples, positions.clamp(0, x.shape[1] - 1)].where(is_here[:, None], 0)
    return scattered(rows, ranks, sums=True)


def own_labels(labels: Tensor, shape: torch.Size, share: Share, ranks: Ranks, are_picked: bool) -> Tensor:
    """Return the labels of `own_picks`, or else those of this rank's positions."""
    if are_picked:
        return padded_rows(labels.flatten(), ranks, _NO_LABEL).view(ranks.size, -1)[ranks.rank]
    return share.of(padded(labels.reshape(shape), share, _NO_LABEL))


def joined_loss(own: Tensor, labels: Tensor | TokenLosses, ranks: Ranks) -> Tensor:
    """Return the summed loss of all ranks' rows, or else the loss of each."""
    if isinstance(labels, TokenLosses):
        return gathered(own, len(labels.labels), ranks, sums_gradient=True)
    return summed(own, ranks, value=True, gradient=True)
