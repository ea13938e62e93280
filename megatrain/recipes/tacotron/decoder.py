"""Writes a few frames at each step, while its attention moves along the text.

Shapes: B clips, N characters, S steps, W the encoder's channels, F the numbers in one step's frames.
"""

from collections.abc import Generator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatrain.recipes.tacotron.config import TacotronSettings

_PRENET_DROPOUT = 0.5  # also when synthesising, as in the paper
_DROPOUT = 0.1


class LocationSensitiveAttention(nn.Module):
    """Chorowski and others (2015): it also sees where it has just attended, and how much so far."""

    def __init__(self, width: int) -> None:
        super().__init__()
        inner, filters = max(32, width // 4), max(8, width // 16)
        self.query, self.keys = nn.Linear(2 * width, inner, bias=False), nn.Linear(width, inner)
        self.filters = nn.Conv1d(2, filters, 31, padding=15, bias=False)
        self.location = nn.Linear(filters, inner, bias=False)
        self.energy = nn.Linear(inner, 1, bias=False)

    def forward(self, query: Tensor, keys: Tensor, history: Tensor, is_text: Tensor) -> Tensor:
        """The weights (B, N). The mask is applied in fp32, where any constant is safe."""
        energies = self.energy(torch.tanh(self.query(query)[:, None] + keys + self.location(self.filters(history).mT)))
        return energies[..., 0].float().where(is_text, -torch.inf).softmax(-1)


class Decoder(nn.Module):
    is_gathered_whole = True

    def __init__(self, settings: TacotronSettings) -> None:
        super().__init__()
        width, self.bands = settings.channels, settings.mel_bands
        narrow = max(32, width // 2)
        self.prenet = nn.ModuleList([nn.Linear(self.bands, narrow), nn.Linear(narrow, narrow)])
        self.attention_rnn, self.attention = nn.LSTMCell(narrow + width, 2 * width), LocationSensitiveAttention(width)
        self.rnn = nn.LSTMCell(3 * width, 2 * width)
        self.frames, self.stop = nn.Linear(3 * width, settings.reduction_factor * self.bands), nn.Linear(3 * width, 1)

    def forward(
        self, text: Tensor, is_text: Tensor, previous: Tensor | None, most_steps: int = 0
    ) -> tuple[Tensor, ...]:
        """The frames (B, S, F), the logits of a stop (B, S) and the alignments (B, S, N).

        `previous` is the true frame before each step. Without it, one clip follows its own frames until it stops.
        """
        steps, outputs = self._steps(text, is_text), []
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
        """Is sent each step's input, and gives its state and its attention's weights."""
        keys, context, first, second = self.attention.keys(text), torch.zeros_like(text[:, 0]), None, None
        weights = total = torch.zeros_like(is_text, dtype=torch.float32)
        state = context
        while True:
            narrowed = yield state, weights
            first = self.attention_rnn(torch.cat([narrowed, context], dim=1), first)
            query = F.dropout(first[0], _DROPOUT, self.training)
            weights = self.attention(query, keys, torch.stack([weights, total], dim=1), is_text)
            context, total = (weights[:, None].to(text.dtype) @ text)[:, 0], total + weights
            second = self.rnn(torch.cat([query, context], dim=1), second)
            state = torch.cat([F.dropout(second[0], _DROPOUT, self.training), context], dim=1)
