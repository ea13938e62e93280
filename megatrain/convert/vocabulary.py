"""Gives a pretrained built-in model rows for further token ids."""

import torch
from torch import Tensor

from megatrain.checkpoint.stored_model import Overlay, Shapes, StoredModel
from megatrain.config.settings import ModelSettings
from megatrain.contracts import WEIGHTS
from megatrain.models.initial import InitialWeights

_VOCABULARY_TENSORS = {"embedding.tokens.weight", "head.weight"}
_ROWS_AT_ONCE = 4096


class GrownVocabulary(Overlay):
    """Pretrained weights for a larger vocabulary. A new id's row is the mean of the others, plus its initial noise.

    A row of pure noise could outbid the trained ones. A GLM's markers stay at the end, after the new ids.
    """

    def __init__(self, inner: StoredModel, settings: ModelSettings, seed: int) -> None:
        super().__init__(inner)
        self._initial = InitialWeights(settings, seed)
        self._old_size = inner.settings["vocab_size"]
        self._added = settings.vocab_size - self._old_size
        self._shapes = dict(inner.shapes())
        self.grown = self._shapes.keys() & _VOCABULARY_TENSORS
        for name in self.grown:
            rows, width = self._shapes[name]
            self._shapes[name] = (rows + self._added, width)

    def shapes(self) -> Shapes:
        return self._shapes

    def read(self, name: str, start: int, stop: int) -> Tensor:
        if name.removeprefix(WEIGHTS) not in self.grown:
            return self.inner.read(name, start, stop)
        width = self._shapes[name.removeprefix(WEIGHTS)][1]
        first_new, added = self._old_size * width, self._added * width
        parts = []
        if start < first_new:
            parts.append(self.inner.read(name, start, min(stop, first_new)))
        if (low := max(start, first_new)) < (high := min(stop, first_new + added)):
            parts.append(self._mean(name, width)[torch.arange(low, high) % width] + self._initial.read(name, low, high))
        if (low := max(start, first_new + added)) < stop:
            parts.append(self.inner.read(name, low - added, stop - added))
        return torch.cat(parts) if parts else torch.empty(0)

    def _mean(self, name: str, width: int) -> Tensor:
        total = torch.zeros(width, dtype=torch.float64)
        for first in range(0, self._old_size, _ROWS_AT_ONCE):
            last = min(first + _ROWS_AT_ONCE, self._old_size)
            total += self.inner.read(name, first * width, last * width).view(-1, width).double().sum(0)
        return (total / self._old_size).float()
