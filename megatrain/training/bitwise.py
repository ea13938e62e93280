"""What a bitwise run records of itself for `replay`, and which changes to it round otherwise."""

from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

from megatrain.config.options import flag_of
from megatrain.config.settings import options_with
from megatrain.distributed.ranks import Ranks
from megatrain.training.run_spec import RunSpec
from megatrain.utils import hardware

Stretch = dict[str, Any]  # of a run, over which nothing changed that its bits depend on

# A replay takes the passes from the batch sizes, and the skipped iterations from the log.
_NOT_REPEATED = {*options_with("control"), "gradient_accumulation_steps", "skip_iterations"}
_LEAVE_THE_BITS = {*_NOT_REPEATED, *options_with("none")}
_SETTLED = [
    "bitwise",
    "bitwise_threads",
    "micro_batch_size",
    "global_batch_size",
    "precision",
    "compile",
    "sequence_parallel",
]


def stretches_of(run_spec: RunSpec, ranks: Ranks) -> list[Stretch]:
    """Return the stretches of a run that is or has been bitwise, with any that this start begins."""
    checkpoint, settings = run_spec.start_point.checkpoint, run_spec.settings.flat()
    earlier = checkpoint.manifest.run.get("stretches", []) if checkpoint else []
    changed = [name for name in run_spec.start_point.changes(settings) if name not in _LEAVE_THE_BITS]
    if not (earlier or settings["bitwise"]) or (
        earlier and not changed and earlier[-1]["kernels"] == kernels_of(ranks)
    ):
        return earlier
    after = checkpoint.manifest.iteration if checkpoint else 0
    request = None
    if not run_spec.code.has_objects:
        request = {name: choice.value for name, choice in run_spec.asked.choices.items() if name not in _NOT_REPEATED}
        request |= {name: settings[name] for name in [*_SETTLED, "lr_schedule_start"]}
    own = {"after": after, "changed": changed, "request": request, "scheduler": run_spec.request.deepspeed.scheduler}
    own |= {"inputs": inputs_of(run_spec, ranks), "kernels": kernels_of(ranks)}
    return [*(stretch for stretch in earlier if stretch["after"] < after), own]


def inputs_of(run_spec: RunSpec, ranks: Ranks) -> dict[str, Any]:
    """Return the fingerprints of what a run reads, by the flags that name it."""
    pretrained = run_spec.start_point.lineage["started_from"]
    return {
        "train_data" if run_spec.data.has_epochs else "data_path": [
            each["fingerprint"] for each in run_spec.data.fingerprints
        ],
        "load_pretrained": pretrained.get("load_pretrained", {}).get("fingerprint"),
        "teacher": run_spec.teacher.model.fingerprint(ranks) if run_spec.teacher else None,
    }


def changed_inputs(stretch: Stretch, run_spec: RunSpec, ranks: Ranks) -> list[str]:
    """Return the flags whose content is not what the stretch read."""
    teacher = run_spec.teacher.model if run_spec.teacher else None
    models = {"load_pretrained": run_spec.start_point.pretrained, "teacher": teacher}

    def is_same(name: str, now: Any, before: Any) -> bool:
        return model.has_fingerprint(before, ranks) if (model := models.get(name)) and before else now == before

    return [name for name, now in inputs_of(run_spec, ranks).items() if not is_same(name, now, stretch["inputs"][name])]


def kernels_of(ranks: Ranks) -> dict[str, str]:
    return {"device": hardware.make_of(ranks.device), "torch": version("torch")}


def other_kernels(stretch: Stretch, ranks: Ranks) -> list[str]:
    now = kernels_of(ranks)
    return [f"{name} than {before}" for name, before in stretch["kernels"].items() if before != now[name]]


def rounding_notice(run: Mapping[str, Any], settings: Mapping[str, Any], ranks: Ranks) -> list[str]:
    """Return a line that says why this start rounds otherwise than a stored `run` did, if that was bitwise."""
    if not (before := run["settings"])["bitwise"]:
        return []
    causes = [flag_of(name) for name in options_with("rounding") if before.get(name, settings[name]) != settings[name]]
    causes += other_kernels(run["stretches"][-1], ranks)
    if settings["bitwise"] and not causes:
        return []
    why = f"with another {' and '.join(causes)}" if settings["bitwise"] else "without --bitwise"
    return [f"  {why}, the run follows its curve to rounding, and not bit for bit"]
