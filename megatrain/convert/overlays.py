"""Views of a stored model that change its weights as they are read: more vocabulary, LoRA merged, or EMA weights."""

import torch
from torch import Tensor

from megatrain.checkpoint.fingerprints import fingerprint_of, in_chunks, tensor_digests
from megatrain.checkpoint.reader import Checkpoint
from megatrain.checkpoint.stored_model import Overlay, Shapes, StoredModel
from megatrain.config.model import ModelSettings
from megatrain.config.resolve import stored_values
from megatrain.config.settings import FreezingSettings
from megatrain.contracts import AVERAGES, WEIGHTS
from megatrain.distributed.ranks import Ranks
from megatrain.models.initial_weights import InitialWeights
from megatrain.models.lora import LEFT, RIGHT, factors_of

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
        first_new = self._old_size * width
        added = self._added * width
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


class Merged(Overlay):
    """The plain model, with LoRA's updates added to its weights."""

    def __init__(self, inner: StoredModel) -> None:
        super().__init__(inner)
        self._all = inner.shapes()
        self._scale = FreezingSettings(**stored_values(FreezingSettings, inner.settings)).lora_scale

    def shapes(self) -> Shapes:
        return {name: shape for name, shape in self._all.items() if not name.endswith((LEFT, RIGHT))}

    def read(self, name: str, start: int, stop: int) -> Tensor:
        values = self.inner.read(name, start, stop)
        left, right = factors_of(name)
        if (shape := self._all.get(right.removeprefix(WEIGHTS))) is None or start == stop:
            return values
        rank, width = shape[-2:]
        height = self._all[left.removeprefix(WEIGHTS)][-2]  # of a matrix. Experts have a stack of them
        first, last = start // width, -(-stop // width)
        updates = []
        for matrix in range(first // height, -(-last // height)):
            rows = max(first, matrix * height), min(last, (matrix + 1) * height)
            own_left = self.inner.read(left, rows[0] * rank, rows[1] * rank).view(-1, rank)
            own_right = self.inner.read(right, matrix * rank * width, (matrix + 1) * rank * width).view(rank, width)
            # In fp64, so that the result does not depend on how many rows are read at once.
            updates.append(own_left.double() @ own_right.double())
        update = torch.cat(updates).flatten()[start - first * width : stop - first * width]
        return (values + self._scale * update).float()

    def take_fingerprint(self, ranks: Ranks) -> str:
        return fingerprint_of(self.inner.fingerprint(ranks), self._scale)


class Averaged(Overlay):
    """The model with the checkpoint's EMA weights in place of the trained ones."""

    def __init__(self, inner: StoredModel, checkpoint: Checkpoint) -> None:
        super().__init__(inner)
        self._checkpoint = checkpoint

    def read(self, name: str, start: int, stop: int) -> Tensor:
        manifest = self._checkpoint.manifest
        average = AVERAGES + manifest.aliases.get(name, name).removeprefix(WEIGHTS)
        if average in manifest.tensors:
            return self._checkpoint.read(average, start, stop)
        return self.inner.read(name, start, stop)

    def describe(self) -> str:
        return f"{super().describe()}, averaged"

    def take_fingerprint(self, ranks: Ranks) -> str:
        tensors, read = self._checkpoint.manifest.tensors, self._checkpoint.read
        shapes = {name: tuple(entry["shape"]) for name, entry in tensors.items() if name.startswith(AVERAGES)}
        averages = tensor_digests(shapes, lambda name: in_chunks(read, name, shapes[name]), ranks)
        return fingerprint_of(self.inner.fingerprint(ranks), averages)
