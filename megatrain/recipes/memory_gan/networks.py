"""Two small convolutional networks. Their norms work within an image, so no example depends on its batch."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatrain.recipes.memory_gan.config import MemoryGanSettings
from megatrain.recipes.memory_gan.memory import SlotMemory


class Generator(nn.Module):
    def __init__(self, settings: MemoryGanSettings, colours: int, brightness: float) -> None:
        super().__init__()
        width, side = settings.channels, settings.image_size // 4
        inputs = settings.noise_size + settings.key_size * (settings.memory and settings.conditioning)
        self.layers = nn.Sequential(
            *(nn.Linear(inputs, 16 * width), nn.LayerNorm(16 * width), nn.ReLU()),
            *(nn.Linear(16 * width, 2 * width * side**2), nn.Unflatten(1, (2 * width, side, side))),
            *(nn.GroupNorm(1, 2 * width), nn.ReLU()),
            *(nn.ConvTranspose2d(2 * width, width, 4, 2, 1), nn.GroupNorm(1, width), nn.ReLU()),
            *(last := nn.ConvTranspose2d(width, colours, 4, 2, 1), nn.Sigmoid()),
        )
        last.bias = nn.Parameter(torch.full((colours,), brightness).logit(0.01))  # or that alone gives fakes away

    def forward(self, noise: Tensor, keys: Tensor | None) -> Tensor:
        """Keys are unit vectors, and are scaled to features as large as the noise's."""
        return self.layers(noise if keys is None else torch.cat([noise, keys * keys.shape[1] ** 0.5], dim=1))


class Discriminator(nn.Module):
    def __init__(self, settings: MemoryGanSettings, colours: int) -> None:
        super().__init__()
        width, side = settings.channels, settings.image_size // 4
        self.layers = nn.Sequential(
            *(nn.Conv2d(colours, width, 4, 2, 1), nn.LeakyReLU(0.2)),
            *(nn.Conv2d(width, 2 * width, 4, 2, 1), nn.GroupNorm(1, 2 * width), nn.LeakyReLU(0.2), nn.Flatten()),
            *(nn.Linear(2 * width * side**2, 16 * width), nn.LayerNorm(16 * width), nn.LeakyReLU(0.2)),
            nn.Linear(16 * width, settings.key_size if settings.memory else 1),
        )
        self.memory = SlotMemory(settings) if settings.memory else None

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The log-odds that each is real, and its query."""
        features = self.layers(2 * images - 1).float()
        if self.memory is None:
            return features[:, 0], features
        with torch.autocast(images.device.type, enabled=False):
            return self.memory(queries := F.normalize(features)).logit(), queries


class MemoryGan(nn.Module):
    def __init__(self, settings: MemoryGanSettings, colours: int, brightness: float = 0.5) -> None:
        super().__init__()
        self.generator, self.discriminator = Generator(settings, colours, brightness), Discriminator(settings, colours)
        self.noise_size, self._is_conditioned = settings.noise_size, settings.conditioning

    def keys_for(self, chances: Tensor) -> Tensor | None:
        memory = self.discriminator.memory
        return memory.real_keys(chances) if memory and self._is_conditioned else None

    def draw(self, count: int) -> Tensor:
        """From torch's generator on the CPU, so that a seed gives the same on any device."""
        device = next(self.parameters()).device
        noise, chances = torch.randn(count, self.noise_size), torch.rand(count)
        return self.generator(noise.to(device), self.keys_for(chances.to(device)))
