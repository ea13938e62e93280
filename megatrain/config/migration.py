"""Keeps a stored run on its own curve when a default changes.

A setting that changes a default is listed here, with the value that describes the runs stored before it existed. A
resume takes these settings from its checkpoint, unless a flag gives them.
"""

from typing import Any

BEFORE_THEY_EXISTED: dict[str, Any] = {
    "prepend_bos": False,
    "cut_long_rows": True,
    "strip_messages": True,
    "drop_unknown_characters": True,
    "router_aux_loss_coef": 0.0,
    "muon_scale_mode": "match_rms_adamw",
    "gentle_start": False,
}


def migrated(run: dict[str, Any]) -> dict[str, Any]:
    """Return the content of a stored config.json, or a manifest's copy of it, with today's settings."""
    return run | {"settings": BEFORE_THEY_EXISTED | run["settings"]}
