"""Writes one checkpoint. Each rank writes the pieces that it owns; nothing is gathered."""

import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import save_file

from megatrain.checkpoint.manifest import Manifest
from megatrain.checkpoint.run_folder import INTERIM
from megatrain.contracts import Piece
from megatrain.distributed.ranks import Ranks
from megatrain.errors import MegatrainError
from megatrain.utils.files import file_digest, sync, write_atomically


@dataclass(frozen=True)
class Snapshot:
    """What goes into a checkpoint. Only `bundles` differs between ranks."""

    run: dict[str, Any]
    state: dict[str, Any]
    scores: dict[str, float] | None
    bundles: Iterable[list[Piece]]  # in host memory, one for each file
    aliases: dict[str, str]
    attachments: Mapping[str, bytes]  # further files, such as the tokenizer's
    is_interim: bool = False


def write_checkpoint(folder: Path, snapshot: Snapshot, ranks: Ranks) -> None:
    """`folder` appears whole, or not at all."""
    draft = folder.with_name(f".{folder.name}.tmp")
    try:
        with ranks.together(), reporting_disk_errors(draft):
            if ranks.is_first:
                shutil.rmtree(draft, ignore_errors=True)
                draft.mkdir()
        with ranks.together(), reporting_disk_errors(draft):
            written = _write_pieces(draft, snapshot.bundles, ranks.rank)
        everyones = ranks.gather(written)
        with ranks.together(), reporting_disk_errors(draft):
            if ranks.is_first:
                _write_manifest(draft, snapshot, everyones)
                draft.rename(folder)
                sync(folder.parent)
    finally:
        if ranks.is_first:
            shutil.rmtree(draft, ignore_errors=True)


def check_room(folder: Path, needed: int) -> None:
    disk = shutil.disk_usage(folder)
    if disk.total and disk.free < needed:  # some network mounts report no size
        raise MegatrainError(
            f"no space for a checkpoint of {needed / 2**20:,.1f} MB in {folder}, which has {disk.free / 2**20:,.1f} MB "
            "free; make room, and run the same command again"
        )


@contextmanager
def reporting_disk_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise MegatrainError(f"could not write {path}: {cause}; earlier checkpoints are untouched") from None


Written = tuple[dict[str, Any], dict[str, Any]]  # one rank's entries for the manifest's tensors and files


def _write_pieces(draft: Path, bundles: Iterable[list[Piece]], rank: int) -> Written:
    tensors: dict[str, Any] = {}
    files = {}
    for number, bundle in enumerate(bundles):
        path = draft / f"rank{rank:05d}-{number:03d}.safetensors"
        keyed: dict[str, Piece] = {}
        for piece in bundle:
            keyed[f"{piece.name}#{len(keyed)}" if piece.name in keyed else piece.name] = piece
        save_file({key: piece.values for key, piece in keyed.items()}, path)
        path.chmod(draft.stat().st_mode & 0o666)  # safetensors would leave it readable by its owner alone
        sync(path)
        files[path.name] = _describe(path)
        for key, piece in keyed.items():
            _merge(tensors, piece.name, _entry(piece, path, key))
    return tensors, files


def _entry(piece: Piece, path: Path, key: str) -> dict[str, Any]:
    place: dict[str, Any] = {"file": path.name, "start": piece.start, "stop": piece.start + len(piece.values)}
    place |= {} if key == piece.name else {"key": key}
    place |= {"columns": [piece.columns.start, piece.columns.stop]} if piece.columns else {}
    return {"shape": list(piece.shape), "dtype": str(piece.values.dtype).removeprefix("torch."), "pieces": [place]}


def _merge(tensors: dict[str, Any], name: str, entry: dict[str, Any]) -> None:
    tensors.setdefault(name, {**entry, "pieces": []})["pieces"] += entry["pieces"]


def _write_manifest(draft: Path, snapshot: Snapshot, everyones: list[Written]) -> None:
    tensors: dict[str, Any] = {}
    files: dict[str, Any] = {}
    for own_tensors, own_files in everyones:
        files |= own_files
        for name, entry in own_tensors.items():
            _merge(tensors, name, entry)
    for name, content in snapshot.attachments.items():
        write_atomically(draft / name, content)
        files[name] = _describe(draft / name)
    if snapshot.is_interim:  # the manifest does not list it, so that removing it leaves the checkpoint whole
        write_atomically(draft / INTERIM, "The run's next checkpoint replaces this one. Remove this file to keep it.\n")
    Manifest(snapshot.run, snapshot.state, snapshot.scores, tensors, snapshot.aliases, files).write(draft)


def _describe(path: Path) -> dict[str, Any]:
    return {"bytes": path.stat().st_size, "sha256": file_digest(path)}
