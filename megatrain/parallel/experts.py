"""Expert parallelism: each rank keeps some of every layer's experts, and tokens travel to their experts and back."""

from functools import reduce
from operator import add

import torch
from torch import Tensor, nn

from megatrain.distributed.ranks import Ranks
from megatrain.models.experts import Experts, Mixture
from megatrain.models.layers import Replacement
from megatrain.parallel.mesh import exchanged, spans


class ParallelExperts(Replacement, Experts):
    """One rank's experts of a layer. They keep their numbers, with placeholders for the other ranks' experts."""

    def __init__(self, experts: Experts, ranks: Ranks) -> None:
        super().__init__(experts)
        self._ranks = ranks
        self._own = spans(len(self), ranks.size)[ranks.rank]
        for number in range(len(self)):
            if number not in self._own:
                self[number] = nn.Identity()

    def forward(self, rows: Tensor, counts: Tensor) -> Tensor:
        ranks = self._ranks
        own = len(self._own)
        one_each = [1] * ranks.size
        outgoing = counts.view(ranks.size, own)
        incoming = exchanged(outgoing, one_each, one_each, ranks)  # from each rank, for each expert here
        numbers = torch.cat([outgoing.sum(1), incoming.flatten()]).tolist()  # the one wait for the device
        sent, sizes = numbers[: ranks.size], numbers[ranks.size :]
        # The compiler fails on the built-in `sum` of a single symbolic size.
        received = [reduce(add, sizes[first : first + own]) for first in range(0, len(sizes), own)]

        parts = exchanged(rows, sent, received, ranks).split(sizes)
        outputs = [
            self[number](torch.cat(parts[index::own])).split(sizes[index::own])
            for index, number in enumerate(self._own)
        ]
        by_rank = torch.cat([part for parts in zip(*outputs, strict=True) for part in parts])
        return exchanged(by_rank, received, sent, ranks)


def split_experts(model: nn.Module, ranks: Ranks) -> set[Tensor]:
    """Leave each mixture only this rank's experts, and return their parameters."""
    kept: set[Tensor] = set()
    for mixture in [module for module in model.modules() if isinstance(module, Mixture)]:
        mixture.experts = ParallelExperts(mixture.experts, ranks)
        kept |= set(mixture.experts.parameters())
    return kept
