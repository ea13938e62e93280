"""The settings of the audio recipes, and of `megatrain synthesize`."""

from dataclasses import MISSING, dataclass

from megatrain.config.options import option

_RATE_HELP = "Clips are resampled to this rate."


@dataclass(frozen=True)
class VqVaeSettings:
    """VQ-VAE"""

    sample_rate: int = option(8000, _RATE_HELP, least=2000, paper=44100)
    clip_seconds: float = option(0.5, "Of each example, cut from a clip at random.", above=0, paper=8.9)
    hops: tuple[int, ...] = option((32, 128), "Samples for each code, at each level.", least=2, paper=(8, 32, 128))
    largest_stride: int = option(8, "Of the convolutions that lead there.", choices=[2, 4, 8, 16], paper=2)
    channels: int = option(48, "Of the convolutions.", least=1, paper=64)
    depth: int = option(2, "Dilated residual blocks after each stride.", least=1, paper=4)
    codebook_size: int = option(256, "Codes at each level.", least=2, paper=2048)
    code_size: int = option(16, "Features in a code.", least=1, paper=64)
    codebook_decay: float = option(0.98, "Of the codebooks' moving averages.", above=0, below=1, paper=0.99)
    spectral_weight: float = option(1.0, "Of the spectral loss, beside the waveform's.", least=0)
    commitment_weight: float = option(0.02, "Of the loss that keeps the encoder near its codes.", least=0)


@dataclass(frozen=True)
class PriorSettings:
    """Prior"""

    vqvae: str | None = option(None, "The run or checkpoint whose codes are modelled. Required.", metavar="RUN")
    level: int | None = option(
        None, "From 0. Any but the top one is conditioned on the next. Default: the top.", least=0
    )
    labels: bool = option(True, "Condition on a clip's speaker and folders.")
    lyrics: bool = option(True, "Read a clip's transcript first, if it has one.")
    lyrics_length: int = option(64, "Characters of it that are read.", least=1, paper=384)
    lyrics_weight: float = option(0.1, "Of the loss on those.", least=0, paper=0.4)
    seq_length: int = option(256, "Codes in the context.", least=4, paper=8192)
    num_layers: int = option(3, "Transformer blocks.", least=1, paper=72)
    hidden_size: int = option(96, "Their width.", least=2, paper=4800)
    num_attention_heads: int = option(4, "Their heads.", least=1, paper=8)


@dataclass(frozen=True)
class TacotronSettings:
    """Tacotron 2"""

    sample_rate: int = option(8000, _RATE_HELP, least=2000, paper=24000)
    hop_ms: float = option(16.0, "Between frames, each of which covers four times as much.", least=1, paper=12.5)
    mel_bands: int = option(48, "In a frame.", least=8, paper=80)
    reduction_factor: int = option(3, "Frames for each step of the decoder.", least=1, paper=1)
    channels: int = option(64, "Of the encoder and the post-net. The decoder has twice as many.", least=8, paper=512)
    alignment_weight: float = option(1.0, "Of the loss on guided or given alignments.", least=0, paper=0.0)
    alignments: str | None = option(
        None, "A folder with CLIP.npy for each clip, as frames by characters. Default: a diagonal guide.", metavar="DIR"
    )
    mutual_information: bool = option(False, "Add a CTC loss that reads the text back from the frames.")
    largest_adaptive_factor: float = option(0.5, "Bounds that loss's weight, which evens the gradients.", above=0)


@dataclass(frozen=True)
class VoiceConversionSettings:
    """Voice conversion"""

    sample_rate: int = option(8000, _RATE_HELP, least=2000, paper=16000)
    target_speaker: str | None = option(
        None, "Pair this speaker's clips with the others' of the same text, which are warped to fit.", metavar="NAME"
    )
    align: bool = option(False, "Warp the sources of given pairs too.")
    clip_seconds: float = option(0.6, "Of each example, cut from a pair at random.", above=0, paper=4.0)
    slice_seconds: float = option(0.125, "Of that, for the discriminators.", above=0, paper=0.8)
    hop: int = option(64, "Samples between the generator's frames, which are twice as long.", least=2, paper=128)
    channels: int = option(96, "Of the generator.", least=4, paper=512)
    num_layers: int = option(5, "Its dilated causal convolutions.", least=1, paper=8)
    discriminator: str = option(
        "multi-period", "hifigan adds the multi-scale one.", choices=["multi-period", "hifigan"]
    )
    periods: tuple[int, ...] = option(
        (2, 3, 5), "One discriminator for each.", least=1, paper=(2, 3, 5, 7, 11, 17, 23, 37)
    )
    discriminator_channels: int = option(2, "Of their first layers. The last have 32 times as many.", least=1, paper=32)
    mel_weight: float = option(45.0, "Of the mel loss, beside the adversarial one.", least=0)
    feature_weight: float = option(2.0, "Of feature matching.", least=0)
    speech_model: str | None = option(
        None, "Add a loss on the features of this model, such as facebook/wav2vec2-base-960h.", metavar="NAME"
    )
    speech_weight: float = option(1.0, "Of that loss.", least=0)


@dataclass(frozen=True)
class SynthesizeSettings:
    """Making audio"""

    load: str = option(MISSING, "A run or checkpoint of an audio recipe.", metavar="RUN")
    output: str = option(MISSING, "The WAV file to write.", metavar="F")
    input: str | None = option(None, "The clip to reconstruct, to convert, or to prime a prior with.", metavar="F")
    text: str | None = option(None, "What Tacotron says, or a prior's lyrics.", metavar="S", free_text=True)
    label: tuple[str, ...] = option((), "Tacotron's speaker, or a prior's labels.", metavar="NAME", aliases=["speaker"])
    level: int | None = option(None, "The VQ-VAE's level to reconstruct from. Default: 0.", least=0)
    above: tuple[str, ...] = option((), "For a lower prior, those of the levels above it, in any order.", metavar="RUN")
    seconds: float = option(10.0, "The most that Tacotron or a prior adds, if it does not stop by itself.", above=0)
    temperature: float = option(0.98, "Of a prior's sampling.", least=0)
    chunk_ms: float | None = option(None, "Convert as a stream, in chunks of this length.", above=0)
    seed: int = option(1234, "The same seed gives the same audio.", least=0)
    json: bool = option(False, "Print one JSON object and nothing else.")
