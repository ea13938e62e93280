"""Opens the files of `--train-data`, `--valid-data` and `--test-data` for a built-in task."""

from collections.abc import Callable

from megatrain.assembly.data import RunData, vocab_size_of
from megatrain.config.settings import Settings
from megatrain.data.blend import Blend
from megatrain.data.cache import TokenCache
from megatrain.data.corpus import parse_data_path
from megatrain.data.labelled import Columns, LabelledTexts, cell, find_labels
from megatrain.data.packing import PackedSamples
from megatrain.data.samples import Examples, Once
from megatrain.data.splits import split_corpus
from megatrain.data.tables import read_table
from megatrain.data.tokenizer import ByteTokenizer, Tokenizer
from megatrain.data.tokenizer_choice import choose_tokenizer
from megatrain.errors import InputError
from megatrain.tasks.classification import collate_labelled


def open_files(settings: Settings, stored: Tokenizer | None, say: Callable[[str], None]) -> RunData:
    files = settings.finetuning
    if files.train_data is None:
        raise InputError("there is no data to train on; give --train-data FILE, or train_data in Python")
    names = [files.train_data, files.valid_data, files.test_data]
    return (_labelled if settings.training.task == "classify" else _texts)(settings, names, stored, say)


def _labelled(
    settings: Settings, names: list[str | None], stored: Tokenizer | None, say: Callable[[str], None]
) -> RunData:
    header = settings.finetuning.header
    assert names[0] is not None
    training = read_table(names[0], header)
    tables = [training, *(read_table(name, header, like=training) if name else None for name in names[1:])]
    columns = Columns.choose(training, settings.finetuning.text_columns, settings.finetuning.label_column)
    assert columns.label is not None
    labels = find_labels(training, columns.label, say)

    def characters() -> str:
        return "".join(cell(row, name) for row in training.rows for name in columns.texts)

    tokenizer = choose_tokenizer(settings.tokenizer, stored, characters) or ByteTokenizer()
    datasets: list[LabelledTexts | None] = [None] * 3
    for index, table in enumerate(tables):
        if table is None:
            continue
        own = columns.within(table, training, needs_label=index < 2)
        rows = datasets[index] = LabelledTexts(table, own, labels, tokenizer, settings.data.seq_length)
        facts = [f"{len(rows):,} rows", "line 1 is a header" if table.has_header else "no header"]
        facts += [
            f"text in column {' and '.join(own.texts)}",
            f"label in column {own.label}" if own.label else "no label",
        ]
        if rows.cut_rows:
            facts.append(f"{rows.cut_rows:,} rows cut to --seq-length {settings.data.seq_length}")
        if rows.unknown_characters:
            facts.append(f"{rows.unknown_characters:,} characters left out, which the char tokenizer lacks")
        say(f"{table.path}: {', '.join(facts)}")

    examples = datasets[0]
    assert examples is not None
    digest = examples.fingerprint
    fingerprint = {"name": str(training.path), "size": f"{len(examples):,} rows", "share": 1.0, "fingerprint": digest}
    return RunData(
        training=Blend([Examples(examples, settings.training.seed)], [1]),
        fingerprints=[fingerprint],
        tokenizer=tokenizer,
        vocab_size=vocab_size_of(settings.model.vocab_size, tokenizer, []),
        held_out=datasets[1:],
        validation_fingerprint=None if datasets[1] is None else datasets[1].fingerprint,
        collate=collate_labelled,
        labels=labels,
    )


def _texts(
    settings: Settings, names: list[str | None], stored: Tokenizer | None, say: Callable[[str], None]
) -> RunData:
    """Each file is one corpus, packed as for pretraining."""
    cache = TokenCache(settings.data.data_cache_path, settings.text, say)
    sources = [parse_data_path([name])[0] if name else None for name in names]
    given = [source for source in sources if source]
    tokenizer = choose_tokenizer(settings.tokenizer, stored, lambda: "".join(s.characters(cache) for s in given))
    if tokenizer is None and any(source.files for source in given):
        tokenizer = ByteTokenizer()
    corpora = [source.open(cache, tokenizer) if source else None for source in sources]
    vocab_size = vocab_size_of(settings.model.vocab_size, tokenizer, [corpus for corpus in corpora if corpus])
    assert vocab_size is not None

    samples: list[PackedSamples | None] = [None] * 3
    for index, corpus in enumerate(corpora):
        if corpus is not None:
            corpus.check_vocabulary(vocab_size)
            whole = split_corpus(corpus, "1")[0]
            assert whole is not None
            seed = None if index else settings.training.seed
            samples[index] = PackedSamples(whole, settings.data, vocab_size, seed)
            say(f"{corpus.name}: {corpus.describe()}")
    training, corpus = samples[0], corpora[0]
    assert training is not None and corpus is not None
    return RunData(
        training=Blend([training], [1]),
        fingerprints=[
            {"name": corpus.name, "size": corpus.describe(), "share": 1.0, "fingerprint": corpus.fingerprint}
        ],
        tokenizer=tokenizer,
        vocab_size=vocab_size,
        tokens_per_sample=settings.data.seq_length,
        held_out=[None if part is None else Once(part) for part in samples[1:]],
        validation_fingerprint=None if corpora[1] is None else corpora[1].fingerprint,
    )
