"""The VQ-VAE's losses, dataset and reconstructions."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatrain.contracts import Audio, Gathered, Image, Metric, Phase, Task, Term
from megatrain.errors import InputError
from megatrain.recipes.audio.clips import Recordings, find_clips, random_cut, read_audio
from megatrain.recipes.audio.config import SynthesizeSettings
from megatrain.recipes.audio.spectra import Spectra, side_by_side
from megatrain.recipes.parts import RecipeParts, shuffled_splits
from megatrain.recipes.vqvae.config import VqVaeSettings
from megatrain.recipes.vqvae.model import VqVae

_RESOLUTIONS_MS = (16, 8, 3)
_SAMPLE_SECONDS = 5


class RandomCrops:
    def __init__(self, recordings: Recordings, length: int) -> None:
        self._recordings, self._length = recordings, length

    def __len__(self) -> int:
        return len(self._recordings)

    def __getitem__(self, index: int) -> Tensor:
        return random_cut(self._recordings[index], self._length) * (0.5 + 0.5 * torch.rand(()))


class VqVaeTask(Task):
    def __init__(self, settings: VqVaeSettings, example: Tensor) -> None:
        self._settings = settings
        self._example = example[: _SAMPLE_SECONDS * settings.sample_rate]
        self._resolutions = [Spectra.every(each, settings.sample_rate) for each in _RESOLUTIONS_MS]

    def phases(self, model: nn.Module) -> Sequence[Phase]:
        weights = {"spectral": self._settings.spectral_weight, "commitment": self._settings.commitment_weight}
        return [Phase("model", model, None, self._losses, weights, after_step=_update_codebooks)]

    def samples(self, model: nn.Module, context: Any) -> Mapping[str, Audio | Image]:
        assert isinstance(model, VqVae)
        example = self._example.to(context.device)
        outputs = {f"level{n}": level(example[None]).output[0, : len(example)] for n, level in enumerate(model.levels)}
        return side_by_side({"input": example} | outputs, self._resolutions[1])

    def _losses(self, model: nn.Module, waveforms: Tensor) -> Mapping[str, Term]:
        """Return the losses, each summed over the levels."""
        assert isinstance(model, VqVae)
        results = [level(waveforms) for level in model.levels]
        outputs = torch.stack([each.output for each in results])
        terms: dict[str, Term] = {
            "reconstruction": (outputs - waveforms).square().mean((1, 2)).sum(),
            "spectral": torch.stack([_spectral_loss(each, outputs, waveforms) for each in self._resolutions]).mean(),
            "commitment": torch.stack([F.mse_loss(each.latents, each.quantised) for each in results]).sum(),
        }
        for number, result in enumerate(results):
            statistics = model.level(number).codebook.statistics()
            terms |= {f"level{number}_{name}": Metric(value, 1) for name, value in statistics.items()}
            if model.training:
                terms[str(number)] = Gathered(result.latents.flatten(0, 1))
        return terms


def _spectral_loss(spectra: Spectra, outputs: Tensor, waveforms: Tensor) -> Tensor:
    """Return the magnitudes' relative error, for the loud parts, plus their logarithms' error, for the quiet ones."""
    ours, theirs = spectra.magnitudes(outputs), spectra.magnitudes(waveforms)
    error, size = (torch.linalg.vector_norm(each, dim=(-2, -1)) for each in (ours - theirs, theirs))
    logarithms = (spectra.log_magnitudes(ours) - spectra.log_magnitudes(theirs)).abs().mean((-2, -1))
    return (error / (size + 0.01) + logarithms).mean(1).sum()


def _update_codebooks(model: nn.Module, latents: Mapping[str, Tensor]) -> None:
    assert isinstance(model, VqVae)
    for number, rows in latents.items():
        model.level(int(number)).codebook.update(rows)


def prepare(settings: VqVaeSettings, path: str, split: str) -> RecipeParts:
    hops = list(settings.hops)
    if hops != sorted(set(hops)) or any(hop & (hop - 1) for hop in hops):
        raise InputError(f"--hops {' '.join(map(str, hops))} must be rising powers of 2, such as 32 128")
    recordings = Recordings(find_clips(path), settings.sample_rate)
    splits = shuffled_splits(len(recordings), split, path)
    length = max(1, round(settings.clip_seconds * settings.sample_rate / hops[-1])) * hops[-1]
    task = VqVaeTask(settings, recordings[(splits[1] or splits[0])[0]])
    crops = RandomCrops(recordings, length)
    return RecipeParts(partial(VqVae, settings), task, crops, splits, recordings.fingerprint + split)


def restore(settings: VqVaeSettings, facts: Mapping[str, Any]) -> VqVae:
    return VqVae(settings)


def synthesize(model: VqVae, request: SynthesizeSettings) -> Audio:
    if request.input is None or (request.level or 0) >= len(model.levels):
        raise InputError(f"a VQ-VAE reconstructs a clip; give --input FILE, and a --level below {len(model.levels)}")
    rate = model.settings.sample_rate
    level = model.level(request.level or 0)
    waveform = read_audio(request.input, rate).to(level.codebook.codes.device)
    return Audio(level.decode(level.encode(waveform[None]))[0, : len(waveform)], rate)
