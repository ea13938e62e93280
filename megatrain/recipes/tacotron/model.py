"""Tacotron's encoder, attention decoder and post-net. Padding changes no output, so no clip depends on its batch.

Shapes: B clips, N characters, S decoder steps, T frames, M mel bands, F the numbers in one step's frames.
"""

from collections.abc import Callable, Generator, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from megatrain.errors import InputError, suggestion
from megatrain.recipes.audio.spectra import Spectra
from megatrain.recipes.tacotron.config import TacotronSettings

_PRENET_DROPOUT = 0.5  # also when synthesising, as in the paper
_DROPOUT = 0.1

_CENTRE, _SPREAD = -6.0, 2.0  # of log-mel values
_END = 1  # 0 pads a text, and is CTC's blank


class LocationSensitiveAttention(nn.Module):
    """Attention that also sees its previous and its cumulative weights (Chorowski and others, 2015)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        inner, filters = max(32, width // 4), max(8, width // 16)
        self.query, self.keys = nn.Linear(2 * width, inner, bias=False), nn.Linear(width, inner)
        self.filters = nn.Conv1d(2, filters, 31, padding=15, bias=False)
        self.location = nn.Linear(filters, inner, bias=False)
        self.energy = nn.Linear(inner, 1, bias=False)

    def forward(self, query: Tensor, keys: Tensor, history: Tensor, is_text: Tensor) -> Tensor:
        """Return the attention weights (B, N). The mask is applied in fp32, where any constant is safe."""
        energies = self.energy(torch.tanh(self.query(query)[:, None] + keys + self.location(self.filters(history).mT)))
        return energies[..., 0].float().where(is_text, -torch.inf).softmax(-1)


class Decoder(nn.Module):
    """Writes a few frames at each step, while its attention moves along the text."""

    is_gathered_whole = True

    def __init__(self, settings: TacotronSettings) -> None:
        super().__init__()
        width, self.bands = settings.channels, settings.mel_bands
        narrow = max(32, width // 2)
        self.prenet = nn.ModuleList([nn.Linear(self.bands, narrow), nn.Linear(narrow, narrow)])
        self.attention_rnn = nn.LSTMCell(narrow + width, 2 * width)
        self.attention = LocationSensitiveAttention(width)
        self.rnn = nn.LSTMCell(3 * width, 2 * width)
        self.frames, self.stop = nn.Linear(3 * width, settings.reduction_factor * self.bands), nn.Linear(3 * width, 1)

    def forward(
        self, text: Tensor, is_text: Tensor, previous: Tensor | None, most_steps: int = 0
    ) -> tuple[Tensor, ...]:
        """Return the frames (B, S, F), the logits of a stop (B, S) and the alignments (B, S, N).

        `previous` is the true frame before each step. Without it, one clip follows its own frames until it stops.
        """
        steps = self._steps(text, is_text)
        outputs = []
        next(steps)
        if previous is not None:
            outputs = [steps.send(each) for each in self._narrowed(previous).unbind(1)]
        frame = text.new_zeros(1, self.bands)
        while previous is None and len(outputs) < most_steps and not (outputs and self.stop(outputs[-1][0]) > 0):
            outputs.append(steps.send(self._narrowed(frame)))
            frame = self.frames(outputs[-1][0])[:, -self.bands :]
        states, alignments = (torch.stack(each, dim=1) for each in zip(*outputs, strict=True))
        return self.frames(states), self.stop(states)[..., 0], alignments

    def _narrowed(self, frames: Tensor) -> Tensor:
        for layer in self.prenet:
            frames = F.dropout(F.relu(layer(frames)), _PRENET_DROPOUT)
        return frames

    def _steps(self, text: Tensor, is_text: Tensor) -> Generator[tuple[Tensor, Tensor], Tensor, None]:
        """Run the decoder as a coroutine: send each step's input, and it yields the state and attention weights."""
        keys = self.attention.keys(text)
        context = torch.zeros_like(text[:, 0])
        first = None
        second = None
        weights = total = torch.zeros_like(is_text, dtype=torch.float32)
        state = context
        while True:
            narrowed = yield state, weights
            first = self.attention_rnn(torch.cat([narrowed, context], dim=1), first)
            query = F.dropout(first[0], _DROPOUT, self.training)
            weights = self.attention(query, keys, torch.stack([weights, total], dim=1), is_text)
            context = (weights[:, None].to(text.dtype) @ text)[:, 0]
            total = total + weights
            second = self.rnn(torch.cat([query, context], dim=1), second)
            state = torch.cat([F.dropout(second[0], _DROPOUT, self.training), context], dim=1)


class Speech(NamedTuple):
    coarse: Tensor  # (B, T, M)
    fine: Tensor  # after the post-net
    stops: Tensor  # (B, S)
    alignments: Tensor  # (B, S, N)


class _Convolutions(nn.Module):
    """A stack of convolutions over (B, length, channels). With `ends_plain`, the last has no norm or activation."""

    def __init__(
        self, widths: Sequence[int], activation: Callable[[Tensor], Tensor], dropout: float, ends_plain: bool
    ) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Conv1d(*pair, 5, padding=2) for pair in pairwise(widths))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for width in widths[1 : len(widths) - ends_plain])
        self._activation, self._dropout = activation, dropout

    def forward(self, x: Tensor, is_real: Tensor) -> Tensor:
        for place, layer in enumerate(self.layers):
            x = layer((x * is_real[..., None]).mT).mT
            if place < len(self.norms):
                x = F.dropout(self._activation(self.norms[place](x)), self._dropout, self.training)
        return x


class Tacotron(nn.Module):
    def __init__(self, settings: TacotronSettings, characters: str, speakers: Sequence[str]) -> None:
        super().__init__()
        self.settings, self.characters, self.speakers = settings, characters, speakers
        self.spectra = Spectra.every(settings.hop_ms, settings.sample_rate, settings.mel_bands)
        width = settings.channels
        bands = settings.mel_bands
        symbols = len(characters) + 2
        dropout = 0.5 if width >= 256 else 0.1  # the paper's rate would starve a narrow layer
        self.embedding = nn.Embedding(symbols, width)
        self.encoder = _Convolutions([width] * 4, F.relu, dropout, False)
        self.lstm = nn.LSTM(width, width // 2, batch_first=True, bidirectional=True)
        self.speaker_embedding = nn.Embedding(len(speakers), width) if len(speakers) > 1 else None
        self.decoder = Decoder(settings)
        self.postnet = _Convolutions([bands, *[width] * 4, bands], torch.tanh, dropout, True)
        if settings.mutual_information:
            self.recogniser = _Convolutions([bands, width, width, symbols], F.relu, dropout, True)
            self.adaptive_factor = nn.Buffer(torch.tensor(settings.largest_adaptive_factor))

    def forward(
        self, text: Tensor, speakers: Tensor, frames: Tensor | None, is_frame: Tensor | None, most_steps: int = 0
    ) -> Speech:
        """Predict speech. Given the true `frames`, it uses teacher forcing."""
        is_text = text > 0
        every = self.settings.reduction_factor
        x = self.encoder(self.embedding(text), is_text)
        x = pad_packed_sequence(self.lstm(pack_padded_sequence(x, is_text.sum(1).cpu(), True, False))[0], True)[0]
        if self.speaker_embedding:
            x = x + 0.3 * self.speaker_embedding(speakers)[:, None]
        previous = None if frames is None else F.pad(frames, (0, 0, 1, -1))[:, ::every]
        coarse, stops, alignments = self.decoder(x, is_text, previous, most_steps)
        coarse = coarse.unflatten(2, (every, -1)).flatten(1, 2)
        is_frame = torch.ones_like(coarse[..., 0], dtype=torch.bool) if is_frame is None else is_frame
        return Speech(coarse, coarse + self.postnet(coarse, is_frame), stops, alignments)

    def speak(self, text: str, speaker: str | None, seconds: float) -> Speech:
        if unknown := set(text.lower()) - set(self.characters):
            raise InputError(f"this Tacotron was not trained on {''.join(sorted(unknown))!r}; spell the text without")
        if speaker is not None and speaker not in self.speakers:
            hint = suggestion(speaker, self.speakers) or f"; it has {', '.join(self.speakers[:20]) or 'only one'}"
            raise InputError(f"this Tacotron has no speaker {speaker}{hint}")
        device = next(self.parameters()).device
        number = 0 if speaker is None else self.speakers.index(speaker)
        steps = max(1, round(1000 * seconds / self.settings.hop_ms / self.settings.reduction_factor))
        ids = encode(text, self.characters)[None].to(device)
        return self(ids, torch.tensor([number], device=device), None, None, steps)

    def waveform_of(self, frames: Tensor) -> Tensor:
        return self.spectra.invert(F.pad(frames.T * _SPREAD + _CENTRE, (0, 1), value=-20))


def encode(text: str, characters: str) -> Tensor:
    return torch.tensor([*(characters.index(each) + 2 for each in text.lower()), _END])


def frames_of(waveform: Tensor, spectra: Spectra, multiple: int) -> Tensor:
    """Return the normalised log-mel frames (T, M), padded with silence to a multiple of `multiple`."""
    missing = -(len(waveform) // spectra.hop + 1) % multiple
    return (spectra.log_mel(F.pad(waveform, (0, missing * spectra.hop))).T - _CENTRE) / _SPREAD
