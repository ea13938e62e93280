"""Decides which checkpoint a path means."""

from dataclasses import dataclass
from pathlib import Path

from megatrain.checkpoint.manifest import MANIFEST, DamagedCheckpoint
from megatrain.checkpoint.reader import Checkpoint
from megatrain.checkpoint.run_folder import RunFolder
from megatrain.distributed import Ranks
from megatrain.errors import InputError


@dataclass(frozen=True)
class Found:
    checkpoint: Checkpoint
    damaged: dict[Path, str]  # the newer ones that were passed over, each with its damage


def is_checkpoint(folder: Path) -> bool:
    """Whole or not."""
    return (folder / MANIFEST).exists() or any(folder.glob("rank*.safetensors"))


def find_newest(path: str | Path, flag: str, ranks: Ranks) -> Found:
    """The checkpoint that `path` is, or else the newest whole one of the run that it is."""
    run = RunFolder(path)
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


def find_weights(path: str | Path, flag: str, ranks: Ranks) -> Found:
    """As `find_newest`, but a run means its best checkpoint if it has a whole one."""
    best = RunFolder(path).best
    if not ranks.share(best.exists()):
        return find_newest(path, flag, ranks)
    try:
        return Found(Checkpoint(best, ranks), {})
    except DamagedCheckpoint as error:
        newest = find_newest(path, flag, ranks)
        return Found(newest.checkpoint, {best: str(error), **newest.damaged})
