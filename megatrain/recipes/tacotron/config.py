"""The flags and presets of `megatrain recipe tacotron`."""

from dataclasses import dataclass

from megatrain.config.options import option
from megatrain.recipes.audio.config import AudioRecipe


@dataclass(frozen=True)
class TacotronSettings:
    """Tacotron 2"""

    sample_rate: int = option(8000, "Clips are resampled to this rate.", least=2000, paper=24000)
    hop_ms: float = option(16.0, "Time between frames. A window is four times as long.", least=1, paper=12.5)
    mel_bands: int = option(48, "Mel bands in a frame.", least=8, paper=80)
    reduction_factor: int = option(3, "Frames for each step of the decoder.", least=1, paper=1)
    channels: int = option(64, "Channels of the encoder and post-net; the decoder has double.", least=8, paper=512)
    alignment_weight: float = option(1.0, "Weight of the loss on guided or given alignments.", least=0, paper=0.0)
    alignments: str | None = option(
        None, "A folder with CLIP.npy for each clip, as frames by characters. Default: a diagonal guide.", metavar="DIR"
    )
    mutual_information: bool = option(False, "Add a CTC loss that reads the text back from the frames.")
    largest_adaptive_factor: float = option(0.5, "Bounds that loss's weight, which evens the gradients.", above=0)


RECIPE = AudioRecipe(
    summary="Train Tacotron 2, which turns text into speech.",
    settings=TacotronSettings,
    small={"epochs": 100, "global_batch_size": 32, "lr": 0.003},
    paper={"epochs": 500, "global_batch_size": 64, "lr": 0.001, "adam_eps": 1e-06},
    synthesize_flags=("text", "label", "seconds"),
)
