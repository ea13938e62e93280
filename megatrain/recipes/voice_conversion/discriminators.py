"""HiFi-GAN's discriminators (Kong and others, 2020). Each gives its layers' outputs, and last its verdict."""

from collections.abc import Sequence
from itertools import pairwise
from typing import cast

import torch.nn.functional as F
from torch import Tensor, nn

from megatrain.recipes.voice_conversion.config import VoiceConversionSettings


class _Judge(nn.Module):
    """It sees every `period`-th sample as a signal of its own, after averaging over `scale` samples."""

    def __init__(self, layers: Sequence[nn.Conv1d], period: int, scale: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList([*layers, nn.Conv1d(layers[-1].out_channels, 1, 3)])
        self._period, self._scale = period, scale

    def forward(self, waveforms: Tensor) -> list[Tensor]:
        x = F.avg_pool1d(waveforms, self._scale, ceil_mode=True)
        x = F.pad(x, (0, -x.shape[1] % self._period)).unflatten(1, (-1, self._period)).mT.flatten(0, 1)[:, None]
        outputs: list[Tensor] = []
        for layer in self.layers:
            # Not the layer's own padding: in bf16, oneDNN leaves garbage in the gradient of a tap that meets only that.
            reach = cast(nn.Conv1d, layer).kernel_size[0] // 2
            x = layer(F.pad(F.leaky_relu(x, 0.1) if outputs else x, (reach, reach)))
            outputs.append(x.reshape(len(waveforms), -1))
        return outputs


def _by_period(width: int) -> list[nn.Conv1d]:
    widths = pairwise([1, width, 4 * width, 16 * width, 32 * width, 32 * width])
    return [nn.Conv1d(*pair, 5, stride) for pair, stride in zip(widths, [3, 3, 3, 3, 1], strict=True)]


def _by_scale(width: int) -> list[nn.Conv1d]:
    widths = pairwise([4 * width, 4 * width, 8 * width, 16 * width, 32 * width, 32 * width])
    grouped = [nn.Conv1d(*pair, 41, stride, groups=4) for pair, stride in zip(widths, [2, 2, 4, 4, 1], strict=True)]
    return [nn.Conv1d(1, 4 * width, 15), *grouped, nn.Conv1d(32 * width, 32 * width, 5)]


class Discriminators(nn.Module):
    def __init__(self, settings: VoiceConversionSettings) -> None:
        super().__init__()
        width, scales = settings.discriminator_channels, [1, 2, 4] if settings.discriminator == "hifigan" else []
        self.judges = nn.ModuleList(_Judge(_by_period(width), period, 1) for period in settings.periods)
        self.judges.extend(_Judge(_by_scale(width), 1, scale) for scale in scales)

    def forward(self, waveforms: Tensor) -> list[list[Tensor]]:
        return [judge(waveforms) for judge in self.judges]
