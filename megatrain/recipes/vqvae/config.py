"""The flags and presets of `megatrain recipe vqvae`."""

from dataclasses import dataclass

from megatrain.config.options import option
from megatrain.recipes.audio.config import AudioRecipe


@dataclass(frozen=True)
class VqVaeSettings:
    """VQ-VAE"""

    sample_rate: int = option(8000, "Clips are resampled to this rate.", least=2000, paper=44100)
    clip_seconds: float = option(0.5, "Length of each example, cropped from a clip at random.", above=0, paper=8.9)
    hops: tuple[int, ...] = option((32, 128), "Samples for each code, at each level.", least=2, paper=(8, 32, 128))
    largest_stride: int = option(8, "Largest stride of a convolution.", choices=[2, 4, 8, 16], paper=2)
    channels: int = option(48, "Channels of the convolutions.", least=1, paper=64)
    depth: int = option(2, "Dilated residual blocks after each stride.", least=1, paper=4)
    codebook_size: int = option(256, "Codes at each level.", least=2, paper=2048)
    code_size: int = option(16, "Features in a code.", least=1, paper=64)
    codebook_decay: float = option(0.98, "Decay of the codebooks' moving averages.", above=0, below=1, paper=0.99)
    spectral_weight: float = option(1.0, "Weight of the spectral loss, beside the waveform's.", least=0)
    commitment_weight: float = option(0.02, "Weight of the loss that keeps the encoder near its codes.", least=0)


RECIPE = AudioRecipe(
    summary="Train Jukebox's VQ-VAE, which turns audio into codes and back.",
    settings=VqVaeSettings,
    small={"epochs": 60, "global_batch_size": 16, "lr": 0.002, "lr_warmup_iters": 20},
    paper={"global_batch_size": 256, "lr": 0.0003, "lr_warmup_iters": 100},
    synthesize_flags=("input", "level"),
)
