"""The flags and presets of `megatrain recipe memory-gan`."""

from dataclasses import dataclass

from megatrain.config.options import option
from megatrain.recipes.contract import Recipe


@dataclass(frozen=True)
class MemoryGanSettings:
    """Memory GAN"""

    memory: bool = option(True, "Judge by the memory. Without it, this is a plain GAN.")
    em: bool = option(True, "Update slots by incremental EM. Without it, the nearest moves halfway to the query.")
    conditioning: bool = option(True, "Give the generator the key of a real slot.")
    memory_size: int = option(1024, "Slots in the memory.", least=2, paper=4096)
    key_size: int = option(64, "Features in a key.", least=2, paper=256)
    nearest_slots: int = option(32, "Slots that a query consults.", least=1, paper=128)
    concentration: float = option(10.0, "Scales a query's cosines with the keys.", above=0, paper=1.0)
    smoothing: float = option(3.0, "Added to the histogram, so that rare slots are still used.", above=0, paper=1e-8)
    instance_noise: float = option(0.4, "Deviation of the noise on what the discriminator sees.", least=0, paper=0.0)
    information_weight: float = option(1.0, "Weight of the loss that ties an image to its key.", least=0, paper=2e-6)
    noise_size: int = option(16, "Features of the generator's noise.", least=1, paper=2)
    channels: int = option(16, "Channels of the outermost convolutions.", least=1, paper=64)
    image_size: int = option(28, "Images are resized to this square, which must be a multiple of 4.", least=4)


RECIPE = Recipe(
    summary="Train a GAN whose discriminator has a memory, on images.",
    settings=MemoryGanSettings,
    small={
        "epochs": 30,
        "global_batch_size": 64,
        "lr": 0.001,
        "phase_settings": ("discriminator.lr=3e-4",),
        "adam_beta1": 0.5,
        "clip_grad": 0.0,
    },
    paper={"epochs": 100, "lr": 0.0002, "phase_settings": ()},
)
