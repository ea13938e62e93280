"""The memory GAN's two training phases, and their dataset."""

import hashlib
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatrain.contracts import Batch, Gathered, Image, Metric, Phase, Task, Term
from megatrain.errors import InputError
from megatrain.recipes.memory_gan.config import MemoryGanSettings
from megatrain.recipes.memory_gan.images import read_images
from megatrain.recipes.memory_gan.model import MemoryGan
from megatrain.recipes.parts import RecipeParts, shuffled_splits

_GRID = 100


class NoisyImages:
    """A dataset of images, each with all the noise for its pass, so that the noise does not depend on the layout."""

    def __init__(self, pixels: np.ndarray, settings: MemoryGanSettings) -> None:
        self._pixels = torch.from_numpy(pixels)
        self._settings = settings

    def __len__(self) -> int:
        return len(self._pixels)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        real = self._pixels[index] / 255
        noise = torch.randn(self._settings.noise_size)
        on_real, on_fake = self._settings.instance_noise * torch.randn(2, *real.shape)
        return {"real": real, "noise": noise, "chance": torch.rand(()), "on_real": on_real, "on_fake": on_fake}


class GanTask(Task):
    """The GAN's two phases. The generator runs once, in the discriminator's phase."""

    def __init__(self, information_weight: float) -> None:
        self._information_weight = information_weight

    def phases(self, model: nn.Module) -> Sequence[Phase]:
        assert isinstance(model, MemoryGan)
        remember = _write_memory if model.discriminator.memory else None
        discriminator_losses = partial(self._discriminator_losses, model)
        return [
            Phase("discriminator", model.discriminator, None, discriminator_losses, after_step=remember),
            Phase("generator", model.generator, None, partial(self._generator_losses, model)),
        ]

    def samples(self, model: nn.Module, context: Any) -> Mapping[str, Image]:
        assert isinstance(model, MemoryGan)
        return {"grid": Image(model.draw(_GRID))}

    def _discriminator_losses(self, model: MemoryGan, discriminator: nn.Module, batch: Batch) -> Mapping[str, Term]:
        batch["keys"] = model.keys_for(batch["chance"])
        batch["fake"] = model.generator(batch["noise"], batch["keys"])
        noisy = torch.cat([batch["real"] + batch["on_real"], batch["fake"].detach() + batch["on_fake"]])
        odds, queries = discriminator(noisy)
        real, fake = odds.chunk(2)
        real_queries, fake_queries = queries.chunk(2)
        terms: dict[str, Term] = {
            "real_accuracy": Metric((real > 0).sum(), len(real)),
            "fake_accuracy": Metric((fake < 0).sum(), len(fake)),
        }
        if not discriminator.training:  # an adversary's loss does not say which checkpoint is best
            return terms
        if memory := model.discriminator.memory:
            terms |= {name: Metric(value, 1) for name, value in memory.statistics().items()}
            terms |= {"real": Gathered(real_queries), "fake": Gathered(fake_queries)}
        terms["adversarial"] = (F.softplus(-real) + F.softplus(fake)).mean()
        return terms | self._information(batch, fake_queries)

    def _generator_losses(self, model: MemoryGan, generator: nn.Module, batch: Batch) -> Mapping[str, Term]:
        if not generator.training:
            return {"distance": energy_distance(batch["real"], batch["fake"])}
        odds, queries = model.discriminator(batch["fake"] + batch["on_fake"])
        return {"adversarial": F.softplus(-odds).mean()} | self._information(batch, queries)

    def _information(self, batch: Batch, queries: Tensor) -> dict[str, Term]:
        """Return the information loss, which pulls a fake image's query towards the key that it was made from."""
        if batch["keys"] is None:
            return {}
        return {"information": self._information_weight * (1 - (queries * batch["keys"]).sum(-1)).mean()}


def _write_memory(discriminator: nn.Module, queries: Mapping[str, Tensor]) -> None:
    real, fake = queries["real"], queries["fake"]
    memory: Any = discriminator.memory
    memory.write(torch.cat([real, fake]), torch.cat([real.new_ones(len(real)), fake.new_zeros(len(fake))]))


def energy_distance(real: Tensor, fake: Tensor) -> Tensor:
    """Return the energy distance of two samples. At any size, its mean is 0 only for equal distributions."""

    def apart(some: Tensor, others: Tensor) -> Tensor:
        distances = torch.cdist(some.flatten(1).float(), others.flatten(1).float()).fill_diagonal_(0)
        return distances.sum() / max(1, distances.numel() - len(distances))

    return 2 * apart(real, fake) - apart(real, real) - apart(fake, fake)


def prepare(settings: MemoryGanSettings, path: str, split: str) -> RecipeParts:
    if settings.image_size % 4:
        raise InputError(f"--image-size {settings.image_size} is no multiple of 4; try {settings.image_size // 4 * 4}")
    pixels = read_images(path, settings.image_size)
    return RecipeParts(
        model=partial(MemoryGan, settings, pixels.shape[1], float(pixels.mean()) / 255),
        task=GanTask(settings.information_weight),
        examples=NoisyImages(pixels, settings),
        splits=shuffled_splits(len(pixels), split, path),
        fingerprint=hashlib.sha256(pixels.tobytes() + split.encode()).hexdigest(),
        facts={"colours": pixels.shape[1]},
    )


def restore(settings: MemoryGanSettings, facts: Mapping[str, Any]) -> MemoryGan:
    return MemoryGan(settings, facts["colours"])
