"""Makes a bitwise run again from one of its checkpoints, and compares the digests of its weights with the log's."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megatrain.checkpoint.manifest import DamagedCheckpoint, Manifest
from megatrain.checkpoint.run_folder import BASE, TEACHER, RunFolder
from megatrain.config.compat.deepspeed_json import DeepSpeedJson
from megatrain.config.options import Choices, flag_of
from megatrain.config.resolve import Request, implied
from megatrain.config.resuming import names_code
from megatrain.config.settings import OF_SCORES
from megatrain.engine.contract import StepResult
from megatrain.errors import InputError
from megatrain.storage.paths import content_of, is_file, path_of
from megatrain.training.bitwise import Stretch
from megatrain.training.trainer import Callback, Trainer


@dataclass(frozen=True)
class Span:
    """The iterations to replay. They lie in one stretch of the run."""

    first: int  # which is not among them
    last: int
    checkpoint: Path | None  # of the first, unless that is 0
    stretch: Stretch


class RecordedRun:
    def __init__(self, path: str) -> None:
        run = RunFolder(path)
        self._name = path
        if (config := run.read_config()) is None:
            raise InputError(f"{path} holds no run of megatrain; give the folder that was named with --save")
        self._config = config
        self._checkpoints: dict[Path, Manifest] = {}
        branched_from = config.get("started_from", {}).get("load", {}).get("location")
        for folder in [*([path_of(branched_from)] if branched_from else []), *reversed(run.steps())]:
            with suppress(DamagedCheckpoint, InputError):
                self._checkpoints[folder] = Manifest.read(folder)
        self.digests: dict[int, str] = {}
        self._left_out: dict[int, None] = {}
        if is_file(log := run.path / "metrics.jsonl"):
            for line in content_of(log).splitlines():
                with suppress(ValueError, LookupError, TypeError):  # a kill may have cut a line short
                    self._read(json.loads(line))
        if not (self.digests and config.get("stretches")):
            raise InputError(f"{path} has logged no digest of its weights, as only a run with --bitwise does")

    def span(self, iteration: int | None, from_iteration: int | None) -> Span:
        last = iteration or max(self.digests)
        if last not in self.digests:
            nearest = sorted(sorted(self.digests, key=lambda logged: abs(logged - last))[:2])
            raise InputError(
                f"{self._name} has logged no digest at iteration {last}; try {' or '.join(map(str, nearest))}"
            )
        if from_iteration is not None and from_iteration >= last:
            raise InputError(f"--from-iteration {from_iteration} leaves nothing before iteration {last}; lower it")
        latest = last - 1 if from_iteration is None else from_iteration
        saved = {0: None} | {each.iteration: folder for folder, each in self._checkpoints.items()}
        first = max(each for each in saved if each <= latest)
        stretch = [each for each in self._config["stretches"] if each["after"] < last][-1]
        if (after := stretch["after"]) > first:
            ways = [f"use --from-iteration {each}" for each in sorted(saved) if after <= each < last][:1]
            what = ", ".join(map(flag_of, stretch["changed"])) or "its device or torch"
            raise InputError(
                f"the run changed {what} at iteration {after}, which a replay from {first} can't follow; "
                + " or ".join([*ways, "choose another --iteration"])
            )
        return Span(first, last, saved[first], stretch)

    def request(self, span: Span, given: Choices) -> Request:
        """Return the run as it was asked for, writing nothing. The `given` flags replace its own."""
        if (asked := span.stretch["request"]) is None:
            raise InputError(f"{self._name} got its model, task or data as Python objects, which replay can't rebuild")
        left_out = {"reset_lr_schedule", *([] if "plateau" in json.dumps(asked) else OF_SCORES)}
        if span.checkpoint:  # --no-load-optim acts only at the start that first gives it
            has_acted = not self._checkpoints[span.checkpoint].run["settings"]["load_optim"]
            left_out |= {"load_pretrained", *(["load_optim"] if has_acted else [])}
        if given.keys() & {"engine", "zero_stage"}:
            left_out |= {"engine", "zero_stage"}
        values = {name: _as_given(value) for name, value in asked.items() if name not in left_out}
        _check_code_is_named_again(values, given)
        if not span.checkpoint:
            values |= self._copies_of(span.stretch["inputs"])
        stored = [each for manifest in self._checkpoints.values() for each in manifest.state["data"]["skipped_ranges"]]
        ranges = [*(f"{first}-{last}" for first, last in stored), *map(str, self._left_out)]
        values |= {"eval_on_start": False, "skip_iterations": tuple(dict.fromkeys(ranges))}
        values |= {"load": str(span.checkpoint)} if span.checkpoint else {}
        deepspeed = DeepSpeedJson(scheduler=span.stretch["scheduler"])
        return Request(implied(values, "the run") | given, deepspeed, self._config["by_epochs"], is_whole=True)

    def _copies_of(self, inputs: Mapping[str, Any]) -> dict[str, str]:
        """Return the run's own copies of the weights that it read, by the flags that named those."""
        copies = {}
        for setting, name in [("load_pretrained", BASE), ("teacher", TEACHER)]:
            for folder in RunFolder(self._name).copies(name):
                with suppress(InputError, KeyError):
                    if Manifest.read(folder).run["copy_of"]["fingerprint"] == inputs[setting]:
                        copies[setting] = str(folder)
        return copies

    def _read(self, record: Mapping[str, Any]) -> None:
        iteration, event = int(record["iteration"]), record["event"]
        if event in ("resume", "rollback"):  # what came after it is undone
            for logged in (self.digests, self._left_out):
                while logged and next(reversed(logged)) > iteration:
                    logged.popitem()
        elif event == "train":
            self.digests[iteration] = str(record["digest"])
        elif event == "skip" and record["reason"] == "skipped range":
            self._left_out[iteration] = None


def _as_given(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def _check_code_is_named_again(values: Mapping[str, Any], given: Choices) -> None:
    for name in values:
        if name not in given and names_code(name, values[name]):
            raise InputError(
                f"the run had {flag_of(name)} {values[name]}, and replay runs no code that a run folder names; give "
                "that flag again"
            )


@dataclass
class Checking(Callback):
    """Compares the digest at each logged iteration, and stops at the first that differs, or at the `last`."""

    recorded: Mapping[int, str]
    last: int
    say: Callable[[str], None]
    reached: dict[int, str] = field(default_factory=dict)

    def on_iteration_end(self, trainer: Trainer, result: StepResult) -> None:
        if (iteration := trainer.progress.iteration) in self.recorded:
            self.reached[iteration] = trainer.digest()
            if trainer.ranks.is_first:
                self.say(f"iteration {iteration}: {'another' if self.departure else 'the same'} digest")
        if iteration >= self.last or self.departure:
            trainer.stop_all("the replay has its answer")

    @property
    def departure(self) -> int | None:
        newest = next(reversed(self.reached), None)
        return newest if newest and self.reached[newest] != self.recorded[newest] else None
