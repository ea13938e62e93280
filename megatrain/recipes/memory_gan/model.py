"""The generator, the discriminator and its memory. Norms work within an image, so none depends on its batch.

The memory is a mixture of directions. Each slot has a key, a value (1 for real), an age and a weight.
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
    """The discriminator's memory, which judges a query by the real and fake slots that are nearest to it."""

    def __init__(self, settings: MemoryGanSettings) -> None:
        super().__init__()
        slots = settings.memory_size
        self.nearest = min(slots, settings.nearest_slots)
        self.uses_em = settings.em
        self.concentration, self.smoothing = settings.concentration, settings.smoothing
        self.keys = nn.Buffer(F.normalize(torch.randn(slots, settings.key_size)))
        self.values = nn.Buffer((torch.arange(slots) % 2).float())
        self.ages = nn.Buffer(torch.zeros(slots))
        self.histogram = nn.Buffer(torch.full((slots,), 1e-5))

    def forward(self, queries: Tensor) -> Tensor:
        """Return the probability that each query is real: the likeliest slots' values, weighted by their posterior."""
        logits, slots = self._log_joint(queries.float(), self.keys, self.histogram).topk(self.nearest)
        real = (logits.softmax(-1) * self.values[slots]).sum(-1)
        return _LEAST_PROBABILITY + (1 - 2 * _LEAST_PROBABILITY) * real

    def real_keys(self, chances: Tensor) -> Tensor:
        """Sample a real slot's key for each uniform number in `chances`, in proportion to the histogram."""
        ends = (self.values * (self.histogram + self.smoothing)).cumsum(0)
        return self.keys[torch.searchsorted(ends, chances * ends[-1], right=True).clamp(max=len(ends) - 1)]

    def write(self, queries: Tensor, labels: Tensor) -> None:
        """Write a whole batch. A query with no slot of its label among the likeliest replaces the oldest slot."""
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
        """Update slots by incremental EM: each step replaces the queries' earlier responsibilities with new ones."""
        allowed = is_right.new_zeros(len(queries), len(self.keys)).scatter(1, slots, is_right)
        touched = allowed.any(0)
        allowed = allowed[:, touched]
        past_keys = self.keys[touched]
        past = _DECAY * self.histogram[touched]
        keys, histogram = past_keys, past
        for _ in range(_EM_STEPS):
            responsibilities = self._log_joint(queries, keys, histogram).where(allowed, -torch.inf).softmax(-1)
            histogram = past + responsibilities.sum(0)
            keys = F.normalize((past[:, None] + self.smoothing) * past_keys + responsibilities.T @ queries)
        self.keys[touched], self.histogram[touched], self.ages[touched] = keys, histogram, 0

    def _average(self, queries: Tensor, slots: Tensor, is_right: Tensor) -> None:
        """Update slots by the rule of Kaiser and others (2017). The histogram stays uniform."""
        nearest = slots.gather(1, is_right.int().argmax(1, keepdim=True))[:, 0]
        sums = F.one_hot(nearest, len(self.keys)).T.float() @ queries
        touched = nearest.unique()
        self.keys[touched] = F.normalize(self.keys[touched] + F.normalize(sums[touched]))
        self.ages[touched] = 0


class Generator(nn.Module):
    def __init__(self, settings: MemoryGanSettings, colours: int, brightness: float) -> None:
        super().__init__()
        width = settings.channels
        side = settings.image_size // 4
        inputs = settings.noise_size + (settings.key_size if settings.memory and settings.conditioning else 0)
        self.layers = nn.Sequential(
            *(nn.Linear(inputs, 16 * width), nn.LayerNorm(16 * width), nn.ReLU()),
            *(nn.Linear(16 * width, 2 * width * side**2), nn.Unflatten(1, (2 * width, side, side))),
            *(nn.GroupNorm(1, 2 * width), nn.ReLU()),
            *(nn.ConvTranspose2d(2 * width, width, 4, 2, 1), nn.GroupNorm(1, width), nn.ReLU()),
            *(last := nn.ConvTranspose2d(width, colours, 4, 2, 1), nn.Sigmoid()),
        )
        # Start at the data's mean brightness, or the discriminator would tell the fakes by their brightness alone.
        last.bias = nn.Parameter(torch.full((colours,), brightness).logit(0.01))

    def forward(self, noise: Tensor, keys: Tensor | None) -> Tensor:
        """Generate images. The keys are unit vectors, so they are scaled up to match the noise."""
        return self.layers(noise if keys is None else torch.cat([noise, keys * keys.shape[1] ** 0.5], dim=1))


class Discriminator(nn.Module):
    def __init__(self, settings: MemoryGanSettings, colours: int) -> None:
        super().__init__()
        width = settings.channels
        side = settings.image_size // 4
        self.layers = nn.Sequential(
            *(nn.Conv2d(colours, width, 4, 2, 1), nn.LeakyReLU(0.2)),
            *(nn.Conv2d(width, 2 * width, 4, 2, 1), nn.GroupNorm(1, 2 * width), nn.LeakyReLU(0.2), nn.Flatten()),
            *(nn.Linear(2 * width * side**2, 16 * width), nn.LayerNorm(16 * width), nn.LeakyReLU(0.2)),
            nn.Linear(16 * width, settings.key_size if settings.memory else 1),
        )
        self.memory = SlotMemory(settings) if settings.memory else None

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log-odds that each image is real, and its query."""
        features = self.layers(2 * images - 1).float()
        if self.memory is None:
            return features[:, 0], features
        with torch.autocast(images.device.type, enabled=False):
            return self.memory(queries := F.normalize(features)).logit(), queries


class MemoryGan(nn.Module):
    def __init__(self, settings: MemoryGanSettings, colours: int, brightness: float = 0.5) -> None:
        super().__init__()
        self.generator = Generator(settings, colours, brightness)
        self.discriminator = Discriminator(settings, colours)
        self.noise_size, self._is_conditioned = settings.noise_size, settings.conditioning

    def keys_for(self, chances: Tensor) -> Tensor | None:
        memory = self.discriminator.memory
        return memory.real_keys(chances) if memory and self._is_conditioned else None

    def draw(self, count: int) -> Tensor:
        """Sample images. The noise is drawn on the CPU, so that a seed gives the same images on any device."""
        device = next(self.parameters()).device
        noise = torch.randn(count, self.noise_size)
        chances = torch.rand(count)
        return self.generator(noise.to(device), self.keys_for(chances.to(device)))
