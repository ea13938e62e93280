"""Decides which checkpoint a path means."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from megatrain.checkpoint.manifest import MANIFEST, DamagedCheckpoint
from megatrain.checkpoint.reader import Checkpoint
from megatrain.checkpoint.run_folder import RunFolder, iteration_of
from megatrain.distributed.ranks import Ranks
from megatrain.errors import InputError
from megatrain.storage.paths import path_of


@dataclass(frozen=True)
class Found:
    checkpoint: Checkpoint
    damaged: dict[Path, str]  # the newer ones that were passed over, each with its damage


def is_checkpoint(folder: Path) -> bool:
    """Return whether the folder is a checkpoint, whole or damaged."""
    return (folder / MANIFEST).exists() or any(folder.glob("rank*.safetensors"))


def followed(path: str | Path) -> Path:
    """Return the path itself or, for a `RUN/best` whose link is missing or stale, the folder that it stands for."""
    path = path_of(path)
    if path.name == "best" and (path.is_symlink() or not path.is_dir()):
        return RunFolder(path.parent).find_best() or path
    return path


def find_newest(path: str | Path, flag: str, ranks: Ranks) -> Found:
    """Return the checkpoint that `path` is, or else the newest whole one of the run that it is."""
    run = RunFolder(ranks.share(followed(path)))
    candidates = ranks.share([run.path] if is_checkpoint(run.path) else run.steps())
    if not candidates:
        if run.has_saved():
            raise InputError(
                f"{run.path / 'latest'} names a checkpoint that is gone; restore it, or start anew in another folder"
            )
        problem = "holds no checkpoint" if run.path.is_dir() else "is not a folder"
        raise InputError(f"{flag} {path} {problem}; give a run folder, or a checkpoint in one")
    damaged: dict[Path, str] = {}
    for folder in candidates:
        try:
            return Found(Checkpoint(folder, ranks), damaged)
        except DamagedCheckpoint as error:
            damaged[folder] = str(error)
    raise InputError(
        f"{flag} {path} holds no whole checkpoint of megatrain: {damaged[candidates[0]]}; "
        "restore it from a copy, or use another folder"
    )


def open_best(run: RunFolder, best: Path, ranks: Ranks) -> Checkpoint:
    """Open the run's `best`. If that is damaged, a copy of it that is whole stands in."""
    try:
        return Checkpoint(best, ranks)
    except DamagedCheckpoint:
        if (copy := ranks.share(run.copy_of_best())) not in (None, best):
            with suppress(DamagedCheckpoint):
                if (checkpoint := Checkpoint(copy, ranks)).manifest.iteration == iteration_of(best):
                    return checkpoint
        raise


def find_weights(path: str | Path, flag: str, ranks: Ranks) -> Found:
    """Return the checkpoint that `path` is, or the best of the run that it is, or else that run's newest.

    If that is damaged, only a checkpoint of the same iteration may stand in for it: any other has other weights.
    """
    run = RunFolder(path)
    best = ranks.share(run.find_best())
    if best is None:
        found = find_newest(path, flag, ranks)
        if found.damaged:
            raise InputError(
                f"the newest checkpoint of {path} is damaged: {next(iter(found.damaged.values()))}; restore it, or "
                f"name an earlier one, such as {found.checkpoint.folder}"
            )
        return found
    try:
        return Found(open_best(run, best, ranks), {})
    except DamagedCheckpoint as error:
        damage = str(error)
    tagged, steps = ranks.share((best.resolve(), run.steps()))
    if re.fullmatch(r"best_step\d+", tagged.name):
        with suppress(DamagedCheckpoint):
            return Found(Checkpoint(run.step(iteration_of(tagged)), ranks), {best: damage})
    another = f", or name another checkpoint, such as {steps[0]}" if steps else ""
    raise InputError(f"the best checkpoint of {path} is damaged: {damage}; restore it{another}")
