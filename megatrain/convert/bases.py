"""The base of a LoRA or partly frozen run, whose checkpoints hold only the tensors that changed.

This module records the base in a checkpoint, keeps it in the run folder, and finds it again.
"""

import filecmp
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from torch import Tensor

from megatrain.checkpoint.manifest import MANIFEST
from megatrain.checkpoint.reader import Checkpoint
from megatrain.checkpoint.run_folder import BASE, RunFolder
from megatrain.checkpoint.stored_model import Overlay, Reading, Shapes, StoredModel, innermost
from megatrain.contracts import WEIGHTS
from megatrain.errors import InputError
from megatrain.storage.copies import copy_file
from megatrain.storage.paths import is_file, is_remote, is_url, path_of
from megatrain.utils.files import file_digest, sync


@dataclass(frozen=True)
class Base:
    """The stored model that holds a run's frozen tensors."""

    model: StoredModel
    tensors: Collection[str]  # those that a checkpoint leaves to it

    def record(self, run: Path) -> dict[str, Any]:
        """Return the entry for a manifest. Its relative path finds the base when both have been moved together."""
        location = self.model.location
        relative = os.path.relpath(location, run.resolve()) if os.path.isabs(location) and not is_remote(run) else None
        return {
            "name": location,
            "relative": relative,
            "revision": self.model.revision,
            "fingerprint": self.model.fingerprint(self.tensors),
            "tensors": sorted(self.tensors),
        }

    @property
    def stored_names(self) -> set[str]:
        return {WEIGHTS + name for name in self.tensors}


class OverBase(Overlay):
    """A checkpoint, completed with the frozen tensors of its base."""

    def __init__(self, checkpoint: Checkpoint, base: Base) -> None:
        super().__init__(checkpoint)
        self.base = base

    def shapes(self) -> Shapes:
        theirs = self.base.model.shapes()
        return {**{name: theirs[name] for name in self.base.tensors}, **self.inner.shapes()}

    def read(self, name: str, start: int, stop: int) -> Tensor:
        source = self.base.model if name.removeprefix(WEIGHTS) in self.base.tensors else self.inner
        return source.read(name, start, stop)

    def close(self) -> None:
        super().close()
        self.base.model.close()

    def describe(self) -> str:
        return f"{super().describe()} over {self.base.model.name}"


OpenBase = Callable[[str, Reading], StoredModel]


def over_base(checkpoint: Checkpoint, open_base: OpenBase, hint: str | None) -> StoredModel:
    """Return the checkpoint completed with its base, if it has one. `hint` is where the user says the base is.

    The fingerprint decides, so a base that a strict import would refuse or read another way is tried both ways.
    """
    if not (record := checkpoint.manifest.run.get("base")):
        return checkpoint
    problem = "is gone"
    for (place, revision), is_strict in product(dict.fromkeys(_places(checkpoint, hint)), [True, False]):
        try:
            model = open_base(place, Reading(revision, checkpoint.transformers_config is not None, is_strict))
            fingerprint = model.fingerprint(record["tensors"])
        except InputError as error:
            if not (os.path.isabs(place) or is_url(place)) or path_of(place).exists():
                problem = f"does not open ({error})"
            continue
        if fingerprint == record["fingerprint"]:
            return OverBase(checkpoint, Base(model, set(record["tensors"])))
        problem = "now holds other weights"
    raise InputError(
        f"{checkpoint.name} holds only what changed from {record['name']}, which {problem}; put it or a link there, "
        f"or put the {BASE} folder of its run beside it"
    )


def _places(checkpoint: Checkpoint, hint: str | None) -> Iterator[tuple[str, str | None]]:
    record = checkpoint.manifest.run["base"]
    folder = path_of(checkpoint.location)
    yield str(folder / BASE if folder.name == BASE else folder.parent / BASE), None
    has_relative = record["relative"] and not is_remote(folder)
    beside = os.path.normpath(folder.parent / record["relative"]) if has_relative else None
    for place in filter(None, [beside, record["name"], hint]):
        if place == str(folder):  # a kept base may name the place where it now lies itself
            continue
        if place == record["name"]:
            yield place, record.get("revision")
        yield place, None
        # A run that goes on removes its earlier best, but may have kept the checkpoint of that iteration.
        yield re.sub(r"best_step(\d+)$", r"global_step\1", place), None


def keep_base(model: StoredModel, run: RunFolder) -> None:
    """Give the run its own hard links to the base's files, which cost no space while the base is there too."""
    kept = run.path / BASE
    if _holds(kept, model):
        return
    if is_remote(kept):  # the bucket must outlive this host's disk, so it gets a copy
        if kept.exists():
            run.set_aside(kept, "superseded")
        run.atomic.begin(kept)
        for name, source in _all_files(model).items():
            copy_file(source, kept / name)
        run.atomic.commit(kept)
        return
    draft = run.atomic.draft_of(kept)
    try:
        if _fill(draft, model):
            if kept.exists():  # it is damaged, or belongs to an attempt that saved no checkpoint
                run.set_aside(kept, "superseded")
            run.atomic.commit(kept)
    finally:
        run.atomic.discard(kept)


def _all_files(model: StoredModel) -> dict[str, Path]:
    """Return the files of a model's own bases, and then its own, with any manifest last."""
    of_bases: dict[str, Path] = {}
    while isinstance(model, Overlay):
        if isinstance(model, OverBase):
            of_bases |= {f"{BASE}/{name}": file for name, file in _all_files(model.base.model).items()}
        model = model.inner
    return of_bases | model.files()


def _holds(folder: Path, model: StoredModel) -> bool:
    files = innermost(model).files()
    return all(is_file(folder / name) and _are_alike(source, folder / name) for name, source in files.items())


def _are_alike(source: Path, kept: Path) -> bool:
    if is_remote(source) or is_remote(kept):
        return source == kept or file_digest(source) == file_digest(kept)
    return kept.samefile(source) or filecmp.cmp(source, kept, False)


def _fill(folder: Path, model: StoredModel) -> bool:
    """Link or copy the model's files into a new folder, and return whether it now holds the model.

    Where there are no hard links, a checkpoint is copied, since its run may remove it at any time. Other models stay
    where they are: nothing of ours removes them, and a copy for each run would undo what LoRA saves.
    """
    folder.mkdir()
    while isinstance(model, Overlay):
        if isinstance(model, OverBase) and not _fill(folder / BASE, model.base.model):
            shutil.rmtree(folder / BASE)
        model = model.inner
    files = model.files()
    for name, source in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        is_rewritten_in_place = source.suffix == ".json"
        if is_rewritten_in_place or not _link(source, folder / name):
            if not is_rewritten_in_place and MANIFEST not in files:
                return False
            copy_file(source, folder / name)
            sync(folder / name)
    sync(folder)
    return bool(files)


def _link(source: Path, target: Path) -> bool:
    if is_remote(source):
        return False
    try:
        os.link(source.resolve(), target)
    except OSError:
        return False
    return True
