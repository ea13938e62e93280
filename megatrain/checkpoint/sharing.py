"""Checks that all ranks see the same folders. A checkpoint is written by all, and any may read any part of it."""

import os
import time
import uuid
from contextlib import suppress
from pathlib import Path

from megatrain.distributed.launch import this_process
from megatrain.distributed.ranks import Ranks
from megatrain.errors import InputError

_PATIENCE_SECONDS = 5  # a network filesystem may show a new file late


def check_written_by_all(folder: str, flag: str, ranks: Ranks) -> None:
    """Raise unless all ranks see a probe file that rank 0 writes in the folder, or in its nearest existing parent."""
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
