"""Makes a source for a target: by warping another recording's time to fit it, or by perturbing its voice."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megatrain.recipes.audio.spectra import Spectra, cepstra

_GRAIN_MS = 12  # half of what is moved at a time; it also bounds the search for a seamless place
_LARGEST_SHIFT = 1.3


def warped(source: Tensor, target: Tensor, rate: int) -> Tensor:
    spectra = Spectra.every(_GRAIN_MS, rate)
    ours, theirs = (_features(spectra.log_mel(each)) for each in (source, target))
    return _rearranged(source, warping_path(torch.cdist(theirs, ours).double().numpy()) * spectra.hop, spectra.hop)[
        : len(target)
    ]


def perturbed(target: Tensor, rate: int) -> Tensor:
    """Pitch and formants move by one factor of up to 1.3 either way, and a smooth filter of about 6 dB colours it."""
    factor = _LARGEST_SHIFT ** (2 * torch.rand(()).item() - 1)
    hop = Spectra.every(_GRAIN_MS, rate).hop
    size = len(target)
    spectrum = torch.fft.rfft(target)
    gains = F.interpolate(0.7 * torch.randn(1, 1, 6), len(spectrum), mode="linear", align_corners=True)[0, 0].exp()
    shifted = torch.fft.irfft(spectrum * gains, max(2, round(size / factor)))
    source = _rearranged(shifted, np.arange(size // hop + 1) * hop / factor, hop)[:size]
    return source * target.abs().max() / source.abs().max().clamp(min=1e-6)


def warping_path(costs: np.ndarray) -> np.ndarray:
    """For each row, the mean column of the cheapest path from corner to corner that never goes back."""
    totals = np.full((len(costs) + 1, costs.shape[1] + 1), math.inf)
    totals[0, 0] = 0
    for row, own in enumerate(costs, 1):
        # Arrive from the row above, and then go along this one.
        along = own.cumsum()
        totals[row, 1:] = along + np.minimum.accumulate(
            np.minimum(totals[row - 1, :-1], totals[row - 1, 1:]) + own - along
        )
    (row, column), sums, counts = costs.shape, np.zeros(len(costs)), np.zeros(len(costs))
    while row:
        sums[row - 1], counts[row - 1] = sums[row - 1] + column - 1, counts[row - 1] + 1
        row, column = min(
            [(row - 1, column - 1), (row - 1, column), (row, column - 1)], key=lambda place: totals[place]
        )
    return sums / counts


def _features(log_mel: Tensor) -> Tensor:
    """Less their mean, which is mostly the speaker's and the microphone's."""
    features = torch.cat([0.5 * log_mel.mean(0, keepdim=True), cepstra(log_mel)]).T
    return features - features.mean(0)


def _rearranged(waveform: Tensor, centres: np.ndarray, hop: int) -> Tensor:
    """Overlaps grains from near these places, each where it best continues the last (Verhelst and Roelands, 1993)."""
    signal, window = np.pad(waveform.numpy(), 4 * hop), torch.hann_window(2 * hop).numpy()
    output, start = np.zeros((len(centres) + 2) * hop, np.float32), None
    for place, centre in enumerate(centres):
        nominal = min(round(centre), len(waveform)) + 3 * hop
        if start is not None:
            near = signal[nominal - hop // 2 : nominal + hop // 2 + 2 * hop]
            nominal += int(np.correlate(near, signal[start + hop : start + 3 * hop]).argmax()) - hop // 2
        start = nominal
        output[place * hop : (place + 2) * hop] += window * signal[start : start + 2 * hop]
    return torch.from_numpy(output[hop:])
