"""A separate autoencoder of dilated convolutions for each level, around a codebook.

Shapes: B clips, T samples, C codes in a clip, D features in a code, K codes in the book.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatrain.recipes.vqvae.config import VqVaeSettings
from megatrain.utils.seeds import derive_seed

_LEAST_SHARE = 0.05  # of an even share of the batch. A code that is used less is restarted
_GAIN = 8  # brings speech to about unit variance


class Codebook(nn.Module):
    """A codebook in which each code is the moving average of the latents that chose it."""

    def __init__(self, settings: VqVaeSettings) -> None:
        super().__init__()
        self.decay = settings.codebook_decay
        self.codes = nn.Buffer(torch.zeros(settings.codebook_size, settings.code_size))
        self.shares = nn.Buffer(torch.zeros(settings.codebook_size))
        self.updates = nn.Buffer(torch.zeros((), dtype=torch.int64))

    def nearest(self, latents: Tensor) -> Tensor:
        with torch.autocast(latents.device.type, enabled=False):
            return (self.codes.square().sum(1) - 2 * latents.float() @ self.codes.T).argmin(-1)

    def update(self, latents: Tensor) -> None:
        """Update from the global batch's latents. Unused codes, which at first means all, restart at random latents."""
        chosen = self.nearest(latents)
        size = len(self.codes)
        shares = chosen.bincount(minlength=size) / len(latents) * (1 - self.decay)
        sums = torch.zeros_like(self.codes).index_put_((chosen,), latents, accumulate=True)
        sums = sums / len(latents) * (1 - self.decay)
        past = self.shares * self.decay
        self.shares.copy_(past + shares)
        self.codes.copy_((past[:, None] * self.codes + sums) / self.shares[:, None].clamp(min=1e-12))

        is_dead = (self.shares < _LEAST_SHARE / size) | (self.updates == 0)
        rng = torch.Generator().manual_seed(derive_seed("restart", int(self.updates.add_(1))))
        rows = torch.randint(len(latents), (size,), generator=rng).to(latents.device)
        self.codes[is_dead] = latents[rows][is_dead]
        self.shares[is_dead] = 2 * _LEAST_SHARE / size

    def statistics(self) -> dict[str, Tensor]:
        """Return the entropy in bits, and the share of the codes that have stayed in use since they were restarted."""
        shares = F.normalize(self.shares, p=1, dim=0)
        entropy = torch.special.entr(shares).sum() / torch.tensor(2.0).log()
        return {"entropy": entropy, "usage": (self.shares > 2 * _LEAST_SHARE / len(shares)).float().mean()}


class _Residual(nn.Module):
    def __init__(self, width: int, dilation: int) -> None:
        super().__init__()
        self.dilated = nn.Conv1d(width, width, 3, padding=dilation, dilation=dilation)
        self.out = nn.Conv1d(width, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.out(F.relu(self.dilated(F.relu(x))))


@dataclass(frozen=True)
class LevelOutput:
    """The outputs of one level for a batch."""

    latents: Tensor  # (B, C, D)
    quantised: Tensor
    output: Tensor  # (B, T)


class Level(nn.Module):
    """The autoencoder of one level, which has a code for every `hop` samples."""

    def __init__(self, settings: VqVaeSettings, hop: int) -> None:
        super().__init__()
        width, self.hop, strides = settings.channels, hop, []
        while hop > 1:
            strides.append(min(hop, settings.largest_stride))
            hop //= strides[-1]
        down: list[nn.Module] = []
        up: list[nn.Module] = []
        for place, stride in enumerate(strides):
            outer = width if place else 1
            shape = (2 * stride, stride, stride // 2)
            down += [nn.Conv1d(outer, width, *shape), *(_Residual(width, 3**n) for n in range(settings.depth))]
            up += [nn.ConvTranspose1d(width, outer, *shape), *(_Residual(width, 3**n) for n in range(settings.depth))]
        self.encoder = nn.Sequential(*down, nn.Conv1d(width, settings.code_size, 3, padding=1))
        self.codebook = Codebook(settings)
        self.decoder = nn.Sequential(nn.Conv1d(settings.code_size, width, 3, padding=1), *reversed(up))
        for layer in (each for each in self.modules() if isinstance(each, nn.Conv1d | nn.ConvTranspose1d)):
            nn.init.zeros_(layer.get_parameter("bias"))  # or the biases would drown a signal this quiet

    def forward(self, waveforms: Tensor) -> LevelOutput:
        latents = self._latents(waveforms)
        quantised = self.codebook.codes[self.codebook.nearest(latents)]
        return LevelOutput(latents, quantised, self._waveforms(latents + (quantised - latents).detach()))

    def encode(self, waveforms: Tensor) -> Tensor:
        return self.codebook.nearest(self._latents(waveforms))

    def decode(self, codes: Tensor) -> Tensor:
        return self._waveforms(self.codebook.codes[codes])

    def _latents(self, waveforms: Tensor) -> Tensor:
        return self.encoder(_GAIN * F.pad(waveforms, (0, -waveforms.shape[1] % self.hop))[:, None]).mT.float()

    def _waveforms(self, quantised: Tensor) -> Tensor:
        return self.decoder(quantised.mT)[:, 0].float() / _GAIN


class VqVae(nn.Module):
    def __init__(self, settings: VqVaeSettings) -> None:
        super().__init__()
        self.settings = settings
        self.levels = nn.ModuleList(Level(settings, hop) for hop in settings.hops)

    def level(self, number: int) -> Level:
        level = self.levels[number]
        assert isinstance(level, Level)
        return level
