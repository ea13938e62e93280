"""Makes a folder appear or vanish all at once: on a disk by renaming it, and in a bucket by one small write."""

import errno
import shutil
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from megatrain.checkpoint.manifest import MANIFEST
from megatrain.errors import DeletionRefused
from megatrain.storage import s3
from megatrain.storage.copies import copy_file
from megatrain.storage.paths import file_system, is_file, is_remote, remote_files
from megatrain.utils.files import sync

_DELETIONS_AT_ONCE = 32
_warned: set[str] = set()


@contextmanager
def _tidying(run: Path) -> Iterator[None]:
    """Run a block that only frees room, so that a denied deletion is a warning, once for a run."""
    try:
        yield
    except DeletionRefused as error:
        if str(run) not in _warned:
            _warned.add(str(run))
            print(f"warning: {error}. Until then, old checkpoints stay in {run}", file=sys.stderr)


def _hidden(folder: Path) -> Path:
    return folder.with_name(f".{folder.name}.tmp")


class OnDisk:
    """A folder is written under a hidden name."""

    def draft_of(self, folder: Path) -> Path:
        """Return where the folder's files are written, between `begin` and `commit`."""
        return _hidden(folder)

    def begin(self, folder: Path) -> None:
        self.discard(folder)
        _hidden(folder).mkdir()

    def commit(self, folder: Path) -> None:
        _hidden(folder).rename(folder)
        sync(folder.parent)

    def discard(self, folder: Path) -> None:
        """Remove what has been written of a folder that was not committed."""
        shutil.rmtree(_hidden(folder), ignore_errors=True)

    def remove(self, folder: Path) -> None:
        self.discard(folder)
        if folder.exists():
            shutil.rmtree(folder.rename(_hidden(folder)))

    def prune(self, folder: Path) -> None:
        """Remove a folder that does no harm if the store insists on keeping it."""
        with _tidying(folder.parent):
            self.remove(folder)

    def move(self, source: Path, target: Path) -> None:
        source.rename(target)

    def is_draft(self, folder: Path) -> bool:
        """Return whether what lies under the folder's own name was never committed."""
        return False

    def listed(self, parent: Path) -> list[Path]:
        """Return the entries of a folder, apart from drafts."""
        return [path for path in parent.glob("*") if not path.name.startswith(".")]

    def clear_drafts(self, parent: Path, patterns: list[str]) -> None:
        for draft in (draft for pattern in patterns for draft in parent.glob(f".{pattern}.tmp")):
            shutil.rmtree(draft, ignore_errors=True)

    def copy(self, source: Path, folder: Path, last: str = MANIFEST) -> None:
        """Copy a folder from anywhere. Without its `last` file, no reader takes it for whole."""
        self.begin(folder)
        files = remote_files(source) if is_remote(source) else list(filter(Path.is_file, source.rglob("*")))
        for file in sorted(files, key=lambda file: file == source / last):
            copy_file(file, self.draft_of(folder) / str(file.relative_to(source)))
        self.commit(folder)


class InBucket(OnDisk):
    """A folder is written in place, beside an empty object of the hidden name. Its manifest comes last, and commits it.

    So a folder with no manifest is a draft if it has that marker, and is damaged if it has none.
    """

    def draft_of(self, folder: Path) -> Path:
        return folder

    def begin(self, folder: Path) -> None:
        if is_file(folder / MANIFEST):
            raise FileExistsError(errno.EEXIST, "a checkpoint is there already")
        _hidden(folder).write_bytes(b"")
        with _tidying(folder.parent):  # the manifest names the files that count
            self._empty(folder)

    def commit(self, folder: Path) -> None:
        with _tidying(folder.parent):
            _hidden(folder).unlink(missing_ok=True)

    def discard(self, folder: Path) -> None:
        """Leave it to the next start, since the server may be what has failed."""

    def remove(self, folder: Path) -> None:
        if folder.exists():
            _hidden(folder).write_bytes(b"")
            (folder / MANIFEST).unlink(missing_ok=True)
            self._empty(folder)
            self.commit(folder)

    def move(self, source: Path, target: Path) -> None:
        if is_file(source):
            copy_file(source, target)
            source.unlink()
        else:
            self.copy(source, target)
            self.remove(source)

    def is_draft(self, folder: Path) -> bool:
        return is_file(_hidden(folder)) and not is_file(folder / MANIFEST)

    def listed(self, parent: Path) -> list[Path]:
        names = self._names_in(parent)
        drafts = {name for name in names if f".{name}.tmp" in names and self.is_draft(parent / name)}
        return [parent / name for name in names - drafts if not name.startswith(".")]

    def clear_drafts(self, parent: Path, patterns: list[str]) -> None:
        for marker in map(Path, self._names_in(parent)):
            if any(marker.match(f".{pattern}.tmp") for pattern in patterns):
                with _tidying(parent):
                    if not is_file((folder := parent / marker.stem[1:]) / MANIFEST):
                        self._empty(folder)
                    self.commit(folder)
        with suppress(OSError):  # these take permissions of their own, and some stores lack the calls
            logs = ["train.log", "metrics.jsonl", "ranks.jsonl", "tensorboard", "profile"]
            s3.abort_uploads(*file_system(parent), [*patterns, *logs])

    def _names_in(self, parent: Path) -> set[str]:
        system, name = file_system(parent)
        with suppress(FileNotFoundError):
            return {each.rstrip("/").rpartition("/")[2] for each in system.ls(name, detail=False) if each != name}
        return set()

    def _empty(self, folder: Path) -> None:
        from megatrain.storage.literal import delete, listing

        system, name = file_system(folder)
        with ThreadPoolExecutor(_DELETIONS_AT_ONCE) as pool:
            list(pool.map(partial(delete, system), [f"{name}/{inner}" for inner in listing(system, name)]))
        if not system.exists(name):
            return
        if s3.serves(system):
            delete(system, f"{name}/")  # the empty object by which a console shows a folder
            return
        for inner in sorted(listing(system, name, with_folders=True), reverse=True):
            system.rmdir(f"{name}/{inner}")
        with suppress(FileNotFoundError):
            system.rmdir(name)


def atomic_for(path: Path) -> OnDisk:
    return InBucket() if is_remote(path) else OnDisk()
