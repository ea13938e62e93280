"""Voice conversion's two training phases, its scores and its synthesis."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatrain.contracts import Audio, Batch, Image, Loss, Metric, Phase, Task, Term
from megatrain.data.samples import InOrder
from megatrain.errors import InputError
from megatrain.recipes.audio.clips import read_audio
from megatrain.recipes.audio.config import SynthesizeSettings
from megatrain.recipes.audio.spectra import Spectra, cepstral_distortion, side_by_side
from megatrain.recipes.parts import RecipeParts, padded, shuffled_splits
from megatrain.recipes.voice_conversion.config import VoiceConversionSettings
from megatrain.recipes.voice_conversion.data import Excerpts, Pairs
from megatrain.recipes.voice_conversion.model import Discriminators, Generator, SpeechFeatures

_HOP_MS = 8


class Converter(nn.Module):
    def __init__(self, settings: VoiceConversionSettings) -> None:
        super().__init__()
        self.settings = settings
        self.generator = Generator(settings)
        self.discriminators = Discriminators(settings)


class VoiceConversionTask(Task):
    """The two GAN phases. The generator runs once, in the discriminators' phase. Validation has no adversarial term."""

    def __init__(self, settings: VoiceConversionSettings, example: Mapping[str, Tensor]) -> None:
        self._settings = settings
        self._example = example
        self._spectra = Spectra.every(_HOP_MS, settings.sample_rate)
        self._speech = SpeechFeatures(settings.speech_model, settings.sample_rate) if settings.speech_model else None

    def phases(self, model: nn.Module) -> Sequence[Phase]:
        assert isinstance(model, Converter)
        settings = self._settings
        weights = {"mel": settings.mel_weight, "features": settings.feature_weight}
        weights |= {"speech": settings.speech_weight} if self._speech else {}
        return [
            Phase("discriminator", model.discriminators, None, partial(self._discriminator_losses, model)),
            Phase("generator", model.generator, None, partial(self._generator_losses, model), weights),
        ]

    def samples(self, model: nn.Module, context: Any) -> Mapping[str, Audio | Image]:
        assert isinstance(model, Converter)
        source, target = (self._example[name].to(context.device) for name in ("source", "target"))
        waveforms = {"source": source, "converted": model.generator(source[None])[0], "target": target}
        return side_by_side(waveforms, self._spectra)

    def _discriminator_losses(self, model: Converter, discriminators: nn.Module, batch: Batch) -> Mapping[str, Term]:
        if not discriminators.training:
            return {}
        batch["converted"] = model.generator(batch["source"]).float()
        slices = _slices(batch, batch["converted"].detach())
        verdicts = [outputs[-1].float().chunk(2) for outputs in discriminators(slices)]
        errors = [(1 - real).square().mean() + fake.square().mean() for real, fake in verdicts]
        return {"adversarial": torch.stack(errors).sum()}

    def _generator_losses(self, model: Converter, generator: nn.Module, batch: Batch) -> Mapping[str, Term]:
        if not generator.training:
            return self._scores(generator(batch["source"]).float(), batch)
        converted = batch["converted"]
        slices = _slices(batch, converted)
        layer_outputs = [[each.float().chunk(2) for each in outputs] for outputs in model.discriminators(slices)]
        return {
            "mel": F.l1_loss(self._spectra.log_mel(converted), self._spectra.log_mel(batch["target"])),
            "adversarial": torch.stack([(1 - outputs[-1][1]).square().mean() for outputs in layer_outputs]).sum(),
            "features": torch.stack(
                [F.l1_loss(fake, real.detach()) for outputs in layer_outputs for real, fake in outputs]
            ).sum(),
            **({"speech": self._speech.loss(converted, batch["target"])} if self._speech else {}),
        }

    def _scores(self, converted: Tensor, batch: Batch) -> Mapping[str, Term]:
        """Return the validation scores, over every frame of whole clips."""
        converted = converted * (torch.arange(converted.shape[1], device=converted.device) < batch["length"][:, None])
        ours, source, target = (self._spectra.log_mel(each) for each in (converted, batch["source"], batch["target"]))
        is_frame = torch.arange(ours.shape[-1], device=ours.device) < self._spectra.frames(batch["length"])[:, None]
        error = (ours - target).abs().mean(1)[is_frame].sum()
        frames = is_frame.sum()
        distortions = {"mcd": ours, "source_mcd": source}
        scores = {name: cepstral_distortion(each, target)[is_frame].sum() for name, each in distortions.items()}
        metrics = {name: Metric(total, frames) for name, total in {"mel_loss": error, **scores}.items()}
        return {"mel": Loss(error, frames), **metrics}


def _slices(batch: Batch, converted: Tensor) -> Tensor:
    """Return the slices for the discriminators: the targets', followed by the conversions'."""
    return torch.cat([each.gather(1, batch["slice"]) for each in (batch["target"], converted)])


def prepare(settings: VoiceConversionSettings, path: str, split: str) -> RecipeParts:
    if settings.channels % 4:
        raise InputError(f"--channels {settings.channels} must be a multiple of 4, for the attention's heads")
    if settings.speech_weight != VoiceConversionSettings.speech_weight and not settings.speech_model:
        raise InputError("--speech-weight has no loss to weigh; give --speech-model too")
    pairs = Pairs(path, settings)
    if settings.align and any(source is None for source, _ in pairs.numbers):
        raise InputError(f"--align has no pairs to warp in {path}; put them in source/ and target/, or leave it out")
    targets = sorted({target for _, target in pairs.numbers})  # they are split, so that none is in two splits
    chosen = [{targets[place] for place in own} for own in shuffled_splits(len(targets), split, path)]
    splits = [[index for index, (_, target) in enumerate(pairs.numbers) if target in own] for own in chosen]
    return RecipeParts(
        model=partial(Converter, settings),
        task=VoiceConversionTask(settings, InOrder(pairs).sample((splits[1] or splits[0])[0])),
        examples=Excerpts(pairs, settings),
        splits=splits,
        fingerprint=pairs.recordings.fingerprint + split,
        held_out=pairs,
        collate=padded,
        read_further=partial(Pairs, settings=settings),
    )


def restore(settings: VoiceConversionSettings, facts: Mapping[str, Any]) -> Converter:
    return Converter(settings)


def synthesize(model: Converter, request: SynthesizeSettings) -> Audio:
    if request.input is None:
        raise InputError("voice conversion needs a clip to convert; give --input FILE")
    rate = model.settings.sample_rate
    source = read_audio(request.input, rate).to(next(model.parameters()).device)
    if request.chunk_ms is None:
        return Audio(model.generator(source[None])[0], rate)
    chunks = source.split(max(1, round(request.chunk_ms * rate / 1000)))
    return Audio(torch.cat(list(model.generator.stream(chunks))), rate)
