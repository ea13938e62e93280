"""Writes a checkpoint, in a background thread. Each rank writes the pieces that it owns; nothing is gathered."""

import hashlib
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save, save_file

from megatrain.checkpoint.atomic import atomic_for
from megatrain.checkpoint.index import Index, entry_of, file_name, merged
from megatrain.checkpoint.manifest import Manifest
from megatrain.checkpoint.run_folder import INTERIM
from megatrain.contracts import Piece
from megatrain.distributed.ranks import Ranks
from megatrain.errors import MegatrainError
from megatrain.storage.paths import cause_of, is_remote, reporting
from megatrain.utils.files import file_digest, file_sized, sync, write_atomically

FILE_BYTES = 2**30
_UPLOADED_AT_ONCE = 2**25

Bundle = list[Piece]
_Write = Callable[[Iterator[Bundle]], None]
_Queue = SimpleQueue[Bundle | Exception | None]


@dataclass(frozen=True)
class Snapshot:
    """The contents of a checkpoint. Only `bundles` differs between ranks."""

    run: dict[str, Any]
    state: dict[str, Any]
    scores: dict[str, float] | None
    bundles: Iterable[list[Piece]]  # in host memory, one for each file
    aliases: dict[str, str]
    attachments: Mapping[str, bytes]  # further files, such as the tokenizer's
    is_interim: bool = False


def write_checkpoint(folder: Path, snapshot: Snapshot, ranks: Ranks) -> None:
    """Write the checkpoint atomically: `folder` appears complete, or not at all."""
    atomic = atomic_for(folder)
    draft = atomic.draft_of(folder)
    try:
        with ranks.together(), reporting_disk_errors(draft):
            if ranks.is_first:
                atomic.begin(folder)
        with ranks.together(), reporting_disk_errors(draft):
            written = _write_pieces(draft, snapshot.bundles, ranks.rank)
        index = ranks.merged_on_first(written, merged)
        with ranks.together(), reporting_disk_errors(draft):
            if ranks.is_first:
                _write_manifest(draft, snapshot, index)
                atomic.commit(folder)
    finally:
        if ranks.is_first:
            atomic.discard(folder)


def check_room(folder: Path, needed: int) -> None:
    if is_remote(folder):
        return
    disk = shutil.disk_usage(folder)
    if disk.total and disk.free < needed:  # some network mounts report no size
        raise MegatrainError(
            f"no space for a checkpoint of {needed / 2**20:,.1f} MB in {folder}, which has {disk.free / 2**20:,.1f} MB "
            "free; make room, and run the same command again"
        )


@contextmanager
def reporting_disk_errors(path: Path) -> Iterator[None]:
    with reporting(path):
        try:
            yield
        except (OSError, SafetensorError) as error:
            raise MegatrainError(
                f"could not write {path}: {cause_of(error)}; earlier checkpoints are untouched"
            ) from None


def _write_pieces(draft: Path, bundles: Iterable[list[Piece]], rank: int) -> Index:
    indexes = []
    for number, bundle in enumerate(bundles):
        path = draft / file_name(rank, number)
        keyed: dict[str, Piece] = {}
        for piece in bundle:
            keyed[f"{piece.name}#{len(keyed)}" if piece.name in keyed else piece.name] = piece
        described = _write_tensors({key: piece.values for key, piece in keyed.items()}, path)
        indexes.append(Index({}, {path.name: described}))
        indexes += [Index({piece.name: entry_of(piece, path.name, key)}, {}) for key, piece in keyed.items()]
    return merged(indexes)


def _write_tensors(tensors: dict[str, torch.Tensor], path: Path) -> dict[str, Any]:
    """Write a file and describe it. An object is uploaded from memory, so that it needs no local disk."""
    if is_remote(path):
        content = save(tensors)
        with path.open("wb") as file:
            for start in range(0, len(content), _UPLOADED_AT_ONCE):
                file.write(content[start : start + _UPLOADED_AT_ONCE])
        return _describe(content)
    save_file(tensors, path)
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors would leave it readable by its owner alone
    sync(path)
    return {"bytes": path.stat().st_size, "sha256": file_digest(path)}


def _write_manifest(draft: Path, snapshot: Snapshot, index: Index) -> None:
    tensors, files = index
    for name, content in snapshot.attachments.items():
        write_atomically(draft / name, content)
        files[name] = _describe(content)
    if snapshot.is_interim:  # the manifest does not list it, so that removing it leaves the checkpoint whole
        write_atomically(draft / INTERIM, "The run's next checkpoint replaces this one. Remove this file to keep it.\n")
    elif is_remote(draft):  # that of an earlier attempt, which the store may have refused to clear
        (draft / INTERIM).unlink(missing_ok=True)
    Manifest(snapshot.run, snapshot.state, snapshot.scores, tensors, snapshot.aliases, files).write(draft)


def _describe(content: bytes) -> dict[str, Any]:
    return {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}


class BackgroundWriter:
    """Writes checkpoints on a thread, in order. It buffers at most `budget` bytes, or one file if that is larger."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._held = 0
        self._room = threading.Condition()
        self._last: threading.Thread | None = None

    def submit(self, pieces: Iterable[Piece], write: _Write) -> "Future[None]":
        """Copy the pieces to host memory and queue them. Beyond the budget, wait for the first ones to be written."""
        queue: _Queue = SimpleQueue()
        outcome: Future[None] = Future()
        # A daemon, which an executor's thread is not: a second Ctrl-C must not wait for it.
        self._last = threading.Thread(
            target=self._work, args=(self._last, write, queue, outcome), name="megatrain-save", daemon=True
        )
        self._last.start()
        file_bytes = min(FILE_BYTES, self._budget // 2 or FILE_BYTES)
        try:
            for bundle in file_sized(pieces, lambda piece: piece.values.nbytes, file_bytes):
                size = _size(bundle)
                with self._room:
                    while self._held and self._held + size > self._budget:
                        self._room.wait()
                copies = _copied(bundle)
                self._hold(size)
                queue.put(copies)
        except Exception as error:
            queue.put(error)  # the thread is where the ranks tell each other of a failure
        except BaseException:
            queue.put(InterruptedError(0, "interrupted"))
            raise
        finally:
            queue.put(None)
        return outcome

    def _work(self, earlier: threading.Thread | None, write: _Write, queue: _Queue, outcome: "Future[None]") -> None:
        if earlier:
            earlier.join()
        bundles = self._taken_from(queue)
        try:
            write(bundles)
        except Exception as error:
            with suppress(Exception):
                for _ in bundles:  # or `submit` would wait for room for ever
                    pass
            outcome.set_exception(error)
        else:
            outcome.set_result(None)

    def _taken_from(self, queue: "SimpleQueue[Bundle | Exception | None]") -> Iterator[Bundle]:
        while (bundle := queue.get()) is not None:
            if isinstance(bundle, Exception):
                raise bundle
            yield bundle
            size = _size(bundle)
            bundle.clear()
            self._hold(-size)

    def _hold(self, size: int) -> None:
        with self._room:
            self._held += size
            self._room.notify()


def _size(bundle: Bundle) -> int:
    return sum(piece.values.nbytes for piece in bundle)


def _copied(bundle: Bundle) -> Bundle:
    """Copy the pieces to host memory. Copies from a GPU go to pinned memory, and are awaited together."""
    copies = []
    for piece in bundle:
        copy = torch.empty(piece.values.shape, dtype=piece.values.dtype, pin_memory=piece.values.is_cuda)
        copies.append(replace(piece, values=copy.copy_(piece.values, non_blocking=piece.values.is_cuda)))
    if any(piece.values.is_cuda for piece in bundle):
        torch.cuda.synchronize()
    return copies
