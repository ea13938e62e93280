"""The memory: a mixture of directions, each slot with a key, a value (1 for real), an age and a weight.

Shapes: Q queries, N slots, K of them nearest to a query, D features.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatrain.recipes.memory_gan.config import MemoryGanSettings

_DECAY = 0.5  # of the histogram of the slots that an update touches
_EM_STEPS = 3
_LEAST_PROBABILITY = 1e-3


class SlotMemory(nn.Module):
    def __init__(self, settings: MemoryGanSettings) -> None:
        super().__init__()
        slots = settings.memory_size
        self.nearest, self.uses_em = min(slots, settings.nearest_slots), settings.em
        self.concentration, self.smoothing = settings.concentration, settings.smoothing
        self.keys = nn.Buffer(F.normalize(torch.randn(slots, settings.key_size)))
        self.values = nn.Buffer((torch.arange(slots) % 2).float())
        self.ages = nn.Buffer(torch.zeros(slots))
        self.histogram = nn.Buffer(torch.full((slots,), 1e-5))

    def forward(self, queries: Tensor) -> Tensor:
        """The probability that each is real: the values of the likeliest slots, weighted by their posterior."""
        logits, slots = self._log_joint(queries.float(), self.keys, self.histogram).topk(self.nearest)
        real = (logits.softmax(-1) * self.values[slots]).sum(-1)
        return _LEAST_PROBABILITY + (1 - 2 * _LEAST_PROBABILITY) * real

    def real_keys(self, chances: Tensor) -> Tensor:
        """For each number from 0 to 1, the key of a real slot, drawn in proportion to the histogram."""
        ends = (self.values * (self.histogram + self.smoothing)).cumsum(0)
        return self.keys[torch.searchsorted(ends, chances * ends[-1], right=True).clamp(max=len(ends) - 1)]

    def write(self, queries: Tensor, labels: Tensor) -> None:
        """A whole batch at once. A query with no slot of its label among the likeliest takes the oldest."""
        log_joint = self._log_joint(queries, self.keys, self.histogram)
        slots = log_joint.topk(self.nearest).indices  # (Q, K)
        is_right = self.values[slots] == labels[:, None]
        is_known = is_right.any(1)
        self.ages.add_(1)
        update = self._maximise if self.uses_em else self._average
        update(queries[is_known], slots[is_known], is_right[is_known])

        new, new_labels = queries[~is_known][: len(self.keys)], labels[~is_known][: len(self.keys)]
        oldest = self.ages.argsort(descending=True, stable=True)[: len(new)]
        self.histogram[oldest] = self.histogram.mean()
        self.keys[oldest], self.values[oldest], self.ages[oldest] = new, new_labels, 0

    def statistics(self) -> dict[str, Tensor]:
        prior = F.normalize(self.values * (self.histogram + self.smoothing), p=1, dim=0)
        effective = torch.special.entr(prior).sum().exp()  # as many slots, drawn evenly, have the same entropy
        return {"real_slots": self.values.mean(), "effective_real_slots": effective, "mean_age": self.ages.mean()}

    def _log_joint(self, queries: Tensor, keys: Tensor, histogram: Tensor) -> Tensor:
        return self.concentration * queries @ keys.T + (histogram + self.smoothing).log()

    def _maximise(self, queries: Tensor, slots: Tensor, is_right: Tensor) -> None:
        """Incremental EM: each step replaces the queries' earlier responsibilities with new ones."""
        allowed = is_right.new_zeros(len(queries), len(self.keys)).scatter(1, slots, is_right)
        touched = allowed.any(0)
        allowed, past_keys, past = allowed[:, touched], self.keys[touched], _DECAY * self.histogram[touched]
        keys, histogram = past_keys, past
        for _ in range(_EM_STEPS):
            responsibilities = self._log_joint(queries, keys, histogram).where(allowed, -torch.inf).softmax(-1)
            histogram = past + responsibilities.sum(0)
            keys = F.normalize((past[:, None] + self.smoothing) * past_keys + responsibilities.T @ queries)
        self.keys[touched], self.histogram[touched], self.ages[touched] = keys, histogram, 0

    def _average(self, queries: Tensor, slots: Tensor, is_right: Tensor) -> None:
        """The rule of Kaiser and others (2017). The histogram stays even."""
        nearest = slots.gather(1, is_right.int().argmax(1, keepdim=True))[:, 0]
        sums, touched = F.one_hot(nearest, len(self.keys)).T.float() @ queries, nearest.unique()
        self.keys[touched], self.ages[touched] = F.normalize(self.keys[touched] + F.normalize(sums[touched])), 0
