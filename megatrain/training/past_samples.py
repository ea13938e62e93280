"""Opens a run's data again, and finds what one of its iterations drew."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np

from megatrain.checkpoint.manifest import DamagedCheckpoint, Manifest
from megatrain.checkpoint.run_folder import RunFolder
from megatrain.config.resolve import stored_settings
from megatrain.config.settings import Settings, TokenizerSettings
from megatrain.config.stages import span_after, stages_in
from megatrain.data.collate import Tokens
from megatrain.data.samples import Examples
from megatrain.data.schedule import Blend, DataSchedule, Draw, Position, Segment
from megatrain.data.text.infilling import InfillingSamples
from megatrain.data.text.packing import NO_LABEL, PackedSamples
from megatrain.data.tokenizers.kinds import Tokenizer, stored_tokenizer
from megatrain.errors import InputError
from megatrain.models.model_source import recorded_source
from megatrain.tasks.opening import open_data
from megatrain.tasks.past_text import PastText
from megatrain.tasks.run_data import Learner, RunData
from megatrain.training.opening import has_fingerprints, in_the_runs_order
from megatrain.utils.files import file_digest


@dataclass(frozen=True)
class Span:
    text: str
    tokens: list[int]
    learnt: bool


@dataclass(frozen=True)
class Sample:
    source: str
    documents: list[int] = field(default_factory=list)  # or the row or example; from 0
    place: str | None = None  # a row's file and line
    text: str | None = None
    tokens: list[int] | None = None
    offsets: list[int] = field(default_factory=list)  # of each document's part, in the corpus's tokens
    sequences: list[list[Span]] = field(default_factory=list)  # what the model reads of a row


class PastRun:
    def __init__(self, path: str, moved_data: Sequence[str]) -> None:
        run = RunFolder(path)
        self._manifests = _manifests_in(run.steps())
        identities = [run.read_config() or {}, *(manifest.run for manifest in self._manifests.values())]
        identity = next((each for each in identities if "data" in each), None)
        if identity is None:
            raise InputError(f"{path} holds no run of megatrain; give the folder that was named with --save")
        load = identity["settings"].get("load")
        if not self._manifests and load and RunFolder(load).path.resolve() != run.path.resolve():
            raise InputError(f"{path} goes on from {load}, and has not saved yet; ask again once it has")
        newest = next((folder for folder, each in self._manifests.items() if _has_whole_tokenizer(folder, each)), None)
        self._sources = identity["data"]
        self.settings = _with_data(stored_settings(identity["settings"]), moved_data)
        self._data = self._open(identity, newest)
        self._stage_end = span_after(stages_in(self.settings.training), identity.get("stage_after", 0)).last

    def was_left_out(self, iteration: int) -> bool:
        states = [manifest.state["data"] for manifest in islice(self._manifests.values(), 1)]
        return any(first <= iteration <= last for state in states for first, last in state["skipped_ranges"])

    def samples(self, iteration: int) -> list[Sample]:
        if self._stage_end is not None and iteration > self._stage_end:
            raise InputError(f"the stage after iteration {self._stage_end} has not begun; ask again once it has")
        data_schedule = self._data_schedule()
        # From the nearest checkpoint, since a blend can only be followed sample by sample.
        start = next((each for each in map(_position, self._manifests.values()) if each.iteration < iteration), None)
        start = start or Position(0, [])
        draws, _ = next(islice(data_schedule.walk(start), iteration - start.iteration - 1, None))
        return [sample_of(self._data, draw) for draw in draws]

    def _data_schedule(self) -> DataSchedule:
        """Return the schedule that a resume with the settings of the last start would follow."""
        data_schedule = self._data.data_schedule(self.settings.training)
        shares = [source["share"] for source in self._sources]
        data_schedule = replace(data_schedule, segments=[replace(data_schedule.segments[0], shares=shares)])
        if newest := next(iter(self._manifests.values()), None):
            earlier = [Segment(**segment) for segment in newest.state["data"]["legs"]]
            return data_schedule.following(earlier, _position(newest))
        return data_schedule

    def _open(self, identity: dict[str, Any], checkpoint: Path | None) -> RunData:
        settings = self.settings
        tokenizer = stored_tokenizer(checkpoint) if checkpoint else None
        has_epochs = identity.get("by_epochs", False)
        if not (settings.data.data_path or settings.finetuning.train_data):  # a dataset of the user's, known by size
            if not (size := self._sources[0]["size"].partition(" ")[0].replace(",", "")).isdecimal():
                raise InputError("this run read a stream, whose examples have no numbers; read it again yourself")
            examples = Examples(range(int(size)), settings.training.seed)
            return RunData(Blend([examples], [1]), has_epochs, self._sources, None, None)
        if tokenizer:
            settings = replace(settings, tokenizer=TokenizerSettings())
        elif settings.checkpoints.load_pretrained and not settings.tokenizer.names_one:
            raise InputError("this run's tokenizer will be in its first checkpoint; ask again once it has saved")
        source = recorded_source(identity)
        packs = source.keeps_documents_apart(settings.model.without_named_layers())
        past = PastText(self._sources, identity.get("earlier_lengths", []))
        learner = Learner(
            tokenizer,
            source.architecture,
            packs,
            adds_tokens=tokenizer is None,
            past=PastText() if has_epochs else past,
        )
        data = in_the_runs_order(partial(open_data, settings, [None] * 3, learner, has_epochs, _unsaid), self._sources)
        if len(data.fingerprints) == len(self._sources) and has_fingerprints(data, self._sources):
            return data
        names = ", ".join(source["name"] for source in self._sources)
        raise InputError(f"this is not the data that the run was trained on; give {names} with --data-path")


def sample_of(data: RunData, draw: Draw) -> Sample:
    """Return a draw's text, and where it comes from."""
    source, position = draw
    name = data.fingerprints[source]["name"]
    samples = data.training.sources[source]
    samples = samples.texts if isinstance(samples, InfillingSamples) else samples
    if isinstance(samples, PackedSamples):
        documents, offsets, parts = zip(*samples.excerpts(position), strict=True)
        tokens = np.concatenate(parts).tolist()
        text = data.tokenizer.decode(tokens) if data.tokenizer else None
        return Sample(name, list(documents), text=text, tokens=tokens, offsets=list(offsets))
    assert isinstance(samples, Examples)
    index = samples.index(position)
    if data.rows is None or data.tokenizer is None:
        return Sample(name, [index])
    row = data.rows.sources[index]
    sequences = [_spans(each, data.tokenizer) for each in data.rows[index]["sequences"] if "spans" not in each]
    cells = json.dumps(row.cells, ensure_ascii=False, default=str)
    return Sample(name, [index], row.place, cells, sequences=sequences)


def _spans(sequence: Tokens, tokenizer: Tokenizer) -> list[Span]:
    tokens, labels = sequence["tokens"].tolist(), sequence.get("labels")
    is_learnt = [False] * len(tokens) if labels is None else (labels != NO_LABEL).tolist()
    if labels is not None and labels is not sequence["tokens"]:  # each label is the next token, except in a decoder's
        tokens, is_learnt = [*tokens, int(labels[-1])], [False, *is_learnt]
    marked = [(id, flag) for id, flag in zip(tokens, is_learnt, strict=True) if id != NO_LABEL]
    spans: list[Span] = []
    for flag, run in groupby(marked, lambda pair: pair[1]):
        ids = [id for id, _ in run]
        before = spans[-1].tokens[-1:] if spans else []  # decoded alone, a span might lose its first space
        spans.append(Span(tokenizer.spelt_out([*before, *ids])[len(tokenizer.spelt_out(before)) :], ids, flag))
    return spans


def _unsaid(line: str) -> None:
    """Print nothing: the run has already logged how it read its data."""


def _has_whole_tokenizer(folder: Path, manifest: Manifest) -> bool:
    files = {folder / name: entry for name, entry in manifest.files.items() if not name.endswith(".safetensors")}
    return all(path.is_file() and file_digest(path) == entry["sha256"] for path, entry in files.items())


def _manifests_in(folders: list[Path]) -> dict[Path, Manifest]:
    manifests = {}
    for folder in folders:
        with suppress(DamagedCheckpoint):
            manifests[folder] = Manifest.read(folder)
    return manifests


def _position(manifest: Manifest) -> Position:
    return Position(manifest.iteration, manifest.state["data"]["cursors"])


def _with_data(settings: Settings, moved: Sequence[str]) -> Settings:
    """Return settings that open only the training data, at the place to which it has `moved`."""
    settings = replace(settings, reports=replace(settings.reports, valid_data=()))
    files = replace(settings.finetuning, test_data=None)
    if files.train_data:
        return replace(settings, finetuning=replace(files, train_data=moved[0] if moved else files.train_data))
    return replace(settings, data=replace(settings.data, data_path=tuple(moved) or settings.data.data_path))
