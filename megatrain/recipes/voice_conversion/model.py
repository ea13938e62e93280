"""The causal generator, HiFi-GAN's discriminators (Kong and others, 2020) and the frozen speech model.

The generator encodes frames of the waveform, masks them according to what came before, and decodes them. Every layer
takes its past from a `History`, so a stream and a whole clip are the same computation.
Shapes: B clips, T frames, W channels.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatrain.errors import InputError, import_hf
from megatrain.recipes.voice_conversion.config import VoiceConversionSettings

_HEADS = 4
_ATTENDED_FRAMES = 13
_BASIS_RATE = 0.01  # how far the bases move from Fourier's, for a step of the other weights

_RATE = 16_000
_LEAST_SAMPLES = 400  # one frame of wav2vec 2.0


class History:
    """A cache of the last frames that each layer saw. It starts as zeros."""

    def __init__(self) -> None:
        self._frames: dict[nn.Module, Tensor] = {}

    def before(self, layer: nn.Module, x: Tensor, count: int) -> Tensor:
        """Return `x` (B, T, W) with the layer's `count` earlier frames in front."""
        both = torch.cat([self._frames[layer], x], dim=1) if layer in self._frames else F.pad(x, (0, 0, count, 0))
        self._frames[layer] = both[:, -count:]
        return both


class _Basis(nn.Module):
    """A learnt linear map of each two neighbouring frames, initialised to `start`."""

    def __init__(self, start: Tensor) -> None:
        super().__init__()
        self.start = nn.Buffer(start, persistent=False)
        self.change = nn.Parameter(torch.zeros_like(start))

    def forward(self, x: Tensor, history: History) -> Tensor:
        both = history.before(self, x, 1)
        return torch.cat([both[:, :-1], both[:, 1:]], dim=-1) @ (self.start + _BASIS_RATE * self.change).to(x.dtype)


class _DilatedBlock(nn.Module):
    def __init__(self, width: int, dilation: int) -> None:
        super().__init__()
        self.dilation = dilation
        self.norm = nn.LayerNorm(width)
        self.taps, self.out = nn.Linear(3 * width, width), nn.Linear(width, width)

    def forward(self, x: Tensor, history: History) -> Tensor:
        both = history.before(self, self.norm(x), 2 * self.dilation)
        length = x.shape[1]
        taps = [both[:, start : start + length] for start in (0, self.dilation, 2 * self.dilation)]
        return x + self.out(F.gelu(self.taps(torch.cat(taps, dim=-1))))


class _RecentAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.distances = nn.Parameter(torch.zeros(_HEADS, _ATTENDED_FRAMES))

    def forward(self, x: Tensor, history: History) -> Tensor:
        queries, rest = self.qkv(self.norm(x)).tensor_split([x.shape[-1]], dim=-1)
        recent = history.before(self, rest, _ATTENDED_FRAMES - 1).unfold(1, _ATTENDED_FRAMES, 1)
        keys, values = recent.unflatten(2, (2, _HEADS, -1)).unbind(2)  # (B, T, heads, features, frames)
        scores = (queries.unflatten(-1, (_HEADS, -1, 1)) * keys).sum(-2) / math.sqrt(keys.shape[-2]) + self.distances
        return x + self.out((scores.softmax(-1)[..., None, :] * values).sum(-1).flatten(2))


class Generator(nn.Module):
    """The causal voice converter, initialised to the identity."""

    def __init__(self, settings: VoiceConversionSettings) -> None:
        super().__init__()
        self.hop = settings.hop
        width = settings.channels
        bins = settings.hop + 1
        window = torch.hann_window(2 * self.hop).sqrt()
        forwards = torch.view_as_real(torch.fft.rfft(window.diag(), norm="ortho")).flatten(1)
        units = torch.view_as_complex(torch.eye(2 * bins).view(-1, bins, 2))
        first_half, second_half = (torch.fft.irfft(units, norm="ortho") * window).chunk(2, dim=1)
        self.analysis, self.synthesis = _Basis(forwards), _Basis(torch.cat([second_half, first_half]))
        self.inward = nn.Linear(bins, width)
        self.norm = nn.LayerNorm(width)
        self.outward = nn.Linear(width, 3 * bins)
        dilated = [_DilatedBlock(width, 2**layer) for layer in range(settings.num_layers)]
        self.blocks = nn.ModuleList([*dilated, _RecentAttention(width)])
        for parameter in self.outward.parameters():
            nn.init.zeros_(parameter)

    def forward(self, waveforms: Tensor, history: History | None = None) -> Tensor:
        """Convert a whole clip or, with a `history`, some hops of a stream, whose output is one hop late."""
        if history is None:
            length = waveforms.shape[1]
            late = self.forward(F.pad(waveforms, (0, -length % self.hop + self.hop)), History())
            return late[:, self.hop : self.hop + length]
        latents = self.analysis(waveforms.unflatten(1, (-1, self.hop)), history).unflatten(-1, (-1, 2)).float()
        powers = latents.square().sum(-1) + 1e-7
        x = self.inward((powers.log() + 8) / 4)
        for block in self.blocks:
            x = block(x, history)
        outputs = self.outward(self.norm(x)).float().unflatten(-1, (-1, 3))
        # A mask can't make what the source lacks, so the network adds to it too, as loudly as the frame is.
        added = 0.01 * outputs[..., 1:] * powers.mean(-1).sqrt()[..., None, None]
        mask = (5 * torch.tanh(outputs[..., :1] / 5)).exp()
        return self.synthesis((latents * mask + added).flatten(2), history).flatten(1)

    def stream(self, chunks: Iterable[Tensor]) -> Iterator[Tensor]:
        """Convert chunks of any length, yielding samples as soon as they are known. The total length is unchanged."""
        history = History()
        waiting = self.synthesis.start.new_zeros(0)
        owed = 0
        late = self.hop
        for chunk in chunks:
            waiting = torch.cat([waiting, chunk])
            owed = owed + len(chunk)
            if ready := len(waiting) // self.hop * self.hop:
                output = self(waiting[None, :ready], history)[0, late:]
                waiting = waiting[ready:]
                late = 0
                owed -= len(output)
                yield output
        yield self(F.pad(waiting, (0, 2 * self.hop - len(waiting)))[None], history)[0, late:][:owed]


class _SubDiscriminator(nn.Module):
    """Averages over `scale` samples and splits them by `period`. It returns each layer's output, the score last."""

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
        width = settings.discriminator_channels
        scales = [1, 2, 4] if settings.discriminator == "hifigan" else []
        self.judges = nn.ModuleList(_SubDiscriminator(_by_period(width), period, 1) for period in settings.periods)
        self.judges.extend(_SubDiscriminator(_by_scale(width), 1, scale) for scale in scales)

    def forward(self, waveforms: Tensor) -> list[list[Tensor]]:
        return [judge(waveforms) for judge in self.judges]


class SpeechFeatures:
    """A loss on a frozen speech model's features, to preserve the words. It stays in fp32 and out of checkpoints."""

    def __init__(self, name: str, rate: int) -> None:
        transformers = import_hf("transformers")
        self._rate = rate
        try:
            self._model: Any = transformers.AutoModel.from_pretrained(
                name, use_safetensors=True, trust_remote_code=False
            )
        except (OSError, ValueError) as error:
            raise InputError(f"--speech-model {name} does not load ({str(error).splitlines()[0]}); check it") from None
        if self._model.main_input_name != "input_values":
            raise InputError(f"--speech-model {name} takes no waveform; use one such as facebook/wav2vec2-base-960h")
        self._model.float().eval().requires_grad_(False)

    def loss(self, ours: Tensor, theirs: Tensor) -> Tensor:
        with torch.no_grad():
            wanted = self._features(theirs)
        return F.l1_loss(self._features(ours), wanted)

    def _features(self, waveforms: Tensor) -> Tensor:
        length = max(2, waveforms.shape[1] * _RATE // self._rate)
        resampled = torch.fft.irfft(torch.fft.rfft(waveforms.float()), length)
        padded = F.pad(resampled, (0, max(0, _LEAST_SAMPLES - length)))
        return self._model.to(waveforms.device)(F.layer_norm(padded, padded.shape[1:])).last_hidden_state.float()
