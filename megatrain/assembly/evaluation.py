"""Opens the file that `evaluate` scores, for the task that it is scored by."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch.utils.data import default_collate

from megatrain.assembly.data import text_samples
from megatrain.assembly.user_code import UserCode, import_named
from megatrain.checkpoint.stored_model import StoredModel
from megatrain.config.combinations import check_table_flags, refuse_any
from megatrain.config.glm_markers import markers_of
from megatrain.config.options import Choices, build
from megatrain.config.resolve import stored_model_settings, stored_settings, stored_values
from megatrain.config.settings import TABLE_TASKS, DataSettings, TableSettings, TextSettings
from megatrain.config.tools import EvaluateSettings
from megatrain.contracts import Task
from megatrain.data.collate import pack_labelled
from megatrain.data.samples import Collate, Once
from megatrain.data.tables.columns import Columns
from megatrain.data.tables.framing import Frame
from megatrain.data.tables.table import Table, read_table
from megatrain.data.text.cache import TokenCache
from megatrain.data.text.corpus import Corpus, parse_data_path
from megatrain.data.text.splits import split_corpus
from megatrain.data.text.windows import Windows
from megatrain.data.tokenizers.kinds import ByteTokenizer, Tokenizer
from megatrain.errors import InputError, suggestion
from megatrain.tasks.classify import Classification, Cloze
from megatrain.tasks.infilling import Infilling
from megatrain.tasks.lambada import Lambada
from megatrain.tasks.lm import LanguageModelling
from megatrain.tasks.multiple_choice import MultipleChoice
from megatrain.tasks.sft import SFTTask
from megatrain.tasks.table_task import TableTask
from megatrain.utils.wording import counted

_TASKS = ["perplexity", "lambada", "lm", *TABLE_TASKS]


@dataclass(frozen=True)
class EvalSet:
    task: Task
    data: Any
    collate: Collate
    total: int  # rows, or tokens of text


def open_eval_set(
    choices: Choices, stored: StoredModel, tokenizer: Tokenizer | None, say: Callable[[str], None]
) -> EvalSet:
    settings, model = build(EvaluateSettings, choices), stored_model_settings(stored.settings)
    trained = stored.settings.get("task")
    name = settings.task or (trained if trained in TABLE_TASKS else "perplexity")
    if name not in _TASKS and ":" not in name:
        raise InputError(f"--task {name} is none of {', '.join(_TASKS)} or FILE.py:NAME{suggestion(name, _TASKS)}")
    check_table_flags("sft" if name == "lambada" else name, choices)
    if name != "perplexity":
        refuse_any(choices, ["stride"], "is for --task perplexity; remove it")
    length = settings.seq_length or stored.settings.get("seq_length") or DataSettings().seq_length
    if length > (longest := model.max_position_embeddings or length) and not model.use_rotary_position_embeddings:
        raise InputError(f"--seq-length {length} is longer than the {longest} positions of {stored.name}; lower it")

    kept = stored_values(TableSettings, stored.settings) if name == trained else {}
    inherited = ["pattern", "label_words", "cut_long_rows", "strip_messages", "drop_unknown_characters"]
    tables = build(
        TableSettings, choices, **{key: kept[key] for key in inherited if key in kept and key not in choices}
    )
    text = build(TextSettings, choices)
    if "prepend_bos" not in choices:
        text = replace(text, prepend_bos=stored.settings.get("prepend_bos", True))
    frame = Frame(
        tokenizer or ByteTokenizer(),
        length,
        markers_of(model),
        stored.is_built_in,
        stored.settings.get("vocab_size"),
        text.prepend_bos,
        tables.drop_unknown_characters,
    )
    if bool(stored.labels) != (name == "classify" and not tables.pattern):
        if stored.labels:
            raise InputError(f"{stored.name} is a classifier; score it with --task classify and no --pattern")
        raise InputError(f"{stored.name} is not a classifier; finetune it, or give a --pattern and --label-words")
    if name not in ("lambada", *TABLE_TASKS):
        return _text_eval_set(name, settings, text, stored, tokenizer, frame, say)
    if tokenizer is None:
        raise InputError(f"{stored.name} has no tokenizer; name the one that it used, with --tokenizer")
    labels = stored.labels or [entry.partition("=")[0].strip() for entry in tables.label_words]
    table = read_table(settings.data, tables.header, labels=labels if name in ("classify", "sft") else None)
    fits = tables.fit_seq_length
    if fits is None:
        fits = settings.seq_length is None and (name != trained or bool(kept.get("fit_seq_length")))
    if fits:
        frame = replace(frame, length=max(length, longest))
    task = _table_task(name, table, _with_trained_columns(tables, kept, table), frame, labels)
    if name == "classify" and not (tables.text_columns or tables.pattern):
        _check_as_many_texts(table, task.settled["text_columns"], kept.get("text_columns", ()))
    rows = task.read(table, needs_label=False)
    task.shorten_to_fit([rows], least=length)
    say(f"{table.path}: {', '.join(rows.facts)}")
    return EvalSet(task, rows, task.collate, len(rows))


def _table_task(name: str, table: Table, settings: TableSettings, frame: Frame, labels: list[str]) -> TableTask:
    """The table may lack its labels or responses."""
    if name == "lambada":
        return Lambada(settings, frame)
    if name == "sft":
        return SFTTask(table, settings, frame, needs_label=False)
    if name == "multiple-choice":
        return MultipleChoice(table, settings, frame, needs_label=False)
    columns = Columns.of_rows_to_predict(table, settings.text_columns, settings.label_column, labels)
    if settings.pattern or settings.label_words:
        return Cloze(table, columns, settings, frame)
    return Classification(table, columns, labels, frame)


def _check_as_many_texts(table: Table, found: Sequence[str], trained: Sequence[str]) -> None:
    if trained and len(found) != len(trained):
        raise InputError(
            f"{table.path} has {counted(len(found), 'text')} in each row ({', '.join(found)}), and the model learnt "
            f"from {len(trained)}; choose with --text-columns, or put a text that holds commas in double quotes"
        )


def _with_trained_columns(asked: TableSettings, trained: dict[str, Any], table: Table) -> TableSettings:
    """Those of the run, if this table has them. Guessing again might choose others, or count labels otherwise."""
    label = trained.get("label_column")
    inputs = {*trained.get("text_columns", ()), *trained.get("choice_columns", ())}
    has_label = label in table.columns
    has_the_same_places = has_label and table.columns[-1] in {*inputs, label}
    keys = ["first_choice"]
    if inputs and inputs <= set(table.columns) and (table.has_header or has_the_same_places):
        keys += ["text_columns", "choice_columns", *(["label_column"] if has_label else [])]
    return replace(asked, **{key: trained[key] for key in keys if key in trained and getattr(asked, key) in (None, ())})


def _text_eval_set(
    name: str,
    settings: EvaluateSettings,
    text: TextSettings,
    stored: StoredModel,
    tokenizer: Tokenizer | None,
    frame: Frame,
    say: Callable[[str], None],
) -> EvalSet:
    (source,) = parse_data_path([settings.data])
    if source.files and tokenizer is None:
        raise InputError(f"{stored.name} has no tokenizer; name the one that it used, with --tokenizer")
    corpus = source.open(TokenCache(None, text, say), tokenizer)
    vocab_size = stored.settings.get("vocab_size") or 2**62
    corpus.check_vocabulary(vocab_size)
    if name == "perplexity":
        # The token that ends the last document is not in the file.
        tokens = _stream(corpus)[: -1 if source.files and frame.tokenizer.eod is not None else None]
        stride = settings.stride or frame.length // 2
        if stride > frame.length or len(tokens) < 2:
            problem = f"--stride {stride} would pass over text; lower it to {frame.length} or less"
            raise InputError(
                problem if len(tokens) > 1 else f"{settings.data} has fewer than two tokens; check the file"
            )
        windows = Windows(tokens, frame, stride)
        return EvalSet(
            LanguageModelling(), windows, lambda rows: pack_labelled(rows, frame.shares_rows), len(tokens) - 1
        )

    # As finetuning scores its validation file.
    whole = split_corpus(corpus, "1")[0]
    assert whole is not None
    trained, total = stored_settings(stored.settings), whole.token_count - 1
    trained = replace(trained, data=replace(trained.data, seq_length=frame.length))
    samples = Once(text_samples(whole, trained, vocab_size, tokenizer, seed=None))
    if frame.markers:
        return EvalSet(filling := Infilling(trained.infilling.mem_length), samples, filling.collate, total)
    task = UserCode(task=import_named(name, "--task") if name != "lm" else None).with_task().task
    assert task is not None
    return EvalSet(task, samples, default_collate, total)


def _stream(corpus: Corpus) -> np.ndarray:
    dataset = corpus.dataset
    return np.concatenate([dataset[number] for number in range(len(dataset))] or [dataset.tokens[:0]])
