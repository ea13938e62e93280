"""Expert parallelism: each rank keeps some of every layer's experts, and tokens travel to theirs and back."""

from functools import partial

import torch
from torch import Tensor, nn

from megatrain.distributed.ranks import Ranks
from megatrain.models.experts import Mixture
from megatrain.parallel.collectives import exchanged
from megatrain.parallel.mesh import spans


def split_experts(model: nn.Module, ranks: Ranks) -> set[Tensor]:
    """Returns the parameters of the experts that stay. They keep their numbers."""
    kept: set[Tensor] = set()
    for mixture in [module for module in model.modules() if isinstance(module, Mixture)]:
        own = spans(len(mixture.experts), ranks.size)[ranks.rank]
        for number in set(range(len(mixture.experts))) - set(own):
            mixture.experts[number] = nn.Identity()
        vars(mixture)["consult"] = partial(_consult, [mixture.experts[number] for number in own], ranks)
        kept |= set(mixture.experts.parameters())
    return kept


def _consult(experts: list[nn.Module], ranks: Ranks, rows: Tensor, counts: list[int]) -> Tensor:
    going, each = torch.tensor(counts, device=rows.device).view(ranks.size, -1), [1] * ranks.size
    coming = exchanged(going, each, each, ranks).cpu()  # from each rank, for each of this rank's experts
    sent, received = [sum(row) for row in going.tolist()], coming.sum(1).tolist()

    parts = exchanged(rows, sent, received, ranks).split(coming.flatten().tolist())
    answers = [
        expert(torch.cat(parts[number :: len(experts)])).split(coming[:, number].tolist())
        for number, expert in enumerate(experts)
    ]
    by_rank = torch.cat([part for parts in zip(*answers, strict=True) for part in parts])
    return exchanged(by_rank, received, sent, ranks)
