"""Reads any run of any tensor from a checkpoint, whatever layout wrote it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from megatrain.checkpoint.manifest import DamagedCheckpoint, Manifest
from megatrain.contracts import WEIGHTS
from megatrain.distributed import Ranks
from megatrain.errors import InputError
from megatrain.files import file_digest


class Checkpoint:
    def __init__(self, folder: Path, ranks: Ranks) -> None:
        """Every rank must call this: they divide the checksums among them, and all raise if any finds damage."""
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

    @property
    def settings(self) -> dict[str, Any]:
        return self.manifest.run["settings"]

    @property
    def has_optimizer_state(self) -> bool:
        return not all(name.startswith(WEIGHTS) for name in self.manifest.tensors)

    def read(self, name: str, start: int, stop: int) -> Tensor:
        name = self.manifest.aliases.get(name, name)
        entry = self.manifest.tensors[name]
        values = torch.empty(stop - start, dtype=getattr(torch, entry["dtype"]))
        for piece in entry["pieces"]:
            first, last = max(start, piece["start"]), min(stop, piece["stop"])
            if first < last:
                stored = self._file(piece["file"]).get_slice(name)
                values[first - start : last - start] = stored[first - piece["start"] : last - piece["start"]]
        return values

    @property
    def labels(self) -> list[str] | None:
        """The classes of a classifier."""
        return self.manifest.run.get("labels")

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the model's tensors, by name."""
        tensors, aliases = self.manifest.tensors, self.manifest.aliases
        return {
            name.removeprefix(WEIGHTS): tuple(tensors[aliases.get(name, name)]["shape"])
            for name in [*tensors, *aliases]
            if name.startswith(WEIGHTS)
        }

    def check_fits(self, shapes: Mapping[str, tuple[int, ...]], way_out: str) -> None:
        """Refuse a model, given as its tensors' names and shapes, that is not the one stored."""
        stored = self.shapes()
        for name in [*shapes, *stored]:
            if shapes.get(name) != stored.get(name):
                raise InputError(
                    f"{self.folder} holds another model: {name} {_shape_words(stored.get(name))} there, "
                    f"but {_shape_words(shapes.get(name))} here; {way_out}"
                )

    def close(self) -> None:
        """Unmap the files. A later read opens them again."""
        self._open_files.clear()

    def _file(self, name: str) -> Any:
        if name not in self._open_files:
            self._open_files[name] = safe_open(self.folder / name, framework="pt")
        return self._open_files[name]

    def _verify(self, name: str) -> None:
        path, expected = self.folder / name, self.manifest.files[name]
        if path.name != name or not path.is_file():
            raise DamagedCheckpoint(f"{path} is missing")
        if (size := path.stat().st_size) != expected["bytes"]:
            raise DamagedCheckpoint(f"{path} has {size:,} bytes instead of {expected['bytes']:,}")
        try:
            digest = file_digest(path)
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}; check the file") from None
        if digest != expected["sha256"]:
            raise DamagedCheckpoint(f"{path} does not match its checksum")


def _shape_words(shape: tuple[int, ...] | None) -> str:
    return "is absent" if shape is None else f"has shape {list(shape)}"
