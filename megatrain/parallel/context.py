"""Context parallelism: each rank holds a run of every sample's positions.

To attend, the ranks exchange those for all positions of some heads, as in Ulysses (Jacobs and others, 2023). Ranks that
must share a head each take a stripe of its queries, such as every second, as in striped attention (Brandon and others,
2023). So all have the same work under a causal mask, a window or packed documents.

Every rank ends with the whole loss, and with gradients whose mean over the ranks is the true one, as ZeRO expects. A
call with a cache is not split. Shapes: B samples, S positions, P of them on a rank, H heads, D features in a head.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from megatrain.config.layouts import delta_teams, query_stripes
from megatrain.distributed.ranks import Ranks
from megatrain.models.attention import Cache, KeyValueCache
from megatrain.models.backbone import Backbone, Block
from megatrain.models.delta.layer import GatedDeltaNet, Mixer
from megatrain.models.layers import Replacement
from megatrain.models.masks import Mask, Share
from megatrain.models.rotary import Rotation, rotate
from megatrain.models.token_losses import TokenLosses
from megatrain.parallel.collectives import exchanged, gathered, padded_rows, scattered, summed
from megatrain.parallel.mesh import Mesh, spans

_NO_LABEL = -100


@dataclass(frozen=True)
class _HeadExchange:
    """The all-to-alls between some positions of all heads, and all positions of some heads.

    The ranks form `teams` of neighbours, and each team divides all the heads.
    """

    ranks: Ranks
    teams: int

    @property
    def team(self) -> int:
        return self.ranks.rank * self.teams // self.ranks.size

    def own(self, heads: int) -> range:
        size = self.ranks.size // self.teams
        return spans(heads, size)[self.ranks.rank % size]

    def counts(self, heads: int) -> list[int]:
        """Return how many of the heads each rank takes."""
        return [len(span) for span in spans(heads, self.ranks.size // self.teams)] * self.teams

    def by_heads(self, x: Tensor) -> Tensor:
        """Exchange (teams, H, B, P, D), which has something for each team, for (B, own heads, ranks x P, D)."""
        ranks, counts = self.ranks, self.counts(x.shape[1])
        arrived = exchanged(x.flatten(0, 1), counts, [counts[ranks.rank]] * ranks.size, ranks)
        return arrived.unflatten(0, (ranks.size, -1)).permute(2, 1, 0, 3, 4).flatten(2, 3)

    def by_positions(self, x: Tensor, heads: int) -> Tensor:
        """Do the reverse of `by_heads`."""
        ranks, counts = self.ranks, self.counts(heads)
        by_rank = x.unflatten(2, (ranks.size, -1)).permute(2, 1, 0, 3, 4).flatten(0, 1)
        return exchanged(by_rank, [counts[ranks.rank]] * ranks.size, counts, ranks).unflatten(0, (self.teams, -1))

    def to_the_team(self, x: Tensor, heads: int) -> Tensor:
        """Exchange (B, own heads, S, D), which every team has, for (H, B, P, D)."""
        ranks, size = self.ranks, self.ranks.size // self.teams
        by_rank = x.unflatten(2, (self.teams, size, -1))[:, :, self.team].permute(2, 1, 0, 3, 4).flatten(0, 1)
        received = [count if rank // size == self.team else 0 for rank, count in enumerate(self.counts(heads))]
        return exchanged(by_rank, [x.shape[1] if count else 0 for count in received], received, ranks)


class ContextParallelAttention(nn.Module):
    """Wraps the core of attention in those exchanges. Each team takes a stripe of the queries, and all the keys."""

    def __init__(self, core: nn.Module, ranks: Ranks, stripes: int) -> None:
        super().__init__()
        self.core = core
        self._exchange = _HeadExchange(ranks, stripes)

    def forward(
        self, queries: Tensor, keys: Tensor, values: Tensor, rotation: Rotation | None, mask: Mask, cache: Cache | None
    ) -> Tensor:
        if cache is not None:
            return self.core(queries, keys, values, rotation, mask, cache)
        if rotation is not None:
            queries, keys = rotate(queries, rotation), rotate(keys, rotation)
        exchange, heads = self._exchange, queries.shape[1]
        group = heads // keys.shape[1]
        copies = group // math.gcd(group, *exchange.counts(heads))  # of a key head, so that no group straddles ranks
        striped = queries.unflatten(2, (-1, exchange.teams)).permute(3, 1, 0, 2, 4)
        attended = self.core(exchange.by_heads(striped), *self._spread(keys, values, copies), None, mask, None)
        return exchange.by_positions(attended, heads).permute(2, 1, 3, 0, 4).flatten(2, 3)

    def _spread(self, keys: Tensor, values: Tensor, copies: int) -> list[Tensor]:
        """Return all positions of the keys and values that this rank's queries need.

        What several ranks get would grow with the length. So compiled code fetches it again in the backward pass.
        """
        exchange, widths = self._exchange, [keys.shape[-1], values.shape[-1]]

        def fetch(both: Tensor) -> list[Tensor]:
            repeated = both.transpose(0, 1)[None, :, None].expand(exchange.teams, -1, copies, -1, -1, -1)
            return [each.contiguous() for each in exchange.by_heads(repeated.flatten(1, 2)).split(widths, dim=-1)]

        both = torch.cat([keys, values], dim=-1)
        if copies * exchange.teams > 1 and torch.compiler.is_compiling():
            return checkpoint(fetch, both, use_reentrant=False, preserve_rng_state=False)
        return fetch(both)


class ContextParallelMixer(Replacement, Mixer):
    """Wraps a gated delta net's mixer in them. Its state runs through all positions, so teams repeat the same work."""

    def __init__(self, mixer: Mixer, ranks: Ranks, teams: int) -> None:
        super().__init__(mixer)
        self._exchange = _HeadExchange(ranks, teams)

    def forward(
        self,
        qkv: Tensor,
        log_decays: Tensor,
        betas: Tensor,
        documents: Tensor | None,
        cache: KeyValueCache | None,
        first_head: int = 0,
    ) -> Tensor:
        if cache is not None:
            return super().forward(qkv, log_decays, betas, documents, cache)
        exchange, heads = self._exchange, qkv.shape[2]
        qkv, gates = (
            exchange.by_heads(each.permute(2, 0, 1, 3).expand(exchange.teams, -1, -1, -1, -1)).transpose(1, 2)
            for each in (qkv, torch.cat([log_decays, betas], dim=-1))
        )
        log_decays, betas = gates.chunk(2, dim=-1)
        mixed = super().forward(qkv, log_decays, betas, documents, None, exchange.own(heads).start)
        own = exchange.to_the_team(mixed.flatten(3).transpose(1, 2), heads)
        return own.permute(1, 2, 0, 3).unflatten(-1, mixed.shape[3:])


def divide_samples(model: Backbone, mesh: Mesh) -> None:
    """Have the model's blocks work on this rank's share of each sample."""
    ranks, settings = mesh.context, model.settings
    stripes = query_stripes(settings, mesh.tensor.size, ranks.size)
    model.share = Share(ranks.rank, ranks.size, _HeadExchange(ranks, stripes).team, stripes)
    for block in (block for block in model.blocks if isinstance(block, Block)):
        if isinstance(net := block.attention, GatedDeltaNet) and isinstance(net.mixer, Mixer):
            net.mixer = ContextParallelMixer(net.mixer, ranks, delta_teams(settings, mesh.tensor.size, ranks.size))
        else:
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
