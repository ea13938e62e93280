"""The flags and presets of `megatrain recipe voice-conversion`."""

from dataclasses import dataclass

from megatrain.config.options import option
from megatrain.recipes.audio.config import AudioRecipe


@dataclass(frozen=True)
class VoiceConversionSettings:
    """Voice conversion"""

    sample_rate: int = option(8000, "Clips are resampled to this rate.", least=2000, paper=16000)
    target_speaker: str | None = option(
        None, "Pair this speaker's clips with the others' of the same text, which are warped to fit.", metavar="NAME"
    )
    align: bool = option(False, "Warp the sources of given pairs too.")
    clip_seconds: float = option(0.6, "Length of each example, cropped from a pair at random.", above=0, paper=4.0)
    slice_seconds: float = option(0.125, "Length of the slice that the discriminators see.", above=0, paper=0.8)
    hop: int = option(64, "Samples between the generator's frames, which are twice as long.", least=2, paper=128)
    channels: int = option(96, "Channels of the generator.", least=4, paper=512)
    num_layers: int = option(5, "Dilated causal convolutions in the generator.", least=1, paper=8)
    discriminator: str = option(
        "multi-period", "hifigan adds the multi-scale one.", choices=["multi-period", "hifigan"]
    )
    periods: tuple[int, ...] = option(
        (2, 3, 5), "One discriminator for each.", least=1, paper=(2, 3, 5, 7, 11, 17, 23, 37)
    )
    discriminator_channels: int = option(
        2, "Channels of their first layers; the last have 32 times as many.", least=1, paper=32
    )
    mel_weight: float = option(45.0, "Weight of the mel loss, beside the adversarial one.", least=0)
    feature_weight: float = option(2.0, "Weight of the feature-matching loss.", least=0)
    speech_model: str | None = option(
        None, "Add a loss on the features of this model, such as facebook/wav2vec2-base-960h.", metavar="NAME"
    )
    speech_weight: float = option(1.0, "Weight of the speech model's loss.", least=0)


RECIPE = AudioRecipe(
    summary="Train LLVC, which turns any voice into one, as it is spoken.",
    settings=VoiceConversionSettings,
    small={"epochs": 30, "global_batch_size": 16, "lr": 0.001, "adam_beta1": 0.8, "adam_beta2": 0.99},
    paper={"global_batch_size": 9, "lr": 0.0005, "epochs": 50},
    synthesize_flags=("input", "chunk_ms"),
)
