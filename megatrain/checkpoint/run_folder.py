"""The names in a run folder, its pointers, and what is kept. Only the first rank calls the methods that write."""

import json
import os
import re
import shutil
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from megatrain.config.migration import migrated
from megatrain.files import sync, write_atomically, write_json

FORMAT_VERSION = 1
_BEST_NAMES = ["best", "best_checkpointed_iteration.txt", "results.json"]
_REPLACED_NAMES = [
    "config.json",
    "test_results.json",
    "test_predictions.jsonl",
    "latest_checkpointed_iteration.txt",
    *_BEST_NAMES,
]


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.best = self.path / "best"

    def step(self, iteration: int) -> Path:
        return self.path / f"global_step{iteration}"

    def best_step(self, iteration: int) -> Path:
        return self.path / f"best_step{iteration}"

    def steps(self) -> list[Path]:
        """The checkpoints, newest first. One gets its name only when whole, so the pointers need not be trusted."""
        return self._numbered("global_step")

    def asides(self) -> list[Path]:
        """The checkpoints that were set aside, and that nothing reads."""
        return sorted(path for path in self.path.glob("*_step*.*") if re.match(r"(global|best)_step\d+\.", path.name))

    def has_saved(self) -> bool:
        return bool(self.steps()) or (self.path / "latest").exists()

    def has_begun(self) -> bool:
        return self.has_saved() or self.read_config() is not None

    def foreign_files(self) -> list[str]:
        """The names that a new run would replace here, unless an earlier start of megatrain made them."""
        return [] if self.read_config() else [name for name in _REPLACED_NAMES if os.path.lexists(self.path / name)]

    def read_config(self) -> dict[str, Any] | None:
        """None if there is none of megatrain's."""
        with suppress(OSError, ValueError, AttributeError, TypeError, RecursionError):
            config = json.loads((self.path / "config.json").read_bytes())
            if {"format_version", "settings"} <= config.keys():
                return migrated(config)
        return None

    def write_config(self, run: dict[str, Any]) -> None:
        write_json(self.path / "config.json", {"format_version": FORMAT_VERSION, **run})

    def point_latest(self, iteration: int) -> None:
        write_atomically(self.path / "latest", self.step(iteration).name)
        write_atomically(self.path / "latest_checkpointed_iteration.txt", str(iteration))

    def point_best(self, iteration: int, epoch: int | None, scores: dict[str, float | None]) -> None:
        """Swap the link, and only then remove what it pointed to."""
        if self.best.is_dir() and not self.best.is_symlink():  # a copy of the run that followed the link
            self.remove(self.best)
        link = self.path / ".best.tmp"
        link.unlink(missing_ok=True)
        link.symlink_to(self.best_step(iteration).name)
        os.replace(link, self.best)
        sync(self.path)
        write_atomically(self.path / "best_checkpointed_iteration.txt", str(iteration))
        when = {"iteration": iteration} | ({} if epoch is None else {"epoch": epoch})
        write_json(self.path / "results.json", {**scores, "type": "validation", **when})
        for folder in self._numbered("best_step"):
            if folder != self.best_step(iteration):
                self.remove(folder)

    def drop_best(self, reason: str) -> Path | None:
        """Leave the run with no best checkpoint. Its folder is set aside, and the new name returned."""
        target = self.best.resolve()
        aside = self.set_aside(target, reason) if target.is_dir() and target.parent == self.path.resolve() else None
        for name in _BEST_NAMES:
            (self.path / name).unlink(missing_ok=True)
        return aside

    def prune(self, last: int, every: int | None, as_of: int | None) -> None:
        """Keep the `last` newest, the multiples of `every`, and the newest that is no later than `as_of`."""
        iterations = [iteration_of(folder) for folder in self.steps()]
        spared = max((iteration for iteration in iterations if as_of is not None and iteration <= as_of), default=None)
        for iteration in iterations[last:]:
            if iteration != spared and not (every and iteration and iteration % every == 0):
                self.remove(self.step(iteration))

    def remove(self, folder: Path) -> None:
        """Rename first, so that a kill never leaves half a checkpoint under a checkpoint's name."""
        doomed = folder.with_name(f".{folder.name}.tmp")
        shutil.rmtree(doomed, ignore_errors=True)
        if folder.exists():
            shutil.rmtree(folder.rename(doomed))

    def set_aside(self, folder: Path, reason: str) -> Path:
        names = (f"{folder.name}.{reason}{number or ''}" for number in count())
        return folder.rename(next(self.path / name for name in names if not (self.path / name).exists()))

    def clear_drafts(self) -> None:
        """Remove what a kill left of unfinished saves and removals."""
        for draft in self.path.glob(".*_step*.tmp"):
            shutil.rmtree(draft, ignore_errors=True)
        for name in ["latest", *_REPLACED_NAMES]:
            for draft in self.path.glob(f".{name}.*tmp"):
                draft.unlink(missing_ok=True)

    def _numbered(self, stem: str) -> list[Path]:
        found = [path for path in self.path.glob(f"{stem}*") if re.fullmatch(rf"{stem}\d+", path.name)]
        return sorted(found, key=iteration_of, reverse=True)


def iteration_of(checkpoint: Path) -> int:
    return int(checkpoint.name.rpartition("_step")[2])
