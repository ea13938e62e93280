"""Views of a stored model that change its weights as they are read: LoRA merged, or EMA weights."""

import torch
from torch import Tensor

from megatrain.checkpoint.fingerprints import fingerprint_of, in_chunks, tensor_digests
from megatrain.checkpoint.reader import Checkpoint
from megatrain.checkpoint.stored_model import Overlay, Shapes, StoredModel
from megatrain.config.resolve import stored_values
from megatrain.config.settings import FreezingSettings
from megatrain.contracts import AVERAGES, WEIGHTS
from megatrain.distributed.ranks import Ranks
from megatrain.models.lora import LEFT, RIGHT, factors_of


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
