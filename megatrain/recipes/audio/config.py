"""The contract of a recipe that makes audio, and the flags of `megatrain synthesize`."""

from dataclasses import MISSING, dataclass
from typing import TYPE_CHECKING, Any, Protocol, cast

from megatrain.config.options import option
from megatrain.recipes.contract import Recipe, RecipeCode

if TYPE_CHECKING:
    from megatrain.contracts import Audio


@dataclass(frozen=True)
class SynthesizeSettings:
    """Making audio"""

    load: str = option(MISSING, "A run or checkpoint of an audio recipe.", metavar="RUN")
    output: str = option(MISSING, "The WAV file to write.", metavar="F")
    input: str | None = option(None, "The clip to reconstruct, to convert, or to prime a prior with.", metavar="F")
    text: str | None = option(None, "What Tacotron says, or a prior's lyrics.", metavar="S", free_text=True)
    label: tuple[str, ...] = option((), "Tacotron's speaker, or a prior's labels.", metavar="NAME", aliases=["speaker"])
    level: int | None = option(None, "The VQ-VAE's level to reconstruct from. Default: 0.", least=0)
    above: tuple[str, ...] = option((), "The priors of the higher levels, in any order.", metavar="RUN")
    seconds: float = option(10.0, "The most seconds of audio that Tacotron or a prior generates.", above=0)
    temperature: float = option(0.98, "A prior's sampling temperature.", least=0)
    chunk_ms: float | None = option(None, "Convert as a stream, in chunks of this length.", above=0)
    seed: int = option(1234, "The same seed gives the same audio.", least=0)
    json: bool = option(False, "Print one JSON object and nothing else.")


class AudioRecipeCode(RecipeCode, Protocol):
    def synthesize(self, model: Any, request: SynthesizeSettings) -> "Audio": ...


@dataclass(frozen=True)
class AudioRecipe(Recipe):
    """A recipe whose model `megatrain synthesize` can run."""

    synthesize_flags: tuple[str, ...]  # those of `megatrain synthesize` that it uses

    def code(self) -> AudioRecipeCode:
        return cast(AudioRecipeCode, super().code())

    def training_defaults(self, preset: str) -> dict[str, Any]:
        every = 1 if preset == "paper" else 10  # epochs, which are short in a small set of clips
        return {"eval_epoch": every, "save_epoch": every, **super().training_defaults(preset)}
