"""The flags and presets of `megatrain recipe prior`."""

from dataclasses import dataclass

from megatrain.config.options import option
from megatrain.recipes.audio.config import AudioRecipe


@dataclass(frozen=True)
class PriorSettings:
    """Prior"""

    vqvae: str | None = option(None, "The run or checkpoint whose codes are modelled. Required.", metavar="RUN")
    level: int | None = option(
        None, "From 0. Any but the top one is conditioned on the next. Default: the top.", least=0
    )
    labels: bool = option(True, "Condition on a clip's speaker and folders.")
    lyrics: bool = option(True, "Read a clip's transcript first, if it has one.")
    lyrics_length: int = option(64, "Characters of the transcript that are read.", least=1, paper=384)
    lyrics_weight: float = option(0.1, "Weight of the loss on the transcript.", least=0, paper=0.4)
    seq_length: int = option(256, "Codes in the context.", least=4, paper=8192)
    num_layers: int = option(3, "Transformer blocks.", least=1, paper=72)
    hidden_size: int = option(96, "Hidden size of the transformer.", least=2, paper=4800)
    num_attention_heads: int = option(4, "Attention heads in each block.", least=1, paper=8)


RECIPE = AudioRecipe(
    summary="Train a transformer over the codes of a VQ-VAE.",
    settings=PriorSettings,
    small={"epochs": 60, "global_batch_size": 16, "lr": 0.003, "lr_warmup_iters": 20, "ema_decay": 0.99},
    paper={"global_batch_size": 512, "lr": 0.00015, "lr_warmup_iters": 100, "ema_decay": 0.999},
    held_runs=("vqvae",),
    synthesize_flags=("input", "text", "label", "above", "seconds", "temperature"),
)
