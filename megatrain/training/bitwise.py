"""What a bitwise run records of itself for `replay`, and which changes to it round otherwise."""

from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

from megatrain.config.options import flag_of, options_of
from megatrain.config.settings import ParallelSettings, ReportSettings
from megatrain.distributed.ranks import Ranks
from megatrain.training.prepare import RunSpec
from megatrain.utils import hardware

Stretch = dict[str, Any]  # of a run, over which nothing changed that its bits depend on

# These only say where a run writes, when it stops, and which iterations it leaves out, as its log also does.
OF_ONE_START = {
    *("unset", "keep_sources"),
    *("config", "deepspeed_config", "save", "load", "save_interval", "keep_last", "keep_every", "tensorboard_dir"),
    *(name for name in options_of(ReportSettings) if name.startswith(("wandb_", "profile_", "sample_"))),
    *("exit_interval", "exit_duration_in_mins", "early_stopping_patience", "gradient_accumulation_steps"),
    *("max_rollbacks", "spike_threshold", "spike_patience", "skip_iterations"),
}
_LEAVE_THE_BITS = {
    *OF_ONE_START,
    *("engine", "zero_stage", "log_interval", "num_workers", "data_cache_path", "data_cache_mb", "save_buffer_mb"),
    *("distributed_timeout_minutes", "max_skipped_in_a_row", "save_epoch"),
}
_ROUNDING = [
    *("bitwise_threads", "micro_batch_size", "precision", "compile", "tf32"),
    *("checkpoint_activations", "recompute_granularity", *options_of(ParallelSettings)),
]
_SETTLED = ["bitwise", "bitwise_threads", "micro_batch_size", "global_batch_size", "precision", "compile"]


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
    if run_spec.choices is not None:
        request = {name: choice.value for name, choice in run_spec.choices.items() if name not in OF_ONE_START}
        request |= {name: settings[name] for name in [*_SETTLED, "lr_schedule_start"]}
    own = {"after": after, "changed": changed, "request": request, "scheduler": run_spec.deepspeed.scheduler}
    own |= {"inputs": inputs_of(run_spec, ranks), "kernels": kernels_of(ranks)}
    return [*(stretch for stretch in earlier if stretch["after"] < after), own]


def inputs_of(run_spec: RunSpec, ranks: Ranks) -> dict[str, Any]:
    """Return the fingerprints of what a run reads, by the flags that name it."""
    pretrained = run_spec.start_point.lineage(run_spec.settings.checkpoints, ranks)["started_from"]
    return {
        "train_data" if run_spec.by_epochs else "data_path": [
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
    if not run["settings"]["bitwise"]:
        return []
    causes = [flag_of(name) for name in _ROUNDING if run["settings"][name] != settings[name]]
    causes += other_kernels(run["stretches"][-1], ranks)
    if settings["bitwise"] and not causes:
        return []
    why = f"with another {' and '.join(causes)}" if settings["bitwise"] else "without --bitwise"
    return [f"  {why}, the run follows its curve to rounding, and not bit for bit"]
