"""Reads any range of any tensor, from a checkpoint or from host memory, whatever layout wrote it."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from megatrain.checkpoint.index import overlapping
from megatrain.checkpoint.manifest import DamagedCheckpoint, Manifest, unreadable
from megatrain.checkpoint.stored_model import StoredModel
from megatrain.contracts import AVERAGES, WEIGHTS, Piece
from megatrain.data.tokenizers.kinds import Tokenizer, stored_tokenizer
from megatrain.distributed.ranks import Ranks
from megatrain.models.model_source import recorded_source
from megatrain.storage.paths import is_file, is_remote, stamp_of
from megatrain.utils.files import file_digest

_MOST_MAPPED_BYTES = 2**25  # what has been read of a mapped file counts as the process's memory
_MOST_OPEN_FILES = 256
_READ_AHEAD = 2**20


class Checkpoint(StoredModel):
    def __init__(self, folder: Path, ranks: Ranks) -> None:
        """Open and verify the checkpoint. All ranks call this: they divide the checksums, and all raise on damage."""
        self.folder = folder
        damage = None
        with ranks.together():
            try:
                self.manifest = Manifest.read(folder)
                for name in sorted(self.manifest.files)[ranks.rank :: ranks.size]:
                    self._verify(name)
            except DamagedCheckpoint as error:
                damage = str(error)
        if damage := next(filter(None, ranks.gather(damage)), None):
            raise DamagedCheckpoint(damage)
        self._open_files: dict[str, Any] = {}
        self._mapped = 0
        run = self.manifest.run
        self.name = str(folder)
        self.settings = run["settings"]
        self.model_source = recorded_source(run)
        self.labels = run.get("labels")
        self.location = str(folder.resolve())
        self.recipe, self.layer_digests = run.get("recipe"), run.get("layer_digests")
        self.generation, self.published = run.get("generation"), run.get("published")
        self._shapes = {
            name.removeprefix(WEIGHTS): tuple(self.manifest.tensors[self.manifest.aliases.get(name, name)]["shape"])
            for name in [*self.manifest.tensors, *self.manifest.aliases]
            if name.startswith(WEIGHTS)
        }

    @property
    def is_copy(self) -> bool:
        """Whether this holds weights that a run depends on, and no state of that run."""
        return "copy_of" in self.manifest.run

    @property
    def has_optimizer_state(self) -> bool:
        return not all(name.startswith((WEIGHTS, AVERAGES)) for name in self.manifest.tensors)

    def read(self, name: str, start: int, stop: int) -> Tensor:
        name = self.manifest.aliases.get(name, name)
        entry = self.manifest.tensors[name]
        if self._mapped > _MOST_MAPPED_BYTES:
            self.close()
        by_columns: defaultdict[tuple[int, ...], list[dict[str, Any]]] = defaultdict(list)
        for piece in entry["pieces"]:
            by_columns[tuple(piece.get("columns", ()))].append(piece)
        if not any(by_columns):
            return self._joined(name, entry["pieces"], start, stop)
        width = entry["shape"][1]
        first = start // width
        last = -(-stop // width)
        rows = [
            self._joined(name, pieces, first * (right - left), last * (right - left)).view(-1, right - left)
            for (left, right), pieces in sorted(by_columns.items())
        ]
        return torch.cat(rows, dim=1).flatten()[start - first * width : stop - first * width]

    def describe(self) -> str:
        return f"{self.name} (its iteration {self.manifest.iteration})"

    def tokenizer(self) -> Tokenizer | None:
        return stored_tokenizer(self.folder)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return self._shapes

    def close(self) -> None:
        self._open_files.clear()
        self._mapped = 0

    def _joined(self, name: str, pieces: list[dict[str, Any]], start: int, stop: int) -> Tensor:
        values = torch.empty(stop - start, dtype=getattr(torch, self.manifest.tensors[name]["dtype"]))
        for piece in overlapping(pieces, start, stop):
            first = max(start, piece["start"])
            last = min(stop, piece["stop"])
            if first < last:
                part = slice(first - piece["start"], last - piece["start"])
                key = piece.get("key", name)
                values[first - start : last - start] = self._read_piece(piece["file"], key, part, values.dtype)
        self._mapped += values.nbytes
        return values

    def _read_piece(self, name: str, key: str, part: slice, dtype: torch.dtype) -> Tensor:
        file = self._file(name)
        if isinstance(file, _RemoteTensors):
            return file.read(key, part.start, part.stop, dtype)
        return file.get_slice(key)[part]

    def _file(self, name: str) -> Any:
        if name not in self._open_files:
            if len(self._open_files) == _MOST_OPEN_FILES:
                self.close()
            path = self.folder / name
            self._open_files[name] = _RemoteTensors(path) if is_remote(path) else safe_open(path, framework="pt")
        return self._open_files[name]

    def _verify(self, name: str) -> None:
        path = self.folder / name
        expected = self.manifest.files[name]
        if path.name != name or not is_file(path):
            raise DamagedCheckpoint(f"{path} is missing")
        if (size := stamp_of(path).size) != expected["bytes"]:
            raise DamagedCheckpoint(f"{path} has {size:,} bytes instead of {expected['bytes']:,}")
        try:
            digest = file_digest(path)
        except OSError as error:
            raise unreadable(path, error) from None
        if digest != expected["sha256"]:
            raise DamagedCheckpoint(f"{path} does not match its checksum")


class _RemoteTensors:
    """Reads ranges of the flat tensors in a safetensors object, as `safe_open` does for a file."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("rb", block_size=_READ_AHEAD)  # type: ignore[call-overload]
        size = int.from_bytes(self._file.read(8), "little")
        self._header, self._start = json.loads(self._file.read(size)), 8 + size

    def read(self, key: str, first: int, stop: int, dtype: torch.dtype) -> Tensor:
        self._file.seek(self._start + self._header[key]["data_offsets"][0] + first * dtype.itemsize)
        return torch.frombuffer(bytearray(self._file.read((stop - first) * dtype.itemsize)), dtype=dtype)


def copied_to_host(pieces: Iterable[Piece]) -> list[Piece]:
    return [replace(piece, values=piece.values.detach().to("cpu", copy=True)) for piece in pieces]


class HeldWeights:
    """Weights in host memory, for a run with no folder. All ranks must build it, and each can read any range."""

    def __init__(self, own: list[Piece], aliases: Mapping[str, str], ranks: Ranks) -> None:
        self._aliases = aliases
        self.pieces: defaultdict[str, list[Piece]] = defaultdict(list)
        for pieces in ranks.gather_on_host(own):
            for piece in pieces:
                self.pieces[piece.name].append(piece)

    def read(self, name: str, start: int, stop: int) -> Tensor:
        name = self._aliases.get(name, name)
        if len(self.pieces[name]) > 1:
            self.pieces[name] = [_joined(self.pieces[name])]
        return self.pieces[name][0].values[start:stop]


def _joined(pieces: Sequence[Piece]) -> Piece:
    first = pieces[0]
    whole = torch.empty(math.prod(first.shape), dtype=first.values.dtype)
    for piece in pieces:
        stop = piece.start + len(piece.values)
        if piece.columns:
            places = torch.arange(piece.start, stop)
            width = len(piece.columns)
            whole.view(first.shape)[places // width, piece.columns.start + places % width] = piece.values
        else:
            whole[piece.start : stop] = piece.values
    return Piece(first.name, first.shape, 0, whole)
