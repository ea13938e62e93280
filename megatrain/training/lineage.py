"""Records the weights that a run started from, and refuses a resume that names others."""

import os
from contextlib import closing, suppress
from typing import Any

from megatrain.checkpoint.finding import find_newest, followed, is_checkpoint
from megatrain.checkpoint.reader import Checkpoint
from megatrain.checkpoint.run_folder import RunFolder
from megatrain.checkpoint.stored_model import Reading, StoredModel
from megatrain.config.options import flag_of
from megatrain.convert.loading import is_on_the_hub, open_weights, with_base
from megatrain.distributed.ranks import Ranks
from megatrain.errors import InputError
from megatrain.storage.paths import path_of
from megatrain.tasks.registry import has_reference

Start = dict[str, Any]  # what `load` or `load_pretrained` named when the run began


def record_start(name: str, weights: StoredModel, ranks: Ranks) -> Start:
    run = _run_named_by(name)
    return {
        "name": name,
        "location": weights.location,
        "revision": weights.revision,
        "fingerprint": weights.fingerprint(ranks),
        "run": str(run.path.resolve()) if run else None,
        "run_id": _id_of(run) if run else None,
    }


def starts_of(checkpoint: Checkpoint) -> dict[str, Start]:
    """Return what the run started from, by setting. A checkpoint from before version 3 knows only the names."""
    if "started_from" in checkpoint.manifest.run:
        return checkpoint.manifest.run["started_from"]
    names = {setting: checkpoint.settings.get(setting) for setting in ["load", "load_pretrained"]}
    return {setting: {"name": name} for setting, name in names.items() if name}


def check_start(checkpoint: Checkpoint, setting: str, name: str, ranks: Ranks) -> str | None:
    """Raise unless `name` means the weights that the run began with, or the place or the run that they came from.

    A run that depends on those weights has them for itself, and so goes on if their place now holds others. That
    returns a warning.
    """
    start = starts_of(checkpoint).get(setting)
    flag = flag_of(setting)
    if start and ranks.share(_is_same_by_name(start, name)):
        return None
    if start:
        is_same = _holds(start, setting, name, Reading(as_is=checkpoint.is_unconverted), ranks)
        is_in_place = ranks.share(str(followed(name).resolve()) in (start.get("location"), start.get("run")))
        if is_same or (is_same is None and (is_in_place or name == start["name"])):
            return None
        depends_on_them = checkpoint.manifest.run.get("base") or has_reference(checkpoint.settings.get("task"))
        if is_in_place and setting == "load_pretrained" and depends_on_them:
            return f"warning: {flag} {name} now holds other weights; this run goes on from those that it began with"
        if is_in_place:
            raise InputError(
                f"{flag} {name} would not be used: it now holds other weights than those that {checkpoint.folder} "
                f"began from; leave {flag} out to go on with that run, or choose another --save for a new one"
            )
    began = f"from other weights, those of {start.get('location', start['name'])}" if start else "without it"
    raise InputError(
        f"{flag} {name} would not be used: {checkpoint.folder} is resumed, and its run began {began}; leave "
        f"{flag} out to go on with that run, or choose another --save for a new one"
    )


def _holds(start: Start, setting: str, name: str, reading: Reading, ranks: Ranks) -> bool | None:
    """Return whether `name` holds the weights of this start, or None if it can't be opened."""
    if os.path.isabs(start.get("location", "")) and name == start["name"] and ranks.any(not followed(name).exists()):
        return None  # and it is not to be looked for on the hub
    if (weights := _opened(setting, name, reading, ranks)) is None:
        return None
    with closing(weights):
        if "fingerprint" in start:
            return weights.has_fingerprint(start["fingerprint"], ranks)
        original = _opened(setting, start["name"], reading, ranks)
        return original is None or original.fingerprint(ranks) == weights.fingerprint(ranks)


def _is_same_by_name(start: Start, name: str) -> bool:
    """Compare by name: a model on the hub, a run and a run's best stay the same choice when their weights change."""
    if "fingerprint" not in start:
        return followed(name).resolve() == followed(start["name"]).resolve()
    if name == start["location"] and is_on_the_hub(name):
        return True
    run = _run_named_by(name)
    if run is None or start["run"] is None:
        return False
    is_in_place = str(run.path.resolve()) == start["run"]
    if not start["run_id"]:
        return is_in_place
    # A copy has the same id, and may have trained on. Only a run that has left its place has merely moved.
    has_moved = _id_of(RunFolder(start["run"])) != start["run_id"]
    return _id_of(run) == start["run_id"] and (is_in_place or has_moved)


def _opened(setting: str, name: str, reading: Reading, ranks: Ranks) -> StoredModel | None:
    with suppress(InputError):
        if setting == "load":
            return with_base(find_newest(name, "--load", ranks).checkpoint, ranks)
        return open_weights(name, "--load-pretrained", ranks, reading=reading)[0]
    return None


def _run_named_by(name: str) -> RunFolder | None:
    """Return the run, if `name` is its folder or its `best`, and not one fixed checkpoint."""
    path = path_of(name)
    if path.name == "best" and RunFolder(path.parent).find_best():
        return RunFolder(path.parent)
    return RunFolder(path) if not is_checkpoint(path) and RunFolder(path).read_config() else None


def _id_of(run: RunFolder) -> str | None:
    return (run.read_config() or {}).get("run_id")
