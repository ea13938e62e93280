"""`megatrain checkpoints`."""

import json
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from pathlib import Path

from megatrain.checkpoint.finding import followed, is_checkpoint
from megatrain.checkpoint.manifest import MANIFEST, DamagedCheckpoint
from megatrain.checkpoint.reader import Checkpoint
from megatrain.checkpoint.run_folder import BASE, TEACHER, RunFolder, is_interim
from megatrain.config.options import Choices, build
from megatrain.config.tools import CheckpointsSettings
from megatrain.distributed.ranks import Ranks
from megatrain.errors import InputError, MegatrainError
from megatrain.storage.paths import exists
from megatrain.utils.files import finite
from megatrain.utils.wording import counted


@dataclass(frozen=True)
class Entry:
    name: str
    whole: bool
    damage: str | None = None
    iteration: int | None = None
    bytes: int | None = None
    saved: str | None = None
    layout: str | None = None
    scores: dict[str, float] | None = None
    interim: bool = False


def run(choices: Choices) -> None:
    settings = build(CheckpointsSettings, choices)
    folder = RunFolder(followed(settings.run))
    if not (is_checkpoint(folder.path) or folder.has_begun()):
        problem = "holds no run of megatrain" if folder.path.is_dir() else "is not a folder"
        raise InputError(f"{settings.run} {problem}; give the folder that was named with --save")
    steps = _checked([folder.path] if is_checkpoint(folder.path) else folder.steps()[::-1])
    entries = steps + _best(folder)
    entries += _checked([copy for name in (BASE, TEACHER) for copy in folder.copies(name)[:1] if is_checkpoint(copy)])
    resumes = next((entry.name for entry in reversed(steps) if entry.whole), None)
    asides = [path.name for path in folder.asides()]
    if settings.json:
        listed = [finite(asdict(entry)) for entry in entries]
        print(json.dumps({"checkpoints": listed, "resumes_from": resumes, "set_aside": asides}))
    else:
        lines = [*map(_line, entries), *(f"{name:<20} set aside: nothing reads it" for name in asides)]
        print("\n".join([*lines, f"a resume starts from {resumes}" if resumes else "there is nothing to resume from"]))
    if damaged := [entry.name for entry in entries if not entry.whole]:
        raise MegatrainError(f"damaged in {settings.run}: {', '.join(damaged)}")
    if not steps and folder.has_saved():
        raise MegatrainError(f"{folder.path / 'latest'} names a checkpoint that is gone")


def _best(run: RunFolder) -> list[Entry]:
    if (folder := run.find_best()) is None:
        return []
    if entries := _checked([folder]):
        return [replace(entries[0], name="best")]
    if run.find_best() != folder:  # a live run has just replaced it
        return _best(run)
    return [Entry("best", False, f"{folder} is missing")]


def _checked(folders: list[Path]) -> list[Entry]:
    entries = []
    for folder in folders:
        try:
            entries.append(_entry(folder))
        except (InputError, FileNotFoundError) as error:
            if not exists(folder):  # a live run has just removed it
                continue
            if not isinstance(error, DamagedCheckpoint):
                raise
            entries.append(Entry(folder.name, False, str(error)))
    return entries


def _entry(folder: Path) -> Entry:
    manifest = Checkpoint(folder, Ranks()).manifest
    run, settings = manifest.run, manifest.run["settings"]
    if original := run.get("copy_of"):
        layout = f"a copy of {original['location']}"
    else:
        layout = f"{counted(run['ranks'], 'rank')}, ZeRO-{settings['zero_stage']}, {settings['precision']}"
    return Entry(
        folder.name,
        whole=True,
        iteration=manifest.iteration,
        bytes=sum(file["bytes"] for file in manifest.files.values()),
        saved=datetime.fromtimestamp((folder / MANIFEST).stat().st_mtime).isoformat(" ", "seconds"),
        layout=layout,
        scores=manifest.scores,
        interim=is_interim(folder),
    )


def _line(entry: Entry) -> str:
    if not entry.whole:
        return f"{entry.name:<20} damaged: {entry.damage}"
    facts = [f"iteration {entry.iteration:<7}", f"{(entry.bytes or 0) / 2**20:>9,.1f} MB", entry.saved, entry.layout]
    scores = [f"{name} {value:.4f}" for name, value in (entry.scores or {}).items()]
    fate = "interim: the next save replaces it" if entry.interim else None
    return "  ".join(filter(None, [f"{entry.name:<20} whole", *facts, *scores, fate]))
