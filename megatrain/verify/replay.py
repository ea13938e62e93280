"""Makes a bitwise run again from one of its checkpoints, and compares the digests of its weights with the log's."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megatrain.checkpoint.manifest import DamagedCheckpoint, Manifest
from megatrain.checkpoint.run_folder import RunFolder
from megatrain.config.compat.deepspeed_json import DeepSpeedJson
from megatrain.config.options import Choice, Choices, flag_of, options_of
from megatrain.config.resolve import Request, implied
from megatrain.config.settings import BenchmarkSettings, ReportSettings
from megatrain.engine.contract import StepResult
from megatrain.errors import InputError
from megatrain.storage.paths import content_of, is_file
from megatrain.training.callback import Callback
from megatrain.training.trainer import Trainer

# These would write somewhere, end the replay early, or belong to the layout that the run had.
_LEFT_OUT = {
    *("config", "deepspeed_config", "save", "save_interval", "keep_last", "keep_every", "tensorboard_dir"),
    *(name for name in options_of(ReportSettings) if name.startswith(("wandb_", "profile_", "sample_"))),
    *("exit_interval", "exit_duration_in_mins", "max_rollbacks", "spike_threshold", "spike_patience"),
    *(
        "gradient_accumulation_steps",
        "early_stopping_patience",
        "reset_lr_schedule",
        "use_checkpoint_opt_param_scheduler",
    ),
}
# Only the plateau schedule lets a score change the weights.
_OF_SCORES = {"end_of_epoch_callback", "validation_metric", "validation_mode", *options_of(BenchmarkSettings)}
_NAMING_CODE = ["model", "task", "end_of_epoch_callback", "eval_tasks_path"]
_SETTLED = ["bitwise", "bitwise_threads", "micro_batch_size", "global_batch_size", "precision", "compile"]
_OF_THE_LAYOUT = {"engine", "zero_stage", *_LEFT_OUT}


class RecordedRun:
    def __init__(self, path: str) -> None:
        run = RunFolder(path)
        self.name = path
        self._config = run.read_config()
        if self._config is None:
            raise InputError(f"{path} holds no run of megatrain; give the folder that was named with --save")
        self._checkpoints: dict[Path, Manifest] = {}  # the oldest first
        for folder in reversed(run.steps()):
            with suppress(DamagedCheckpoint):
                self._checkpoints[folder] = Manifest.read(folder)
        self.digests: dict[int, str] = {}
        self._changes: dict[int, list[str]] = {}
        if is_file(log := run.path / "metrics.jsonl"):
            for line in content_of(log).splitlines():
                with suppress(ValueError, LookupError, TypeError):  # a kill may have cut a line short
                    self._read(json.loads(line))
        if not self.digests:
            raise InputError(f"{path} has logged no digest of its weights, as only a run with --bitwise does")

    def target(self, iteration: int | None) -> int:
        if iteration is None or iteration in self.digests:
            return iteration or max(self.digests)
        nearest = sorted(sorted(self.digests, key=lambda logged: abs(logged - iteration))[:2])
        raise InputError(
            f"{self.name} has logged no digest at iteration {iteration}; try {' or '.join(map(str, nearest))}"
        )

    def checkpoint_up_to(self, iteration: int) -> tuple[Path, Manifest] | None:
        return next((each for each in reversed(self._checkpoints.items()) if each[1].iteration <= iteration), None)

    def identity_at(self, iteration: int) -> dict[str, Any]:
        """Return the content of config.json, as the start that trained an iteration wrote it."""
        later = self._checkpoint_from(iteration)
        return later.run if later else self._config or {}

    def changes_between(self, first: int, last: int) -> list[str]:
        """Describe the resumes after `first` and before `last` that changed more than the layout."""
        return [
            f"{', '.join(map(flag_of, names))} changed at iteration {iteration}"
            for iteration, names in self._changes.items()
            if first < iteration < last and names
        ]

    def request(self, start: tuple[Path, Manifest] | None, target: int, given: Choices) -> Request:
        """Return the run as it was asked for, from `start`, writing nothing. The `given` flags replace its own."""
        identity = self.identity_at(target)
        if not identity.get("request"):
            raise InputError(f"{self.name} got its model, task or data as Python objects, which replay can't rebuild")
        settings = identity["settings"]
        left_out = _LEFT_OUT | (set() if "plateau" in json.dumps(identity["request"]) else _OF_SCORES)
        if start:
            left_out |= {"load_pretrained"} | (set() if start[1].run["settings"]["load_optim"] else {"load_optim"})
        if "engine" in given:
            left_out |= {"zero_stage"}
        values = {name: _as_given(value) for name, value in identity["request"].items() if name not in left_out}
        _check_code_is_named_again(values, given)
        values |= {name: settings[name] for name in [*_SETTLED, "lr_schedule_start"]} | {"eval_on_start": False}
        values |= {"load": str(start[0])} if start else {}
        values |= {"engine": "deepspeed"} if "zero_stage" in given else {}
        if later := self._checkpoint_from(target):  # which also knows what was rolled back
            values["skip_iterations"] = tuple(
                f"{first}-{last}" for first, last in later.state["data"]["skipped_ranges"]
            )
        deepspeed = DeepSpeedJson(scheduler=identity["deepspeed"].get("scheduler"))
        return Request(implied(values, "the run") | given, deepspeed, identity["by_epochs"])

    def _checkpoint_from(self, iteration: int) -> Manifest | None:
        return next((each for each in self._checkpoints.values() if each.iteration >= iteration), None)

    def _read(self, record: Mapping[str, Any]) -> None:
        iteration = int(record["iteration"])
        if record["event"] in ("resume", "rollback"):  # what came after it is undone
            while self.digests and next(reversed(self.digests)) > iteration:
                self.digests.popitem()
            self._changes[iteration] = [name for name in record.get("changed", ()) if name not in _OF_THE_LAYOUT]
        elif record["event"] == "train":
            self.digests[iteration] = str(record["digest"])


def _as_given(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def _check_code_is_named_again(values: Mapping[str, Any], given: Mapping[str, Choice]) -> None:
    for name in _NAMING_CODE:
        if name in values and name not in given and (":" in values[name] or name == "eval_tasks_path"):
            raise InputError(
                f"the run had {flag_of(name)} {values[name]}, and replay runs no code that a run folder names; give "
                "that flag again"
            )


@dataclass
class Checking(Callback):
    """Compares the digest at each logged iteration, and stops at the first that differs, or at the `target`."""

    recorded: Mapping[int, str]
    target: int
    reached: dict[int, str] = field(default_factory=dict)

    def on_iteration_end(self, trainer: Trainer, result: StepResult) -> None:
        if (iteration := trainer.progress.iteration) in self.recorded:
            self.reached[iteration] = trainer.digest()
        if iteration >= self.target or self.departure:
            trainer.stop_all("the replay has its answer")

    @property
    def departure(self) -> int | None:
        last = next(reversed(self.reached), None)
        return last if last and self.reached[last] != self.recorded[last] else None
