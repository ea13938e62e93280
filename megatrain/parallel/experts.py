"""Expert parallelism: each rank keeps some of every layer's experts, and tokens travel to their experts and back."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatrain.distributed.ranks import Ranks
from megatrain.models.experts.mixture import Experts, Mixture
from megatrain.models.experts.queues import Queues
from megatrain.models.layers import Replacement
from megatrain.parallel.collectives import exchanged
from megatrain.parallel.mesh import spans


class ParallelExperts(Replacement, Experts):
    """One rank's experts of a layer. They keep their numbers, with placeholders for the other ranks' experts."""

    def __init__(self, experts: Experts, ranks: Ranks) -> None:
        super().__init__(experts)
        self._ranks = ranks
        self._own = spans(len(self), ranks.size)[ranks.rank]
        for number in range(len(self)):
            if number not in self._own:
                self[number] = nn.Identity()

    def forward(self, tokens: Tensor, choices: Tensor) -> Tensor:
        ranks = self._ranks
        own = len(self._own)
        one_each = [1] * ranks.size
        queues = Queues.of(choices, len(self), alignment=1)
        outgoing = queues.lengths.view(ranks.size, own)
        incoming = exchanged(outgoing, one_each, one_each, ranks)  # from each rank, for each expert here
        # The one wait for the device. Compiled, `tolist` of a GPU's tensor would wait for each number.
        numbers = torch.cat([outgoing.sum(1), incoming.sum(1)]).cpu().tolist()
        sent, received = numbers[: ranks.size], numbers[ranks.size :]

        rows = queues.dispatch(tokens)
        arrived = exchanged(rows.narrow(0, 0, sum(sent)), sent, received, ranks)
        places = torch.arange(arrived.shape[0], device=rows.device)
        wanted = torch.searchsorted(incoming.flatten().cumsum(0), places, right=True) % own
        outputs = exchanged(super().forward(arrived, wanted[:, None]).squeeze(1), received, sent, ranks)
        return queues.collect(F.pad(outputs, (0, 0, 0, rows.shape[0] - outputs.shape[0])))


def split_experts(model: nn.Module, ranks: Ranks) -> set[Tensor]:
    """Leave each mixture only this rank's experts, and return their parameters."""
    kept: set[Tensor] = set()
    for mixture in [module for module in model.modules() if isinstance(module, Mixture)]:
        mixture.experts = ParallelExperts(mixture.experts, ranks)
        kept |= set(mixture.experts.parameters())
    return kept
