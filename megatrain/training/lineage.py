"""Records the weights that a run started from, and refuses a resume that names others."""

import os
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

Start = dict[str, Any]  # what `load` or `load_pretrained` named when the run began


def record_start(name: str, weights: StoredModel) -> Start:
    run = _run_named_by(name)
    return {
        "name": name,
        "location": weights.location,
        "revision": weights.revision,
        "fingerprint": weights.fingerprint(weights.shapes()),
        "run": str(run.path.resolve()) if run else None,
        "run_id": _id_of(run) if run else None,
    }


def starts_of(checkpoint: Checkpoint) -> dict[str, Start]:
    """Return what the run started from, by setting. A checkpoint from before version 3 knows only the names."""
    if "started_from" in checkpoint.manifest.run:
        return checkpoint.manifest.run["started_from"]
    names = {setting: checkpoint.settings.get(setting) for setting in ["load", "load_pretrained"]}
    return {setting: {"name": name} for setting, name in names.items() if name}


def check_start(checkpoint: Checkpoint, setting: str, name: str, ranks: Ranks) -> None:
    """Raise unless `name` means the weights that the run began with, or the run that they came from."""
    start = starts_of(checkpoint).get(setting)
    flag = flag_of(setting)
    reading = Reading(as_is=checkpoint.transformers_config is not None)
    if start is None or not _is_same(start, setting, name, reading, ranks):
        began = f"from other weights, those of {start.get('location', start['name'])}" if start else "without it"
        raise InputError(
            f"{flag} {name} would not be used: {checkpoint.folder} is resumed, and its run began {began}; leave "
            f"{flag} out to go on with that run, or choose another --save for a new one"
        )


def _is_same(start: Start, setting: str, name: str, reading: Reading, ranks: Ranks) -> bool:
    if ranks.share(_is_same_by_name(start, name)):
        return True
    now = _fingerprint(setting, name, reading, ranks)
    if now is None:  # the weights may be gone by now, and the same command still has to resume
        return name == start["name"] or os.path.abspath(name) in (start.get("location"), start.get("run"))
    if "fingerprint" in start:
        return now == start["fingerprint"]
    return _fingerprint(setting, start["name"], reading, ranks) in (None, now)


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


def _fingerprint(setting: str, name: str, reading: Reading, ranks: Ranks) -> str | None:
    """Return the fingerprint of the weights that `name` means, or None if they can't be opened."""
    try:
        if setting == "load":
            weights = with_base(find_newest(name, "--load", ranks).checkpoint, ranks)
        else:
            weights, _ = open_weights(name, "--load-pretrained", ranks, reading=reading)
        with ranks.together():
            fingerprint = weights.fingerprint(weights.shapes())
    except InputError:
        return None
    weights.close()
    return fingerprint


def _run_named_by(name: str) -> RunFolder | None:
    """Return the run, if `name` is its folder or its `best`, and not one fixed checkpoint."""
    path = path_of(name)
    if path.name == "best" and RunFolder(path.parent).find_best():
        return RunFolder(path.parent)
    return RunFolder(path) if not is_checkpoint(path) and RunFolder(path).read_config() else None


def _id_of(run: RunFolder) -> str | None:
    return (run.read_config() or {}).get("run_id")
