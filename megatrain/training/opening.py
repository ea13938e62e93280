"""Opens a run's data as its model, its teacher and its stored state need it."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from megatrain.checkpoint.reader import Checkpoint
from megatrain.checkpoint.stored_model import StoredModel
from megatrain.config.options import Choices
from megatrain.config.resolve import Request
from megatrain.config.settings import Settings, TokenizerSettings
from megatrain.data.checksums import checksums_of
from megatrain.data.listing import alphabetical_order
from megatrain.data.samples import probe
from megatrain.data.text.corpus import have_same_tokens
from megatrain.models.model_source import ModelSource, TransformersSource
from megatrain.storage.paths import exists, path_of
from megatrain.tasks.opening import open_data
from megatrain.tasks.run_data import Learner, RunData
from megatrain.training.resume import StartPoint
from megatrain.training.user_code import UserCode

_LONGEST_FOR_A_NEW_MODEL = 8192


def open_run_data(
    settings: Settings,
    request: Request,
    code: UserCode,
    learner: Learner,
    resumed: Checkpoint | None,
    say: Callable[[str], None],
) -> RunData:
    if resumed and learner.tokenizer:
        settings = replace(settings, tokenizer=_still_to_read(settings.tokenizer, request.choices, resumed))
    stored = resumed.manifest.run["data"] if resumed else []
    data = in_the_runs_order(partial(open_data, settings, code.datasets, learner, bool(request.by_epochs), say), stored)
    if code.has_datasets and not (data.stream or code.recipe):  # a recipe has a fingerprint of its own
        return replace(data, fingerprints=[data.fingerprints[0] | _checks_of(code.train_data, *stored[:1])])
    return data


def in_the_runs_order(open_it: Callable[[], RunData], stored: Sequence[dict[str, Any]]) -> RunData:
    """Open a run's data, with shard-10 before shard-2 if only that order gives its `stored` fingerprints."""
    if has_fingerprints(data := open_it(), stored):
        return data
    with alphabetical_order():
        other = open_it()
    return other if has_fingerprints(other, stored) else data


def has_fingerprints(data: RunData, stored: Sequence[dict[str, Any]]) -> bool:
    return all(map(have_same_tokens, stored, data.fingerprints))


def learner_of(
    settings: Settings, asked: Choices, source: ModelSource, start_point: StartPoint, teacher: StoredModel | None
) -> Learner:
    weights = start_point.weights
    tokenizer = weights.tokenizer() if weights else None
    if teacher and weights is None and (theirs := teacher.tokenizer()):
        is_asked_for = not settings.tokenizer.names_one or settings.tokenizer.tokenizer == theirs.kind
        tokenizer = theirs if is_asked_for else None
    packs = source.keeps_documents_apart(settings.model)
    packs &= teacher is None or teacher.model_source.keeps_documents_apart(teacher.model_settings)
    if start_point.checkpoint:
        past = start_point.past_text(settings.data.seq_length, bool(settings.training.stages))
        return Learner(tokenizer, source.architecture, packs, past=past)

    has_context = weights is not None or bool(asked.keys() & {"max_position_embeddings", "preset"})
    context = settings.model.max_position_embeddings if has_context else _LONGEST_FOR_A_NEW_MODEL
    fits = settings.tables.fit_seq_length
    if fits is None:
        fits = "seq_length" not in asked and source.has_known_context
    can_grow = weights is None or (weights.model_source.can_grow_vocabulary and source.can_grow_vocabulary)
    adds_characters = can_grow and not settings.tables.drop_unknown_characters
    adds_tokens = can_grow or (isinstance(source, TransformersSource) and source.architecture == "decoder")
    return Learner(tokenizer, source.architecture, packs, context if fits else None, adds_characters, adds_tokens)


def _still_to_read(named: TokenizerSettings, asked: Choices, resumed: Checkpoint) -> TokenizerSettings:
    """Leave out the tokenizer's files that a resume can do without, since its checkpoint holds what they gave.

    Those that are named and still there are read again, so that a change to them is refused and not ignored.
    """
    files = {name: value for name, value in asdict(named).items() if value and value == resumed.settings.get(name)}
    is_kept = {name: name not in asked or asked[name].kind == "kept" for name in files}
    unread = {name for name, value in files.items() if is_kept[name] or not exists(path_of(value))}
    if unread & {"vocab_file", "merge_file"}:
        unread |= {"vocab_file", "merge_file"}
    without: dict[str, Any] = dict.fromkeys(unread)
    return replace(named, **without)


def _checks_of(examples: Any, before: dict[str, Any] | None = None) -> dict[str, Any]:
    """Return the checksums of a user's examples, and also the probe that an earlier release took, if it did."""
    before = before or {}
    earlier = {"probe": probe(examples)} if "probe" in before else {}
    return earlier | {"checksums": checksums_of(examples.__getitem__, len(examples), before.get("checksums"))}
