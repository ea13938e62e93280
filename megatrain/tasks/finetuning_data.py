"""Opens the files of `--train-data`, `--valid-data` and `--test-data` for a built-in task."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pkgutil import resolve_name
from typing import Any

import torch

from megatrain.config.glm_markers import markers_of
from megatrain.config.model import ModelSettings
from megatrain.config.settings import Settings
from megatrain.config.values import named_files
from megatrain.data.collate import Packing
from megatrain.data.data_sets import DataSet
from megatrain.data.samples import Examples, Once, Samples
from megatrain.data.schedule import Blend
from megatrain.data.tables.columns import count_distinct, values_of
from megatrain.data.tables.framing import Frame
from megatrain.data.tables.table import Table, read_table
from megatrain.data.text.corpus import TokenCache, source_of
from megatrain.data.text.infilling import SpanMasker
from megatrain.data.tokenizers.kinds import ByteTokenizer, CharTokenizer, Tokenizer
from megatrain.data.tokenizers.loading import choose_tokenizer
from megatrain.errors import InputError
from megatrain.monitor.scores import selecting_set
from megatrain.tasks.contract import TaskInputs
from megatrain.tasks.datasets import Growth, RunData, tokenizer_for, vocab_size_of, whole_samples, with_text_task
from megatrain.tasks.glm import BlankedRows, WithInfilling
from megatrain.tasks.registry import TABLE_TASKS
from megatrain.tasks.table_task import TableTask
from megatrain.utils.wording import counted

_LONGEST_LABEL = 64


@dataclass(frozen=True)
class ModelKind:
    """The model that is to read the examples."""

    architecture: str
    is_built_in: bool  # and so can keep apart the sequences that share a row


def open_files(
    settings: Settings, stored: Tokenizer | None, reader: ModelKind, growth: Growth, say: Callable[[str], None]
) -> RunData:
    files = settings.finetuning
    if files.train_data is None:
        raise InputError("there is no data to train on; give --train-data FILE, or train_data in Python")
    valid = named_files(settings.reports.valid_data, "--valid-data")
    is_table = settings.training.task in TABLE_TASKS
    if not valid and (dataset := DataSet.open(files.train_data, is_table)) and (split := dataset.held_out_split()):
        valid = {"validation": files.train_data}
        say(f"{dataset.name}: validating on its {split} split")
    names = [files.train_data, *(valid.values() or [None]), files.test_data]
    if is_table:
        data = _tables(settings, _read_tables(names, settings), stored, reader, growth, say)
    else:
        data = _texts(settings, names, stored, growth, say)
    *sets, test = data.held_out
    return replace(data, held_out=[dict(zip(valid, sets, strict=True)) if len(valid) > 1 else sets[0], test])


def _read_tables(names: list[str | None], settings: Settings) -> list[Table | None]:
    """Read the training table, each validation table, and the test table, which may be a list of sentences."""
    training, *validation, test = names
    assert training is not None
    read = partial(read_table, header=settings.tables.header, cache=settings.data.data_cache_path)
    first = read(training)
    tables = [first, *(read(name, like=first, use="validation") if name else None for name in validation)]
    if test is None:
        return [*tables, None]
    fewest = min(first.columns, key=partial(count_distinct, first))
    labels = {value[:_LONGEST_LABEL] for value in values_of(first, fewest)}
    labels |= {str(number) for number in range(len(first.classes.get(fewest, ())))}
    return [*tables, read(test, like=first, labels=labels, use="test")]


def _selecting(settings: Settings) -> int:
    names = named_files(settings.reports.valid_data, "--valid-data")
    return selecting_set(names, settings.reports.validation_metric)


def _tables(
    settings: Settings,
    tables: list[Table | None],
    stored: Tokenizer | None,
    reader: ModelKind,
    growth: Growth,
    say: Callable[[str], None],
) -> RunData:
    kind = TABLE_TASKS[settings.training.task]
    options = settings.tables
    first = tables[0]
    assert first is not None

    def characters() -> str:
        return first.characters() + (options.pattern or "") + "".join(options.label_words) + " \n:UserAssistantSystem"

    tokenizer = choose_tokenizer(settings.tokenizer, stored, characters) or ByteTokenizer()
    if isinstance(tokenizer, CharTokenizer) and growth.adds_characters:
        own_text = "".join(table.characters() for table in tables if table) + (options.pattern or "")
        size_before = tokenizer.vocab_size
        tokenizer = tokenizer.extended(own_text + "".join(options.label_words) + kind.added_characters)
        if stored and (gained := tokenizer.vocab_size - size_before):
            say(f"the tokenizer and the embedding gain {counted(gained, 'character')} that they lacked")
    vocab_size = vocab_size_of(settings, tokenizer, [])
    assert vocab_size is not None
    markers = markers_of(replace(settings.model, vocab_size=vocab_size))
    length = growth.longest or settings.data.seq_length
    packing = _packing(settings.model) if reader.is_built_in else "padded"
    frame = Frame(
        tokenizer,
        length,
        markers,
        packing,
        vocab_size,
        settings.text.prepend_bos,
        options.drop_unknown_characters,
        reader.architecture,
        settings.text.special_tokens_as,
        settings.text.allow_unknown_tokens,
    )
    task = resolve_name(kind.builder)(
        TaskInputs(first, options, settings.of(kind.settings) if kind.settings else None, frame, say)
    )
    training = task.read(first, needs_label=True, is_learnt=True)
    held_out = [
        None if table is None else task.read(table, needs_label=table is not tables[-1]) for table in tables[1:]
    ]
    task.shorten_to_fit([training, *filter(None, held_out)], least=settings.data.seq_length)
    say(f"{first.path}: {', '.join(training.facts)}")
    for table, rows in zip(tables[1:], held_out, strict=True):
        if table and rows:
            say(f"{table.path}: {', '.join(rows.facts)}; {rows.count_among(training):,} are also training rows")

    examples: Any = training
    whole: TableTask | WithInfilling = task
    if markers and (weight := settings.infilling.block_lm_ratio):
        examples = BlankedRows(training, SpanMasker(settings.infilling, markers, tokenizer), markers)
        whole = WithInfilling(task, weight)
    size = f"{len(training):,} rows"
    return RunData(
        training=Blend([Examples(examples, settings.training.seed)], [1]),
        fingerprints=[{"name": str(first.path), "size": size, "share": 1.0, "fingerprint": training.fingerprint}],
        tokenizer=tokenizer,
        vocab_size=vocab_size,
        held_out=held_out,
        validation_fingerprint=selecting.fingerprint if (selecting := held_out[_selecting(settings)]) else None,
        collate=whole.collate,
        labels=task.head_labels,
        task=whole,
        columns=task.settled | ({"fit_seq_length": True} if growth.longest else {}),
        seq_length=task.frame.length,
        rows=training,
        tokens_per_row=int(training.token_counts.mean()) if packing == "one row" else 0,
    )


def _packing(model: ModelSettings) -> Packing:
    """One row has no padding, and a CPU's attention skips the other sequences in it at no cost.

    Dropout is drawn by a token's place in the batch, so a model that has it keeps the rows of its stored runs. So does
    a mixture that counts the padding, for its capacity or for a balancing loss over each pass.
    """
    needs_rows = model.has_dropout or model.block_lm or model.routes_by_pass
    return "rows" if needs_rows or torch.accelerator.is_available() else "one row"


def _texts(
    settings: Settings, names: list[str | None], stored: Tokenizer | None, growth: Growth, say: Callable[[str], None]
) -> RunData:
    """Open each file as one corpus, packed as for pretraining."""
    cache = TokenCache(settings.data.data_cache_path, settings.text, say, settings.data.data_cache_mb)
    uses = ["training", *["validation"] * (len(names) - 2), "test"]
    sources = [source_of(name, use) if name else None for name, use in zip(names, uses, strict=True)]
    given = [source for source in sources if source]
    tokenizer = tokenizer_for(given, [], settings, stored, growth, cache)
    corpora = [source.open(cache, tokenizer) if source else None for source in sources]
    vocab_size = vocab_size_of(settings, tokenizer, [corpus for corpus in corpora if corpus])
    assert vocab_size is not None

    samples: list[Samples | None] = [None] * len(corpora)
    for index, corpus in enumerate(corpora):
        if corpus is not None:
            seed = None if index else settings.training.seed
            samples[index] = whole_samples(corpus, settings, vocab_size, tokenizer, seed)
            say(f"{corpus.name}: {corpus.describe()}")
    training, corpus = samples[0], corpora[0]
    assert training is not None and corpus is not None
    selecting = corpora[1 + _selecting(settings)]
    data = RunData(
        training=Blend([training], [1]),
        fingerprints=[{"name": corpus.name, "size": corpus.describe(), "share": 1.0, **corpus.record}],
        tokenizer=tokenizer,
        vocab_size=vocab_size,
        tokens_per_sample=settings.data.seq_length,
        held_out=[None if part is None else Once(part) for part in samples[1:]],
        validation_fingerprint=None if selecting is None else selecting.fingerprint,
    )
    return with_text_task(data, settings)
