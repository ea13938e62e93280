"""Pairs each target clip with a source: a given clip, one that is time-warped to fit, or a perturbed copy."""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megatrain.errors import InputError, suggestion
from megatrain.recipes.audio.clips import Clip, Recordings, find_clips, random_cut
from megatrain.recipes.audio.spectra import Spectra, cepstra
from megatrain.recipes.voice_conversion.config import VoiceConversionSettings

_KEPT_PAIRS = 4096

_GRAIN_MS = 12  # half of what is moved at a time; it also bounds the search for a seamless place
_LARGEST_SHIFT = 1.3


class Pairs:
    """A dataset of whole pairs, for evaluation. A target with no source gets a perturbed copy of itself."""

    def __init__(self, path: str, settings: VoiceConversionSettings) -> None:
        clips = find_clips(path)
        speaker = settings.target_speaker
        without_sources = [(None, number) for number in range(len(clips))]
        self.numbers = _by_text(clips, speaker, path) if speaker else _by_name(clips) or without_sources
        self.recordings = Recordings(clips, settings.sample_rate)
        self._is_warped = settings.align or bool(speaker)
        self._given = lru_cache(_KEPT_PAIRS)(self._fitted)

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        source, target = self.numbers[index]
        waveform = self.recordings[target]
        made = perturbed(waveform, self.recordings.rate) if source is None else self._given(source, target)
        return {"source": made, "target": waveform, "length": torch.tensor(len(waveform))}

    def _fitted(self, source: int, target: int) -> Tensor:
        ours, theirs = self.recordings[source], self.recordings[target]
        return (
            warped(ours, theirs, self.recordings.rate) if self._is_warped else F.pad(ours, (0, len(theirs) - len(ours)))
        )


class Excerpts:
    """A dataset of random crops of the pairs, each with the indices of the slice that the discriminators see."""

    def __init__(self, pairs: Pairs, settings: VoiceConversionSettings) -> None:
        self._pairs = pairs
        self._length = max(1, round(settings.clip_seconds * settings.sample_rate))
        self._slice = min(self._length, max(1, round(settings.slice_seconds * settings.sample_rate)))

    def __len__(self) -> int:
        return len(self._pairs)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        pair = self._pairs[index]
        source, target = random_cut(torch.stack([pair["source"], pair["target"]]), self._length)
        places = random_cut(torch.arange(self._length), self._slice)
        return {"source": source, "target": target, "length": torch.tensor(self._length), "slice": places}


def _by_name(clips: Sequence[Clip]) -> list[tuple[int | None, int]]:
    """Pair source/NAME with target/NAME, or NAME_original with NAME_converted. Return none if no clip is so named."""
    sides: defaultdict[tuple[str, ...], dict[str, int]] = defaultdict(dict)
    for number, clip in enumerate(clips):
        parts = clip.path.with_suffix("").parts
        stem, _, ending = clip.path.stem.rpartition("_")
        if side := next((label for label in clip.labels if label in ("source", "target")), None):
            sides[tuple(part for part in parts if part not in ("source", "target"))][side] = number
        elif ending in ("original", "converted"):
            sides[(*parts[:-1], stem)]["source" if ending == "original" else "target"] = number
    paired = {number for pair in sides.values() if len(pair) == 2 for number in pair.values()}
    if sides and len(paired) < len(clips):
        lone = next(clip for number, clip in enumerate(clips) if number not in paired)
        raise InputError(f"{lone.path} has no partner, and other clips are named as pairs; add it, or remove this one")
    return [(pair["source"], pair["target"]) for pair in sides.values()]


def _by_text(clips: Sequence[Clip], speaker: str, path: str) -> list[tuple[int | None, int]]:
    """Pair the other speakers' clips with the target speaker's clips of the same text, in rotation."""
    targets: defaultdict[str, list[int]] = defaultdict(list)
    for number, clip in enumerate(clips):
        if clip.speaker == speaker and clip.text:
            targets[clip.text].append(number)
    sources = [
        (number, targets[clip.text])
        for number, clip in enumerate(clips)
        if clip.speaker != speaker and targets[clip.text]
    ]
    if not sources:
        hint = suggestion(speaker, {clip.speaker for clip in clips} - {speaker}) or "; check --target-speaker"
        raise InputError(f"{path} has no clips of {speaker} and of another speaker with the same transcript{hint}")
    return [(number, own[turn % len(own)]) for turn, (number, own) in enumerate(sources)]


def warped(source: Tensor, target: Tensor, rate: int) -> Tensor:
    spectra = Spectra.every(_GRAIN_MS, rate)
    ours, theirs = (_features(spectra.log_mel(each)) for each in (source, target))
    path = warping_path(torch.cdist(theirs, ours).double().numpy())
    return _rearranged(source, path * spectra.hop, spectra.hop)[: len(target)]


def perturbed(target: Tensor, rate: int) -> Tensor:
    """Shift pitch and formants by a random factor of up to 1.3 either way, and apply a smooth filter of about 6 dB."""
    factor = _LARGEST_SHIFT ** (2 * torch.rand(()).item() - 1)
    hop = Spectra.every(_GRAIN_MS, rate).hop
    size = len(target)
    spectrum = torch.fft.rfft(target)
    gains = F.interpolate(0.7 * torch.randn(1, 1, 6), len(spectrum), mode="linear", align_corners=True)[0, 0].exp()
    shifted = torch.fft.irfft(spectrum * gains, max(2, round(size / factor)))
    source = _rearranged(shifted, np.arange(size // hop + 1) * hop / factor, hop)[:size]
    return source * target.abs().max() / source.abs().max().clamp(min=1e-6)


def warping_path(costs: np.ndarray) -> np.ndarray:
    """Run dynamic time warping, and return the mean column of the cheapest path in each row."""
    totals = np.full((len(costs) + 1, costs.shape[1] + 1), math.inf)
    totals[0, 0] = 0
    for row, own in enumerate(costs, 1):
        # Arrive from the row above, and then go along this one.
        along = own.cumsum()
        from_above = np.minimum(totals[row - 1, :-1], totals[row - 1, 1:]) + own
        totals[row, 1:] = along + np.minimum.accumulate(from_above - along)
    row, column = costs.shape
    sums = np.zeros(len(costs))
    counts = np.zeros(len(costs))
    while row:
        sums[row - 1], counts[row - 1] = sums[row - 1] + column - 1, counts[row - 1] + 1
        ways_back = [(row - 1, column - 1), (row - 1, column), (row, column - 1)]
        row, column = min(ways_back, key=lambda place: totals[place])
    return sums / counts


def _features(log_mel: Tensor) -> Tensor:
    """Return cepstral features minus their mean, which mostly reflects the speaker and the microphone."""
    features = torch.cat([0.5 * log_mel.mean(0, keepdim=True), cepstra(log_mel)]).T
    return features - features.mean(0)


def _rearranged(waveform: Tensor, centres: np.ndarray, hop: int) -> Tensor:
    """Overlap-add grains from near `centres`, each where it best continues the last (Verhelst and Roelands, 1993)."""
    signal = np.pad(waveform.numpy(), 4 * hop)
    window = torch.hann_window(2 * hop).numpy()
    output = np.zeros((len(centres) + 2) * hop, np.float32)
    start = None
    for place, centre in enumerate(centres):
        nominal = min(round(centre), len(waveform)) + 3 * hop
        if start is not None:
            near = signal[nominal - hop // 2 : nominal + hop // 2 + 2 * hop]
            nominal += int(np.correlate(near, signal[start + hop : start + 3 * hop]).argmax()) - hop // 2
        start = nominal
        output[place * hop : (place + 2) * hop] += window * signal[start : start + 2 * hop]
    return torch.from_numpy(output[hop:])
