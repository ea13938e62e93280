"""Opens the file that `evaluate` scores, for the task that it is scored by."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch.utils.data import default_collate

from megatrain.checkpoint.stored_model import StoredModel
from megatrain.config.checks import check_table_flags
from megatrain.config.options import Choices, build, refuse_any
from megatrain.config.resolve import implied, stored_settings, stored_values
from megatrain.config.settings import TASK_SECTIONS, Settings, TableSettings, TextSettings
from megatrain.config.tools import EvaluateSettings
from megatrain.contracts import Task
from megatrain.data.collate import Packing, pack_labelled
from megatrain.data.held_out import HeldOut
from megatrain.data.samples import Collate
from megatrain.data.tables.framing import Frame, Windows
from megatrain.data.tables.table import Table, read_table
from megatrain.data.text.corpus import Corpus, TokenCache, source_of
from megatrain.data.tokenizers.kinds import ByteTokenizer, Tokenizer
from megatrain.errors import InputError, suggestion
from megatrain.models.foreign import CHOICE
from megatrain.tasks.glm import Infilling
from megatrain.tasks.kind import TaskKind
from megatrain.tasks.lm import LanguageModelling
from megatrain.tasks.registry import TABLE_TASKS, check_architecture
from megatrain.tasks.tables import build_task, frame_of
from megatrain.tasks.texts import Packer
from megatrain.tasks.user_task import as_task
from megatrain.utils.importing import import_named
from megatrain.utils.wording import counted

_LAMBADA = TaskKind("megatrain.tasks.lambada:Lambada")
_INHERITED_FLAGS = ["pattern", "label_words", "drop_unknown_characters"]
_INHERITED_TEXT_FLAGS = ["prepend_bos", "special_tokens_as", "allow_unknown_tokens"]
_TASKS = ["perplexity", "lambada", "lm", *TABLE_TASKS]


@dataclass(frozen=True)
class EvalSet:
    task: Task
    held_out: HeldOut
    collate: Collate
    total: int  # rows, or tokens of text
    counts_bytes: bool = False  # whether it gives bits per byte


def open_eval_set(
    choices: Choices, file: str, stored: StoredModel, tokenizer: Tokenizer | None, say: Callable[[str], None]
) -> EvalSet:
    settings = build(EvaluateSettings, choices)
    trained = stored.settings.get("task")
    name = settings.task or (trained if trained in TABLE_TASKS else "classify" if stored.labels else "perplexity")
    trained = trained or ("classify" if stored.labels else None)
    if name not in _TASKS and ":" not in name:
        raise InputError(f"--task {name} is none of {', '.join(_TASKS)} or FILE.py:NAME{suggestion(name, _TASKS)}")
    if ":" not in name:
        check_architecture(name, stored.model_source.architecture, stored.name)
    check_table_flags("sft" if name == "lambada" else name, choices)
    if name != "perplexity":
        refuse_any(choices, ["stride"], "is for --task perplexity; remove it")

    kind = _LAMBADA if name == "lambada" else TABLE_TASKS.get(name)
    of_the_run = stored_values(TableSettings, stored.settings) if name == trained else {}
    if kind and kind.settings and name == trained:
        of_the_run |= stored_values(kind.settings, stored.settings)
    inherited = [*_INHERITED_FLAGS, *(kind.inherited_flags if kind else ())]
    defaults = {key: of_the_run[key] for key in inherited if key in of_the_run}
    defaults |= {key: stored.settings[key] for key in _INHERITED_TEXT_FLAGS if key in stored.settings}
    choices = implied(defaults, "the run") | choices
    frame = _frame(_settings(choices, stored), settings.seq_length, stored, tokenizer)

    is_encoder = frame.architecture == "encoder"
    needs_output_layer = kind is not None and (
        is_encoder or kind.needs_output_layer(build(TableSettings, choices).pattern)
    )
    if stored.labels and not (needs_output_layer and (stored.labels == CHOICE) == (name == "multiple-choice")):
        raise InputError(f"{stored.name} is a classifier; score it with --task {trained} and no --pattern")
    if needs_output_layer and not stored.labels:
        other_way = "" if is_encoder else ", or give a --pattern and --label-words"
        raise InputError(f"{stored.name} is not a classifier; finetune it{other_way}")
    if kind is None:
        return _text_eval_set(name, file, settings, _settings(choices, stored), stored, tokenizer, frame, say)
    if tokenizer is None:
        raise InputError(f"{stored.name} has no tokenizer; name the one that it used, with --tokenizer")
    return _table_eval_set(kind, file, choices, of_the_run, stored, frame, say)


def _settings(choices: Choices, stored: StoredModel) -> Settings:
    """Return the stored run's settings, but with this command's for reading text and tables."""
    features: tuple[Any, ...] = tuple(build(section, choices) for section in TASK_SECTIONS)
    text, tables = build(TextSettings, choices), build(TableSettings, choices)
    return replace(stored_settings(stored.settings), text=text, tables=tables, features=features)


def _frame(settings: Settings, asked: int | None, stored: StoredModel, tokenizer: Tokenizer | None) -> Frame:
    model, source = settings.model, stored.model_source
    length = asked or settings.data.seq_length
    if length > (longest := model.max_position_embeddings or length) and not model.use_rotary_position_embeddings:
        raise InputError(f"--seq-length {length} is longer than the {longest} positions of {stored.name}; lower it")
    packing: Packing = "rows" if source.keeps_documents_apart(model) else "padded"
    return frame_of(settings, tokenizer or ByteTokenizer(), length, packing, source.architecture)


def _table_eval_set(
    kind: TaskKind,
    file: str,
    choices: Choices,
    of_the_run: dict[str, Any],
    stored: StoredModel,
    frame: Frame,
    say: Callable[[str], None],
) -> EvalSet:
    """Open a table to score. `of_the_run` holds the run's settings for tables, if it was trained on this task."""
    settings = build(EvaluateSettings, choices)
    asked = build(TableSettings, choices)
    labels = stored.labels or [entry.partition("=")[0].strip() for entry in asked.label_words]
    table = read_table(file, asked.header, labels=labels if kind.reads_sentence_lists else None, use="test")

    least_length = frame.length
    fits = asked.fit_seq_length
    if fits is None:
        fits = settings.seq_length is None and (not of_the_run or bool(of_the_run.get("fit_seq_length")))
    if fits:
        frame = replace(frame, length=max(least_length, stored.settings.get("max_position_embeddings") or 0))

    choices = implied(_trained_columns(of_the_run, table), "the run") | choices
    task = build_task(kind, table, _settings(choices, stored), frame, say, labels)
    if stored.labels and not asked.text_columns:
        _check_as_many_texts(table, task.settled["text_columns"], of_the_run.get("text_columns", ()))
    rows = task.read(table, needs_label=False)
    task.shorten_to_fit([rows], least=least_length)
    say(f"{table.path}: {', '.join(rows.facts)}")
    return EvalSet(task, HeldOut.of(rows, file), task.collate, len(rows))


def _check_as_many_texts(table: Table, found: Sequence[str], trained: Sequence[str]) -> None:
    if trained and len(found) != len(trained):
        raise InputError(
            f"{table.path} has {counted(len(found), 'text')} in each row ({', '.join(found)}), and the model learnt "
            f"from {len(trained)}; choose with --text-columns, or put a text that holds commas in double quotes"
        )


def _trained_columns(of_the_run: dict[str, Any], table: Table) -> dict[str, Any]:
    """Return the columns that the run used, if this table has them. Guessing again might choose others."""
    columns = {name: value for name, value in of_the_run.items() if name.endswith("_columns")}
    inputs = {column for each in columns.values() for column in each}
    label = of_the_run.get("label_column")
    has_the_same_places = label in table.columns and table.columns[-1] in {*inputs, label}
    if not (inputs and inputs <= set(table.columns) and (table.has_header or has_the_same_places)):
        return {}
    return columns | ({"label_column": label} if label in table.columns else {})


def _text_eval_set(
    name: str,
    file: str,
    settings: EvaluateSettings,
    trained: Settings,
    stored: StoredModel,
    tokenizer: Tokenizer | None,
    frame: Frame,
    say: Callable[[str], None],
) -> EvalSet:
    source = source_of(file, "test")
    if source.files and tokenizer is None:
        raise InputError(f"{stored.name} has no tokenizer; name the one that it used, with --tokenizer")
    corpus = source.open(TokenCache(None, trained.text, say), tokenizer)
    vocab_size = stored.settings.get("vocab_size") or 2**62
    corpus.check_vocabulary(vocab_size)
    if name == "perplexity":
        # The token that ends the last document is not in the file.
        tokens = _stream(corpus)[: -1 if source.files and frame.tokenizer.eod is not None else None]
        stride = settings.stride or frame.length // 2
        if stride > frame.length or len(tokens) < 2:
            problem = f"--stride {stride} would pass over text; lower it to {frame.length} or less"
            raise InputError(problem if len(tokens) > 1 else f"{file} has fewer than two tokens; check the file")
        windows = HeldOut.of(Windows(tokens, frame, stride), file)
        return EvalSet(LanguageModelling(), windows, lambda rows: pack_labelled(rows, frame.packing), len(tokens) - 1)

    packer = Packer(replace(trained, data=replace(trained.data, seq_length=frame.length)), vocab_size, tokenizer)
    samples, total = packer.held_out(corpus), corpus.dataset.token_count - 1
    if frame.markers:
        return EvalSet(filling := Infilling(trained.infilling.mem_length), samples, filling.collate, total)
    task = as_task(None if name == "lm" else import_named(name, "--task"))
    return EvalSet(task, samples, default_collate, total, counts_bytes=name == "lm")


def _stream(corpus: Corpus) -> np.ndarray:
    dataset = corpus.dataset
    firsts = (dataset.offsets // dataset.dtype.itemsize).tolist()
    spans = [(first, first + length) for first, length in zip(firsts, dataset.lengths.tolist(), strict=True)]
    return np.concatenate(dataset.read(spans or [(0, 0)]))
