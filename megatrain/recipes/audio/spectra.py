"""Spectral features of waveforms (..., samples), as (..., bins, frames). They are computed in fp32."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from megatrain.contracts import Audio, Image
from megatrain.monitor.media import heat_map

_FLOOR = 1e-4  # a full-scale sine has a magnitude of 0.5
_CEPSTRA = 13
_MOMENTUM = 0.99  # of fast Griffin-Lim (Perraudin and others, 2013)


@dataclass(frozen=True)
class Spectra:
    """An STFT with windows of four hops. It pads with silence, so padding a waveform changes no frame."""

    sample_rate: int
    hop: int
    bands: int = 40

    @classmethod
    def every(cls, milliseconds: float, sample_rate: int, bands: int = 40) -> "Spectra":
        return cls(sample_rate, max(1, round(milliseconds * sample_rate / 1000)), bands)

    def frames(self, samples: Tensor) -> Tensor:
        return samples // self.hop + 1

    def magnitudes(self, waveforms: Tensor) -> Tensor:
        parts = self._transform(waveforms.float().reshape(-1, waveforms.shape[-1]))
        powers = torch.view_as_real(parts).square().sum(-1) + 1e-14  # at 0, a root has no gradient
        return powers.sqrt().view(*waveforms.shape[:-1], *parts.shape[1:])

    def log_magnitudes(self, magnitudes: Tensor) -> Tensor:
        return (magnitudes + _FLOOR).log()

    def log_mel(self, waveforms: Tensor) -> Tensor:
        with torch.autocast(waveforms.device.type, enabled=False):
            return self.log_magnitudes(_filters(self, waveforms.device) @ self.magnitudes(waveforms))

    def invert(self, log_mel: Tensor, iterations: int = 60) -> Tensor:
        """Return a waveform with about this log-mel spectrogram, by the Griffin-Lim algorithm."""
        mel = (log_mel.float().clamp(max=0).exp() - _FLOOR).clamp(min=0)
        magnitudes = (_filters(self, mel.device).pinverse() @ mel).clamp(min=0)
        window = self._window(mel.device)
        length = max(1, (mel.shape[-1] - 1) * self.hop)
        estimate = torch.polar(magnitudes, math.tau * torch.rand_like(magnitudes))
        previous = torch.zeros_like(estimate)
        for _ in range(iterations):
            current = self._transform(torch.istft(estimate, len(window), self.hop, window=window, length=length))
            estimate = magnitudes * (current + _MOMENTUM * (current - previous)).sgn()
            previous = current
        return torch.istft(estimate, len(window), self.hop, window=window, length=length)

    def _transform(self, waveforms: Tensor) -> Tensor:
        window = self._window(waveforms.device)
        return torch.stft(waveforms, len(window), self.hop, window=window, pad_mode="constant", return_complex=True)

    def _window(self, device: torch.device) -> Tensor:
        return torch.hann_window(4 * self.hop, device=device) / (2 * self.hop)


def cepstra(log_mel: Tensor) -> Tensor:
    """Return the mel-cepstral coefficients, without the 0th, which is the loudness."""
    bands = log_mel.shape[-2]
    orders, places = (torch.arange(count, device=log_mel.device) for count in (_CEPSTRA, bands))
    with torch.autocast(log_mel.device.type, enabled=False):
        return torch.cos(math.pi * (orders[:, None] + 1) * (places + 0.5) / bands) / bands @ log_mel


def cepstral_distortion(log_mel: Tensor, other: Tensor) -> Tensor:
    """Return each frame's mel-cepstral distortion, in dB (Kubichek, 1993)."""
    return 10 / math.log(10) * math.sqrt(2) * torch.linalg.vector_norm(cepstra(log_mel - other), dim=-2)


@cache
def _filters(spectra: Spectra, device: torch.device) -> Tensor:
    """Return the mel filter bank: evenly spaced triangles, each of which averages its bins."""
    top = spectra.sample_rate / 2
    edges = 700 * (torch.linspace(0, math.log1p(top / 700), spectra.bands + 2).exp() - 1)
    bins = torch.linspace(0, top, 2 * spectra.hop + 1)
    low, middle, high = edges[:-2, None], edges[1:-1, None], edges[2:, None]
    triangles = torch.minimum((bins - low) / (middle - low), (high - bins) / (high - middle)).clamp(min=0)
    return (triangles / triangles.sum(1, keepdim=True).clamp(min=1e-6)).to(device)


def side_by_side(waveforms: Mapping[str, Tensor], spectra: Spectra) -> dict[str, Audio | Image]:
    """Return the waveforms as samples to hear, with one picture of all their spectrograms."""
    picture = heat_map(spectra.log_mel(torch.cat(list(waveforms.values()))))
    return {"spectrograms": picture, **{name: Audio(each, spectra.sample_rate) for name, each in waveforms.items()}}
