"""The content of config.json, which each checkpoint repeats. docs/formats.md describes it."""

import os
import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

from megatrain.distributed.ranks import Ranks
from megatrain.models.calling import is_transformers
from megatrain.training.bitwise import stretches_of
from megatrain.training.build_model import ModelBundle
from megatrain.training.prepare import RunSpec
from megatrain.version import __version__


def identity(run_spec: RunSpec, bundle: ModelBundle, run: Path, ranks: Ranks) -> dict[str, Any]:
    """Return what the run is: its settings, its sources and its software. All ranks call this."""
    users = run_spec.deepspeed
    packages = ["torch", "numpy"] if run_spec.settings.engine.engine == "ddp" else ["torch", "deepspeed", "numpy"]
    versions = {name: version(name) for name in packages}
    settings = run_spec.settings.flat()
    lineage = run_spec.start_point.lineage(run_spec.settings.checkpoints, ranks)
    if pretrained := lineage["started_from"].get("load_pretrained"):
        settings["load_pretrained"] = pretrained["name"]
    return {
        "settings": settings,
        "given": run_spec.given,
        "given_in": os.getcwd(),
        **lineage,
        "deepspeed": {**users.rest, **({"scheduler": users.scheduler} if users.scheduler else {})},
        "built_in_model": run_spec.code.model is None,
        "transformers_config": run_spec.start_point.transformers_config if is_transformers(bundle.model) else None,
        "generation": weights.generation if (weights := run_spec.start_point.weights) else None,
        "published": weights.published if weights and is_transformers(bundle.model) else None,
        "base": bundle.base.record(run, ranks) if bundle.base else None,
        "by_epochs": run_spec.by_epochs,
        "labels": run_spec.data.labels,
        **({"recipe": run_spec.code.recipe} if run_spec.code.recipe else {}),
        **({"teacher": run_spec.teacher.record(run, ranks)} if run_spec.teacher else {}),
        **({"stretches": stretches} if (stretches := stretches_of(run_spec, ranks)) else {}),
        "ranks": ranks.size,
        "data": run_spec.data.fingerprints,
        "versions": {"megatrain": __version__, "python": platform.python_version(), **versions},
    }
