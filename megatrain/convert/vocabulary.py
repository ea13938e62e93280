"""Pretrained weights with rows for new tokens."""

import math

import torch
from torch import Tensor

from megatrain.checkpoint.stored_model import Overlay, Shapes, StoredModel
from megatrain.config.model import ModelSettings
from megatrain.contracts import WEIGHTS, tensors_of
from megatrain.models.initial_weights import InitialWeights

_OF_THE_BUILT_IN_MODEL = {"embedding.tokens.weight", "head.weight"}
_ROWS_AT_ONCE = 4096


class GrownVocabulary(Overlay):
    """Pretrained weights for a larger vocabulary. A new id's row is the mean of the others, plus its initial noise.

    A row of pure noise could outbid the trained ones. The `gained` ids are new even where the model has spare rows for
    them, which never trained. A GLM's markers stay at the end, after the new ids.
    """

    def __init__(self, inner: StoredModel, settings: ModelSettings, seed: int, gained: range) -> None:
        super().__init__(inner)
        self._initial = InitialWeights(settings, seed)
        self._old_size = inner.settings["vocab_size"]
        self._added = settings.vocab_size - self._old_size
        first = min(gained.start, self._old_size) if gained else self._old_size
        self._new = range(first, settings.vocab_size if self._added else gained.stop)
        self._shapes = dict(inner.shapes())
        self.changed = self._shapes.keys() & _by_token(inner)
        for name in self.changed:
            rows, *rest = self._shapes[name]
            self._shapes[name] = (rows + self._added, *rest)

    def shapes(self) -> Shapes:
        return self._shapes

    def read(self, name: str, start: int, stop: int) -> Tensor:
        if name.removeprefix(WEIGHTS) not in self.changed:
            return self.inner.read(name, start, stop)
        width = math.prod(self._shapes[name.removeprefix(WEIGHTS)][1:])
        first, last, added = self._new.start * width, self._new.stop * width, self._added * width
        parts = []
        if start < first:
            parts.append(self.inner.read(name, start, min(stop, first)))
        if (low := max(start, first)) < (high := min(stop, last)):
            parts.append(self._mean(name, width)[torch.arange(low, high) % width] + self._initial.read(name, low, high))
        if (low := max(start, last)) < stop:
            parts.append(self.inner.read(name, low - added, stop - added))
        return torch.cat(parts) if parts else torch.empty(0)

    def _mean(self, name: str, width: int) -> Tensor:
        total = torch.zeros(width, dtype=torch.float64)
        for first in range(0, self._new.start, _ROWS_AT_ONCE):
            last = min(first + _ROWS_AT_ONCE, self._new.start)
            total += self.inner.read(name, first * width, last * width).view(-1, width).double().sum(0)
        return (total / self._new.start).float()


def _by_token(model: StoredModel) -> set[str]:
    """Return the tensors that have a row for each id. In a class of `transformers`, they grow with one more."""
    if not model.is_unconverted:
        return _OF_THE_BUILT_IN_MODEL
    shapes, source = model.shapes(), model.model_source.with_vocabulary(model.settings["vocab_size"] + 1)
    with torch.device("meta"):
        larger = tensors_of(source.build(model.model_settings, model.labels))
    return {name for name, tensor in larger.items() if name in shapes and tuple(tensor.shape) != shapes[name]}
