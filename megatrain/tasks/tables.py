"""Opens the tables of `--train-data`, `--valid-data` and `--test-data`, or of `evaluate`, for a built-in task."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pkgutil import resolve_name
from typing import Any

import torch

from megatrain.config.glm_markers import markers_of
from megatrain.config.model import ModelSettings
from megatrain.config.settings import Settings
from megatrain.data.collate import Packing
from megatrain.data.held_out import HeldOut
from megatrain.data.samples import Examples
from megatrain.data.schedule import Blend
from megatrain.data.tables.columns import count_distinct, values_of
from megatrain.data.tables.framing import Frame
from megatrain.data.tables.table import Table, read_table
from megatrain.data.text.infilling import SpanMasker
from megatrain.data.tokenizers.kinds import ByteTokenizer, CharTokenizer, Tokenizer
from megatrain.data.tokenizers.loading import choose_tokenizer
from megatrain.tasks.contract import TaskInputs
from megatrain.tasks.glm import BlankedRows, WithInfilling
from megatrain.tasks.kind import TaskKind
from megatrain.tasks.registry import TABLE_TASKS
from megatrain.tasks.run_data import Learner, RunData, vocab_size_of
from megatrain.tasks.table_task import TableTask
from megatrain.utils.wording import counted

_LONGEST_LABEL = 64


def open_tables(settings: Settings, valid: Mapping[str, str], learner: Learner, say: Callable[[str], None]) -> RunData:
    kind = TABLE_TASKS[settings.training.task]
    has_test = settings.finetuning.test_data is not None
    first, *others = tables = _read_tables(settings, list(valid.values()))
    tokenizer, gained = learner.fitted(_tokenizer(settings, kind, tables, learner, say), settings.tokenizer)
    vocab_size = vocab_size_of(settings, tokenizer, [], gained)
    assert vocab_size is not None
    packing = _packing(settings.model) if learner.keeps_documents_apart else "padded"
    sized = replace(settings, model=replace(settings.model, vocab_size=vocab_size))
    frame = frame_of(sized, tokenizer, learner.longest or settings.data.seq_length, packing, learner.architecture)
    task = build_task(kind, first, settings, frame, say)
    training = task.read(first, needs_label=True, is_learnt=True)
    held_out = [task.read(table, needs_label=not (has_test and table is others[-1])) for table in others]
    task.shorten_to_fit([training, *held_out], least=settings.data.seq_length)
    say(f"{first.path}: {', '.join(training.facts)}")
    for table, rows in zip(others, held_out, strict=True):
        say(f"{table.path}: {', '.join(rows.facts)}; {rows.count_among(training):,} are also training rows")

    examples: Any = training
    whole: TableTask | WithInfilling = task
    if (markers := frame.markers) and (weight := settings.infilling.block_lm_ratio):
        examples = BlankedRows(training, SpanMasker(settings.infilling, markers, tokenizer), markers)
        whole = WithInfilling(task, weight)
    size = f"{len(training):,} rows"
    sets = [HeldOut.of(rows, "the table", fingerprint=rows.fingerprint) for rows in held_out]
    return RunData(
        training=Blend([Examples(examples, settings.training.seed)], [1]),
        has_epochs=True,
        fingerprints=[{"name": str(first.path), "size": size, "share": 1.0, "fingerprint": training.fingerprint}],
        tokenizer=tokenizer,
        vocab_size=vocab_size,
        validation=dict(zip(valid, sets, strict=False)),
        test=sets[-1] if has_test else None,
        collate=whole.collate,
        labels=task.head_labels,
        task=whole,
        columns=task.settled | ({"fit_seq_length": True} if learner.longest else {}),
        seq_length=task.frame.length,
        rows=training,
        gained_ids=gained,
        tokens_per_row=int(training.token_counts.mean()) if packing == "one row" else 0,
    )


def frame_of(settings: Settings, tokenizer: Tokenizer, length: int, packing: Packing, architecture: str) -> Frame:
    return Frame(
        tokenizer,
        length,
        markers_of(settings.model),
        packing,
        settings.model.vocab_size,
        settings.text.prepend_bos,
        settings.tables.drop_unknown_characters,
        architecture,
        settings.text.special_tokens_as,
        settings.text.allow_unknown_tokens,
    )


def build_task(
    kind: TaskKind,
    table: Table,
    settings: Settings,
    frame: Frame,
    say: Callable[[str], None],
    trained_labels: list[str] | None = None,
) -> TableTask:
    own: Any = settings.of(kind.settings) if kind.settings else None
    return resolve_name(kind.builder)(TaskInputs(table, settings.tables, own, frame, say, trained_labels))


def _read_tables(settings: Settings, validation: Sequence[str]) -> list[Table]:
    """Read the training table, each validation table, and any test table, which may be a list of sentences."""
    files = settings.finetuning
    assert files.train_data is not None
    read = partial(read_table, header=settings.tables.header, cache=settings.data.data_cache_path)
    first = read(files.train_data)
    tables = [first, *(read(name, like=first, use="validation") for name in validation)]
    if files.test_data is None:
        return tables
    fewest = min(first.columns, key=partial(count_distinct, first))
    labels = {value[:_LONGEST_LABEL] for value in values_of(first, fewest)}
    labels |= {str(number) for number in range(len(first.classes.get(fewest, ())))}
    return [*tables, read(files.test_data, like=first, labels=labels, use="test")]


def _tokenizer(
    settings: Settings, kind: TaskKind, tables: Sequence[Table], learner: Learner, say: Callable[[str], None]
) -> Tokenizer:
    """Return the tokenizer of the flags or the starting weights. A char tokenizer gains what it lacks, if it may."""
    words = (settings.tables.pattern or "") + "".join(settings.tables.label_words)

    def characters() -> str:
        return tables[0].characters() + words + " \n:UserAssistantSystem"

    tokenizer = choose_tokenizer(settings.tokenizer, learner.tokenizer, characters) or ByteTokenizer()
    if not (isinstance(tokenizer, CharTokenizer) and learner.adds_characters):
        return tokenizer
    extended = tokenizer.extended("".join(table.characters() for table in tables) + words + kind.added_characters)
    if learner.tokenizer and (gained := extended.vocab_size - tokenizer.vocab_size):
        say(f"the tokenizer and the embedding gain {counted(gained, 'character')} that they lacked")
    return extended


def _packing(model: ModelSettings) -> Packing:
    """Choose how a batch is packed. One row has no padding, and a CPU's attention skips its other sequences for free.

    Dropout is drawn by a token's place in the batch, so a model that has it keeps the rows of its stored runs. So does
    a mixture that counts the padding, for its capacity or for a balancing loss over each pass.
    """
    needs_rows = model.has_dropout or model.block_lm or model.routes_by_pass
    return "rows" if needs_rows or torch.accelerator.is_available() else "one row"
