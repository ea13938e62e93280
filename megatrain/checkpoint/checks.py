"""Checks a run's folders before it starts: every rank must see them, and `--save` must not change an input."""

import os
import time
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from megatrain.checkpoint.finding import followed
from megatrain.checkpoint.run_folder import RunFolder
from megatrain.config.options import Choices, flag_of
from megatrain.config.values import named_files, split_name
from megatrain.distributed.launch import this_process
from megatrain.distributed.ranks import Ranks
from megatrain.errors import InputError
from megatrain.storage.paths import is_pattern, is_remote, is_url, matching_files

_DATA = ["data_path", "train_data", "valid_data", "test_data"]
_OTHERS = [
    "load_pretrained",
    "teacher",
    "tokenizer",
    "chat_template",
    "vocab_file",
    "merge_file",
    "config",
    "deepspeed_config",
]

_PATIENCE_SECONDS = 5  # a network filesystem may show a new file late


def check_inputs(choices: Choices, save: str) -> None:
    run = RunFolder(save)
    own = run.path.resolve()
    for setting, name in _inputs(choices):
        path = followed(name).resolve()
        if not path.exists():
            continue
        if run.writes(path) or (setting == "load_pretrained" and path == own):
            raise InputError(
                f"{flag_of(setting)} {name} would be changed or removed by a run in --save {save}; choose another "
                "--save, or copy it out of that folder"
            )
        if setting in _DATA and _reads(path, own):
            raise InputError(
                f"--save {save} lies in {flag_of(setting)} {name}, so the run's own files would be read as data; "
                "choose a --save outside that folder"
            )


def _inputs(choices: Choices) -> Iterator[tuple[str, str]]:
    for setting in [*_DATA, *_OTHERS]:
        value = choices[setting].value if setting in choices else ()
        names = [value] if isinstance(value, str) else list(value or ())
        if setting == "valid_data":
            names = list(named_files(names, "--valid-data").values())
        for name in (split_name(name)[1] if setting == "data_path" else name for name in names):
            yield from ((setting, str(each)) for each in _named_by(name))


def _named_by(name: str) -> list[Path] | list[str]:
    """Return what a name or a glob means. A remote glob is left out, since checking its files would take minutes."""
    if not is_pattern(name):
        return [name]
    return [] if is_url(name) else matching_files(name)


def _reads(data: Path, run: Path) -> bool:
    """Return whether reading `data` would read `run`. A folder is read at any depth, except for hidden folders."""
    if is_remote(data) != is_remote(run):
        return False
    return run.is_relative_to(data) and not any(part.startswith(".") for part in run.relative_to(data).parts)


def check_written_by_all(folder: str, flag: str, ranks: Ranks) -> None:
    """Raise unless all ranks see a probe file that rank 0 writes in the folder, or in its nearest existing parent."""
    if is_url(folder):
        return
    path = Path(folder).expanduser().absolute()
    place = next(each for each in [path, *path.parents] if os.path.isdir(each))
    steps_up, name = ranks.share((len(path.parts) - len(place.parts), f".megatrain-{uuid.uuid4().hex}"))
    probe = Path(*path.parts[: max(1, len(path.parts) - steps_up)], name)
    try:
        if ranks.is_first:
            with suppress(OSError):  # the first save's own message is clearer
                probe.touch()
        if ranks.share(os.path.exists(probe)):
            _refuse_unless(_appears(probe), f"{flag} {folder}", ranks)
    finally:
        with suppress(OSError):
            probe.unlink()


def check_seen_by_all(name: str, flag: str, ranks: Ranks) -> None:
    """Raise if rank 0 finds the path `name` and another rank does not. `name` need not be a path at all."""
    exists = os.path.exists(os.path.expanduser(name))
    if ranks.share(exists):
        _refuse_unless(exists, f"{flag} {name}", ranks)


def _appears(probe: Path) -> bool:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not os.path.exists(probe) and time.monotonic() < deadline:
        time.sleep(0.1)
        with suppress(OSError):
            os.listdir(probe.parent)  # which makes NFS ask again
    return os.path.exists(probe)


def _refuse_unless(is_seen: bool, what: str, ranks: Ranks) -> None:
    per_rank = ranks.gather(None if is_seen else this_process())
    if blind := [(rank, process) for rank, process in enumerate(per_rank) if process]:
        raise InputError(
            f"{what} is not shared: rank {blind[0][0]} ({blind[0][1]}) does not see what rank 0 has there; give a "
            "folder on a filesystem that every host mounts at that path"
        )
