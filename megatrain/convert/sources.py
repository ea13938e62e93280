"""The weights that a run depends on and does not train: a LoRA base, a teacher, or the reference of dpo.

A run records each by its fingerprint, and keeps a copy in its own folder. So it goes on the same whatever becomes of
the original. Without its copy it takes the original, but only if all of that is unchanged.
"""

import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from megatrain.checkpoint.copies import Copy, write_copy
from megatrain.checkpoint.reader import Checkpoint
from megatrain.checkpoint.run_folder import RunFolder
from megatrain.checkpoint.stored_model import Reading, StoredModel
from megatrain.checkpoint.writer import reporting_disk_errors
from megatrain.distributed.ranks import Ranks
from megatrain.errors import InputError
from megatrain.storage.paths import exists, is_remote, is_url, path_of

Opener = Callable[[str, Reading], StoredModel]


@dataclass(frozen=True)
class Source:
    """A model that a run depends on, and where it first came from."""

    model: StoredModel
    location: str
    revision: str | None

    @classmethod
    def of(cls, model: StoredModel) -> "Source":
        return cls(model, model.location, model.revision)

    def record(self, run: Path, ranks: Ranks) -> dict[str, Any]:
        """Return the entry for a manifest. Its relative path finds the original when both have been moved together."""
        is_local = os.path.isabs(self.location) and not is_remote(run)
        return {
            "location": self.location,
            "relative": os.path.relpath(self.location, run.resolve()) if is_local else None,
            "revision": self.revision,
            "fingerprint": self.model.fingerprint(ranks),
        }


@dataclass(frozen=True)
class Wanted:
    """A source that a checkpoint has recorded."""

    role: str  # what it is to the run, for messages
    folder: str  # the name of the run's copy
    record: Mapping[str, Any]
    tensors: Collection[str] | None = None  # those that the run needs, if not all
    as_is: bool = False  # whether the run read it as its `transformers` class

    @property
    def location(self) -> str:
        return self.record.get("location") or self.record["name"]


def find_source(checkpoint: Checkpoint, wanted: Wanted, open_model: Opener, ranks: Ranks, hint: str | None) -> Source:
    """Return the run's copy, or else the original. `hint` is where the user says that it is.

    The fingerprint decides, so a model that a strict import would refuse or read another way is tried both ways.
    """
    problems: dict[bool, str] = {}  # of the copy, and of the original
    places = ranks.share(list(dict.fromkeys(_places(checkpoint, wanted, hint))) if ranks.is_first else [])
    for (place, revision), is_strict in product(places, [True, False]):
        is_copy = path_of(place).name.startswith(wanted.folder)
        try:
            model = open_model(place, Reading(revision, wanted.as_is, is_strict))
            if model.has_fingerprint(wanted.record["fingerprint"], ranks, wanted.tensors):
                return Source(model, wanted.location, wanted.record.get("revision"))
            problems.setdefault(is_copy, "now holds other weights")
        except InputError as error:
            problems.setdefault(is_copy, f"does not open ({str(error).partition('; ')[0]})")
    of_copy = f"its run's {wanted.folder} {problems[True]}" if True in problems else f"its run has no {wanted.folder}"
    raise InputError(
        f"{checkpoint.name} needs {wanted.role}: {of_copy}, and {wanted.location} {problems.get(False, 'is gone')}; "
        "put one of the two back"
    )


def _places(checkpoint: Checkpoint, wanted: Wanted, hint: str | None) -> Iterator[tuple[str, str | None]]:
    """Yield the places that exist, and names on the hub, each with its revision."""
    folder = path_of(checkpoint.location)
    run = RunFolder(folder if folder.name == wanted.folder else folder.parent)  # version 2 nests a base's own base
    yield from ((str(copy), None) for copy in run.copies(wanted.folder))
    relative = None if is_remote(folder) else wanted.record.get("relative")
    beside = os.path.normpath(folder.parent / relative) if relative else None
    for place in filter(None, [beside, wanted.location, hint]):
        # A run that goes on removes its earlier best, but may have kept the checkpoint of that iteration.
        for each in [place, re.sub(r"best_step(\d+)$", r"global_step\1", place)]:
            is_on_the_hub = each == wanted.location and not (os.path.isabs(each) or is_url(each))
            if each != str(folder) and (is_on_the_hub or exists(path_of(each))):
                yield each, wanted.record.get("revision") if each == wanted.location else None


def keep_source(source: Source, run: RunFolder, name: str, ranks: Ranks, say: Callable[[str], None]) -> None:
    """Give the run its own copy, unless the source is that already. All ranks call this."""
    folder = run.path / name
    is_own = path_of(source.model.location).parent == run.path.resolve()
    if is_own and isinstance(source.model, Copy):
        return
    if is_own:  # a folder of version 2, whose files are hard links to the original's
        folder = run.path / f"{name}.copy"
    elif ranks.share(exists(folder)) and _is_copy_of(source.model, folder, ranks):  # an earlier attempt made it
        return
    with ranks.together(), reporting_disk_errors(folder):
        if ranks.is_first and exists(folder):
            aside = run.set_aside(folder, "superseded")
            say(f"warning: {folder} is damaged or holds other weights than {source.location}; it is now {aside.name}")
    write_copy(source.model, source.location, folder, ranks)


def _is_copy_of(model: StoredModel, folder: Path, ranks: Ranks) -> bool:
    with suppress(InputError):
        checkpoint = Checkpoint(folder, ranks)
        return checkpoint.is_copy and Copy(checkpoint).fingerprint(ranks) == model.fingerprint(ranks)
    return False
