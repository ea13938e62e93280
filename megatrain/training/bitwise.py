"""What a bitwise run records of itself, and which changes to it round otherwise."""

from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

from megatrain.config.options import flag_of, options_of
from megatrain.config.settings import ParallelSettings
from megatrain.distributed.ranks import Ranks
from megatrain.training.prepare import RunSpec
from megatrain.utils import hardware

ROUNDING_SETTINGS = [
    *("bitwise", "bitwise_threads", "micro_batch_size", "precision", "compile", "tf32"),
    *("checkpoint_activations", "recompute_granularity", *options_of(ParallelSettings)),
]


def facts_for_replay(run_spec: RunSpec, ranks: Ranks) -> dict[str, Any]:
    """Return the kind of device, and the flags as they were given, from which a replay makes the same run."""
    given = run_spec.choices and {name: choice.value for name, choice in run_spec.choices.items()}
    return {"device": hardware.make_of(ranks.device), "request": given}


def other_roundings(run: Mapping[str, Any], settings: Mapping[str, Any], ranks: Ranks) -> list[str]:
    """Return what makes this start round otherwise than a stored `run` did, if that was bitwise."""
    if not run["settings"].get("bitwise"):
        return []
    causes = [flag_of(name) for name in ROUNDING_SETTINGS if run["settings"][name] != settings[name]]
    if run["device"] != hardware.make_of(ranks.device):
        causes.append(f"device than {run['device']}")
    if run["versions"]["torch"] != version("torch"):
        causes.append(f"torch than {run['versions']['torch']}")
    return causes
