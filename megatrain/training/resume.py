"""Finds what a run starts from, and refuses a resume that would leave the run's curve."""

import uuid
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from megatrain.checkpoint.checks import check_seen_by_all, check_written_by_all
from megatrain.checkpoint.finding import find_newest, followed
from megatrain.checkpoint.manifest import MANIFEST
from megatrain.checkpoint.reader import Checkpoint
from megatrain.checkpoint.run_folder import FORMAT_VERSION, RunFolder
from megatrain.checkpoint.stored_model import StoredModel
from megatrain.config.model import ModelSettings
from megatrain.config.options import Choices, flag_of
from megatrain.config.resolve import Request, stored_values
from megatrain.config.resuming import Resumed, resumed
from megatrain.config.settings import CheckpointSettings, FreezingSettings
from megatrain.config.stages import ROTARY
from megatrain.config.upcycling import OF_A_MIXTURE
from megatrain.convert.loading import open_weights, with_base
from megatrain.data.checksums import checksums_differ
from megatrain.data.samples import probes_differ
from megatrain.data.schedule import Segment
from megatrain.data.text.corpus import have_same_tokens
from megatrain.distributed.ranks import Ranks
from megatrain.errors import InputError
from megatrain.models.model_source import ModelSource
from megatrain.storage.paths import path_of
from megatrain.tasks.past_text import PastText
from megatrain.training.lineage import check_start, record_start, starts_of

# A cursor into the data means the same sample only while these stay as they were.
_ORDER_SETTINGS = ["seed", "split"]
_SHOWN_BY_SHAPES = {
    "num_layers",
    "ffn_hidden_size",
    "vocab_size",
    "max_position_embeddings",
    "disable_bias_linear",
    "untie_embeddings_and_output_weights",
    "qk_layernorm",
    "num_experts",
    "expert_interval",
    "topk",
    "attention_layer",
    "feed_forward_layer",
}


@dataclass(frozen=True)
class StartPoint:
    """A fresh start, a resume, or pretrained weights at iteration 0."""

    ranks: Ranks  # that have found it
    checkpoint: Checkpoint | None = None  # to resume
    weights: StoredModel | None = None  # that checkpoint's with its base, or the pretrained ones
    damaged: dict[Path, str] = field(default_factory=dict)  # the newer or better ones that were passed over
    is_given_pretrained: bool = False  # whether this start has `--load-pretrained`
    warnings: Sequence[str] = ()
    resumed_run: RunFolder | None = None  # which the checkpoint lies in
    is_in_place: bool = False  # whether the run goes on in that folder
    named: Mapping[str, str] = field(default_factory=dict)  # `load` or `load_pretrained`, if that gave the weights

    @property
    def iteration(self) -> int:
        return self.checkpoint.manifest.iteration if self.checkpoint else 0

    @property
    def resumed_settings(self) -> dict[str, Any] | None:
        return self.checkpoint.settings if self.checkpoint else None

    @property
    def base_settings(self) -> dict[str, Any] | None:
        """The settings that give the architecture. A run that began from pretrained weights keeps them for good."""
        if self.weights and self.is_given_pretrained:
            return self.weights.settings
        return self.resumed_settings if self.checkpoint and self.checkpoint.settings["load_pretrained"] else None

    @property
    def pretrained(self) -> StoredModel | None:
        return None if self.checkpoint else self.weights

    @cached_property
    def lineage(self) -> dict[str, Any]:
        """The run's id, and the weights that it started from. All ranks must ask the first time, which reads those."""
        starts = dict(starts_of(self.checkpoint)) if self.checkpoint else {}
        if self.weights:
            starts |= {setting: record_start(name, self.weights, self.ranks) for setting, name in self.named.items()}
        stored = None
        if self.checkpoint and self.resumed_run and self.is_in_place:
            stored = (self.resumed_run.read_config() or self.checkpoint.manifest.run).get("run_id")
        return {"run_id": stored or uuid.uuid4().hex, "started_from": starts}

    def completed(self, request: Request, objects: Collection[str] = ()) -> Request:
        """Return the request with the resumed run's flags, apart from those for which it has Python `objects`."""
        if self.checkpoint is None and (length := request.choices.get("cooldown_iters")):
            raise InputError(
                f"{length} goes on from a checkpoint; name one with --load, and another folder with --save"
            )
        if self.checkpoint is None or request.is_whole:
            return request
        run = self.checkpoint.manifest.run
        return resumed(
            request, Resumed(run, self.checkpoint.name, self.iteration, self._steps, self.is_in_place), objects
        )

    def past_text(self, seq_length: int, has_stages: bool) -> PastText:
        """Return what the run has read, if it goes on with samples of this length."""
        if self.checkpoint is None or self.checkpoint.manifest.run.get("by_epochs"):
            return PastText()
        manifest, before = self.checkpoint.manifest, self.checkpoint.settings["seq_length"]
        lengths = manifest.run.get("earlier_lengths", [])
        if before != seq_length and "cursors" in manifest.state["data"]:
            ended = {"seq_length": before, "iteration": self.iteration, "cursors": manifest.state["data"]["cursors"]}
            lengths = [*lengths, ended]
        return PastText(manifest.run["data"], lengths, may_all_leave=has_stages or not self.is_in_place)

    @property
    def _steps(self) -> int:
        return (
            min(phase["schedule_steps"] for phase in self.checkpoint.manifest.state["phases"]) if self.checkpoint else 0
        )

    def check_model(
        self, source: ModelSource, settings: ModelSettings, loading: CheckpointSettings, asked: Choices
    ) -> None:
        """Refuse a model whose architecture is not that of the weights, even if their shapes agree."""
        before = self.weights.model_source.function_of(self.weights.model_settings) if self.weights else {}
        if not (self.weights and before and (now := source.function_of(settings))):
            return
        if settings.use_rotary_position_embeddings:  # no weight depends on it
            del now["max_position_embeddings"]
        # A model may learn other frequencies, as for a longer context. A resume must name them.
        now = {
            name: value for name, value in now.items() if name not in ROTARY or not (self.pretrained or name in asked)
        }
        if self.pretrained and loading.moe_use_upcycling:
            now = {name: value for name, value in now.items() if name not in OF_A_MIXTURE}
        if self.pretrained and now["vocab_size"] > before["vocab_size"]:  # the embedding gains rows
            del now["vocab_size"]
        if self.pretrained and (loading.ignore_layers or loading.ignore_mismatched_layers):
            now = {name: value for name, value in now.items() if name not in _SHOWN_BY_SHAPES}
        if changes := [_change(name, before[name], value) for name, value in now.items() if before[name] != value]:
            raise InputError(f"{self.weights.name} holds another model: {'; '.join(changes)}; {self.way_out}")

    def check_freezing(self, settings: FreezingSettings) -> None:
        before = stored_values(FreezingSettings, self.checkpoint.settings) if self.checkpoint else {}
        for name in before.keys() - {"lora_dropout"}:
            if before[name] != getattr(settings, name):
                raise InputError(
                    f"a resume can't change what trains: {_change(name, before[name], getattr(settings, name))}; "
                    "leave the flag out, or start from this run with --load-pretrained and another --save"
                )

    def check_optimizer(self, optimizer: str, phase_settings: Sequence[str]) -> None:
        earlier = self.checkpoint.settings.get("phase_settings", ()) if self.checkpoint else phase_settings
        for word in sorted({*earlier} ^ {*phase_settings}):
            if ".optimizer=" in word and not word.endswith(f"={optimizer}"):
                raise InputError(f"a resume can't add or drop --phase-settings {word}; give them as before")
        if self.checkpoint and (before := self.checkpoint.settings.get("optimizer", "adam")) != optimizer:
            raise InputError(
                f"a resume can't change the optimizer: {_change('optimizer', before, optimizer)}; give --optimizer "
                f"{before}, or start from this run with --load-pretrained and another --save"
            )

    def check_recipe(self, recipe: dict[str, Any] | None) -> None:
        before = self.checkpoint.manifest.run.get("recipe") if self.checkpoint else None
        if not (self.checkpoint and before and recipe):
            return
        if before["name"] != recipe["name"]:
            problems = [f"it is a run of {before['name']}"]
        else:
            now = recipe["settings"]
            problems = [_change(name, old, now[name]) for name, old in before["settings"].items() if old != now[name]]
            if before["data"] != recipe["data"]:
                problems.append("its data has changed")
        if problems:
            raise InputError(f"{self.checkpoint.folder} can't be resumed: {'; '.join(problems)}; use another --save")

    def schedule_start(self, resets: bool) -> int:
        """Return the step at which the learning-rate schedule starts."""
        if self.checkpoint is None:
            return 0
        if resets and self._is_new("reset_lr_schedule", True):
            return self._steps
        return self.checkpoint.settings.get("lr_schedule_start", 0)

    def moments(self, settings: CheckpointSettings) -> Checkpoint | None:
        """Return the checkpoint to load the optimizer's moments from, or None if they start afresh."""
        is_fresh = not settings.load_optim and self._is_new("load_optim", False)
        return self.checkpoint if self.checkpoint and self.checkpoint.has_optimizer_state and not is_fresh else None

    def _is_new(self, name: str, value: bool) -> bool:
        """Return whether a flag that acts once has yet to act. It has acted if this run has saved with it."""
        return not (self.checkpoint and self.is_in_place and self.checkpoint.settings.get(name) == value)

    @property
    def way_out(self) -> str:
        if self.checkpoint:
            return "give the model that it was trained with, or start a new run with another --save"
        return (
            "leave out the model's flags, change its sizes with --ignore-mismatched-layers, or make it a mixture with "
            "--moe-use-upcycling"
        )

    def check_data(
        self, fingerprints: list[dict[str, Any]], settings: dict[str, Any], has_epochs: bool, asked: Choices
    ) -> None:
        if self.checkpoint is None:
            return
        folder = self.checkpoint.folder
        before = self.checkpoint.manifest.run["data"]
        # The batch size decides where epochs end.
        fixed = [*_ORDER_SETTINGS, *(["global_batch_size"] if has_epochs else [])]
        fixed += ["seq_length"] if has_epochs or "seq_length" not in asked else []  # a default is no wish to change it
        stored = self.checkpoint.settings
        problems = [_change(name, stored[name], settings[name]) for name in fixed if stored[name] != settings[name]]
        if len(before) > len(fingerprints):
            names = ", ".join(corpus["name"] for corpus in before)
            problems.append(f"it was trained on {names} (a weight of 0 stops drawing from one)")
        else:
            problems += [
                f"{new['name']} ({new['size']}) differs from its {old['name']} ({old['size']})"
                for old, new in zip(before, fingerprints, strict=False)
                if not have_same_tokens(old, new)
                or probes_differ(old.get("probe", []), new.get("probe", []))
                or checksums_differ(old.get("checksums"), new.get("checksums"))
            ]
        if problems:
            if "started_from" not in self.checkpoint.manifest.run:
                problems.append("the release that stored it may have misread the same files (see CHANGELOG.md)")
            raise InputError(
                f"{folder} can't be resumed, because its data has changed: {'; '.join(problems)}; repeat the data and "
                f"flags that it was trained with, or start a new run with --load-pretrained {folder} and another --save"
            )
        if "stages" not in asked:  # which begin where they must
            self._check_data_schedule([corpus["share"] for corpus in fingerprints], settings)

    def _check_data_schedule(self, shares: list[float], settings: dict[str, Any]) -> None:
        assert self.checkpoint is not None
        data = self.checkpoint.manifest.state["data"]
        iteration = self.checkpoint.manifest.iteration
        segment = Segment(**data["legs"][-1])
        last = max((last for _, last in data["skipped_ranges"]), default=0)
        stays = {
            "--global-batch-size": segment.global_batch_size == settings["global_batch_size"],
            "--rampup-batch-size": segment.ramp == settings["rampup_batch_size"],
            "the blend of --data-path": segment.has_shares(shares),
        }
        changed = [name for name, is_same in stays.items() if not is_same]
        if changed and last > iteration:
            raise InputError(
                f"{' and '.join(changed)} can't change before iteration {last}, or the iterations to be skipped would "
                f"hold other data; go on as before with --exit-interval {last}, and change it then"
            )

    def changes(self, settings: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
        """Return the settings that differ from the resumed run's, each with its old and new value."""
        stored = self.checkpoint.settings if self.checkpoint else {}
        before = {name: value for name, value in stored.items() if name not in ("load", "load_pretrained")}
        return {name: (before[name], value) for name, value in settings.items() if before.get(name, value) != value}


def _change(name: str, before: Any, now: Any) -> str:
    return f"{flag_of(name)} was {before}, and is now {now}"


def find_start_point(settings: CheckpointSettings, own: RunFolder | None, ranks: Ranks) -> StartPoint:
    """Find the newest checkpoint of the run's `own` folder, or else what `--load` or `--load-pretrained` names."""
    if own and settings.save:
        _check_can_save_in(own, settings.save, ranks)
    warnings = []
    if own and ranks.share(own.has_saved()):
        found = find_newest(own.path, "--save", ranks)
        if settings.load and not ranks.share(_names_this_run(settings.load, found.checkpoint)):
            warnings.append(check_start(found.checkpoint, "load", settings.load, ranks))
    elif settings.load and not (own and path_of(settings.load).resolve() == own.path.resolve()):
        check_seen_by_all(settings.load, "--load", ranks)
        found = find_newest(settings.load, "--load", ranks)
    elif name := settings.load_pretrained:
        check_seen_by_all(name, "--load-pretrained", ranks)
        pretrained, damaged = open_weights(name, "--load-pretrained", ranks)
        return StartPoint(ranks, None, pretrained, damaged, is_given_pretrained=True, named={"load_pretrained": name})
    else:
        return StartPoint(ranks)

    if found.checkpoint.is_copy:
        raise InputError(f"--load {settings.load} holds weights and no run; start from them with --load-pretrained")
    if settings.load_pretrained:
        warnings.append(check_start(found.checkpoint, "load_pretrained", settings.load_pretrained, ranks))
    run = RunFolder(found.checkpoint.folder.parent)
    is_in_place = own is not None and own.path.resolve() == run.path.resolve()
    return StartPoint(
        ranks,
        found.checkpoint,
        with_base(found.checkpoint, ranks, settings.load_pretrained),
        found.damaged,
        bool(settings.load_pretrained),
        [*filter(None, warnings)],
        run,
        is_in_place,
        {"load": settings.load} if settings.load and not is_in_place else {},
    )


def _check_can_save_in(own: RunFolder, save: str, ranks: Ranks) -> None:
    if ranks.size > 1:
        check_written_by_all(save, "--save", ranks)
    with ranks.together():
        if (own.path.exists() and not own.path.is_dir()) or (followed(own.path) / MANIFEST).exists():
            raise InputError(f"--save {save} is a file or a checkpoint, not a run folder; choose another")
        if (version := (own.read_config() or {}).get("format_version", 0)) not in range(FORMAT_VERSION + 1):
            raise InputError(
                f"{own.path} is a run folder of format version {version}, and this megatrain reads up to "
                f"{FORMAT_VERSION}; upgrade it"
            )
        if not own.has_saved() and (names := own.foreign_files()):
            raise InputError(
                f"--save {save} holds {', '.join(names)}, which megatrain did not write and would replace; "
                f"choose another folder, such as {own.path / 'run'}"
            )


def _names_this_run(load: str, newest: Checkpoint) -> bool:
    """Return whether `--load` is the resumed run, its newest checkpoint, or an earlier one that it went on from."""
    path = followed(load).resolve()
    run = newest.folder.parent.resolve()
    return path in (run, path_of(newest.location)) or (path.parent == run and load == newest.settings.get("load"))
