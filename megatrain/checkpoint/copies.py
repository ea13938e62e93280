"""A copy of any stored model, as a checkpoint that holds only its weights.

It is written anew and never linked, so that no write to the original can reach it. Like any checkpoint, it has
checksums, which are verified each time that it is opened.
"""

from collections.abc import Callable, Iterator
from functools import reduce
from itertools import combinations
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatrain.checkpoint.fingerprints import in_chunks, own_share
from megatrain.checkpoint.reader import Checkpoint
from megatrain.checkpoint.stored_model import Overlay, StoredModel
from megatrain.checkpoint.writer import Snapshot, write_checkpoint
from megatrain.contracts import WEIGHTS, Piece
from megatrain.distributed.ranks import Ranks
from megatrain.utils.files import file_sized

_FILE_BYTES = 2**27  # a rank holds one file in memory, or one tensor if that is larger

PiecesOf = Callable[[StoredModel, list[str]], Iterator[Piece]]


class Copy(Overlay):
    """The model that a copy holds. It has the original's fingerprint."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._original = checkpoint.manifest.run["copy_of"]

    def read(self, name: str, start: int, stop: int) -> Tensor:
        values = self.inner.read(name, start, stop)
        return values.float() if values.dtype in (torch.bfloat16, torch.float16) else values

    def describe(self) -> str:
        if sources := self._original.get("average_of"):
            return f"{self.name} (an average of {len(sources)} models)"
        return f"{self.name} (a copy of {self._original['location']})"

    def take_fingerprint(self, ranks: Ranks) -> str:
        return self._original["fingerprint"]


def write_copy(model: StoredModel, origin: str, folder: Path, ranks: Ranks) -> None:
    """Write the copy. `origin` is where the model came from. All ranks call this, and divide the tensors."""
    write_weights(model, {"location": origin}, _narrow_pieces, folder, ranks)


def write_weights(model: StoredModel, origin: dict[str, Any], pieces_of: PiecesOf, folder: Path, ranks: Ranks) -> None:
    run = {
        "copy_of": origin | {"fingerprint": model.fingerprint(ranks)},
        "settings": model.settings | {"lora_rank": 0},  # any updates are merged
        **model.model_source.record(),
        "data": [],
        **{name: getattr(model, name) for name in ["generation", "published", "labels", "recipe", "layer_digests"]},
    }
    with ranks.together():
        aliases = _ties(model)
        tokenizer = model.tokenizer() if ranks.is_first else None
    shapes = {name: shape for name, shape in model.shapes().items() if WEIGHTS + name not in aliases}
    bundles = file_sized(pieces_of(model, own_share(shapes, ranks)), lambda piece: piece.values.nbytes, _FILE_BYTES)
    attachments = {tokenizer.file_name: tokenizer.content()} if tokenizer else {}
    state = {"progress": {"iteration": 0}, "data": {}}
    write_checkpoint(folder, Snapshot(run, state, None, bundles, aliases, attachments), ranks)
    model.close()


def _ties(model: StoredModel) -> dict[str, str]:
    """Return the other names of an embedding that is tied, so that it is stored once."""
    rows = model.settings.get("vocab_size") or 0
    tables = [name for name, shape in model.shapes().items() if rows and len(shape) == 2 and shape[0] == rows]
    aliases: dict[str, str] = {}
    for first, other in combinations(tables[:2] + tables[2:][-2:], 2):
        if WEIGHTS + other not in aliases and not model.differ(first, other):
            aliases[WEIGHTS + other] = aliases.get(WEIGHTS + first, WEIGHTS + first)
    return aliases


def _narrow_pieces(model: StoredModel, names: list[str]) -> Iterator[Piece]:
    for name in names:
        shape = model.shapes()[name]
        chunks = list(map(narrowest, in_chunks(model.read, WEIGHTS + name, shape))) or [torch.empty(0)]
        dtype = reduce(torch.promote_types, (chunk.dtype for chunk in chunks))
        yield Piece(WEIGHTS + name, shape, 0, torch.cat([chunk.to(dtype) for chunk in chunks]))


def narrowest(values: Tensor) -> Tensor:
    """Return the values in 16 bits if that changes none of them, as for a model that was published so."""
    narrower = (values.to(dtype) for dtype in (torch.bfloat16, torch.float16) if values.dtype == torch.float32)
    return next((each for each in narrower if torch.equal(each.float(), values)), values)
