"""Opens a run's data: token corpora from `--data-path`, or the user's own datasets."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from megatrain.config.glm_markers import markers_of
from megatrain.config.settings import Settings, TrainingSettings
from megatrain.config.values import named_files
from megatrain.contracts import Task
from megatrain.data.checksums import Checksums, checksums_of
from megatrain.data.samples import Collate, Examples, RunningTotal, Samples, check_dataset
from megatrain.data.schedule import Blend, DataSchedule
from megatrain.data.streams import Stream, is_stream
from megatrain.data.text.corpus import Corpus, Source, TokenCache, parse_data_path, source_of
from megatrain.data.text.infilling import InfillingSamples, SpanMasker, segments_of
from megatrain.data.text.packing import SPLIT_NAMES, PackedSamples, Split, parse_split, split_corpus
from megatrain.data.tokenizers.kinds import ByteTokenizer, CharTokenizer, Tokenizer
from megatrain.data.tokenizers.loading import choose_tokenizer
from megatrain.errors import InputError
from megatrain.monitor.scores import selecting_set
from megatrain.tasks.glm import Infilling
from megatrain.tasks.table_task import Rows
from megatrain.utils.seeds import derive_seed


@dataclass(frozen=True)
class Growth:
    """How far a new run may grow its model to fit its data. By default it may not, as for a run that has begun."""

    longest: int | None = None  # that --seq-length may become
    adds_characters: bool = False  # to a char tokenizer, and their rows to the embedding


@dataclass(frozen=True)
class RunData:
    training: Blend  # of no sources, if the run reads a stream
    fingerprints: list[dict[str, Any]]  # of each source: its name, size, share and fingerprint
    tokenizer: Tokenizer | None
    vocab_size: int | None
    tokens_per_sample: int = 0  # 0 unless the samples are packed text
    # These two are for pretraining, which scores a part of each.
    validation: Mapping[str, Blend | Stream] = field(default_factory=dict)
    test: Blend | Stream | None = None
    held_out: Sequence[Any] = (None, None)  # for finetuning: the validation set or several by name, and the test set
    validation_fingerprint: int | str | None = None  # of the set that selects the best
    validation_content: Callable[[Checksums | None], Checksums] | None = None  # if that is only its size
    stream: Stream | None = None
    collate: Collate | None = None
    labels: list[str] | None = None  # the classes of a classifier's output layer
    task: Task | None = None  # if the data decides it
    columns: dict[str, Any] = field(default_factory=dict)  # the settings that a table has settled
    seq_length: int | None = None  # that fits the tables' rows
    rows: Rows | None = None  # the training examples, if they come from a table
    tokens_per_row: int = 0  # of those examples on average, if all their batches suit one compiled block

    @property
    def valid_data(self) -> Any:
        """The validation set of a finetuning run, several by name, or None."""
        return self.held_out[0]

    @property
    def found_settings(self) -> dict[str, Any]:
        """The settings whose values only the data could tell."""
        return self.columns | ({"vocab_size": self.vocab_size} if self.vocab_size else {})

    def data_schedule(self, training: TrainingSettings, by_epochs: bool) -> DataSchedule:
        epoch_size = len(self.training.sources[0]) if by_epochs else None
        return DataSchedule.straight(self.training, training.global_batch_size, epoch_size, training.rampup_batch_size)

    def token_counter(self) -> Callable[[int], int]:
        """Return what counts the tokens, without padding, in a run's first samples. It gives 0 if they are no text."""
        if self.rows is None:
            return lambda samples: samples * self.tokens_per_sample
        (examples,) = self.training.sources
        assert isinstance(examples, Examples)
        return RunningTotal(examples, self.rows.token_counts)

    def iterations_in_an_epoch(self, global_batch_size: int) -> int:
        """Return the iterations in one pass over the data, or 0 for a stream, whose length is not known."""
        return -(-sum(map(len, self.training.sources)) // global_batch_size)


def open_data(
    settings: Settings, datasets: Sequence[Any], stored: Tokenizer | None, growth: Growth, say: Callable[[str], None]
) -> RunData:
    """`stored` is the tokenizer of the checkpoint that the run starts from."""
    has_datasets = any(dataset is not None for dataset in datasets)
    if has_datasets and settings.data.data_path:
        raise InputError("data_path and train_data, valid_data or test_data both give the data; pass one kind")
    if datasets[0] is None and not settings.data.data_path:
        raise InputError("there is no data to train on; give --data-path FILE, or train_data in Python")
    return _own_datasets(settings, datasets, stored) if has_datasets else _corpora(settings, stored, growth, say)


def _own_datasets(settings: Settings, datasets: Sequence[Any], stored: Tokenizer | None) -> RunData:
    training, valid, test = datasets
    if isinstance(valid, dict) and not valid:
        raise InputError("valid_data names no set; give at least one, or None")
    sets = {} if valid is None else valid if isinstance(valid, dict) else {"validation": valid}
    validation = {str(name): _source(each, "valid_data", 0) for name, each in sets.items()}
    source = _source(training, "train_data", settings.training.seed)
    selecting: Any = [*sets.values(), None][selecting_set(sets, settings.reports.validation_metric)]
    mark = source.describe() if isinstance(source, Stream) else str(len(training))
    size = mark if isinstance(source, Stream) else f"{len(training):,} examples"
    tokenizer = choose_tokenizer(settings.tokenizer, stored, lambda: "")
    is_list = selecting is not None and not is_stream(selecting)
    return RunData(
        training=Blend([], []) if isinstance(source, Stream) else source,
        fingerprints=[{"name": "train_data", "size": size, "share": 1.0, "fingerprint": mark}],
        tokenizer=tokenizer,
        vocab_size=vocab_size_of(settings, tokenizer, []),
        validation=validation,
        test=None if test is None else _source(test, "test_data", 0),
        held_out=[valid, test],
        validation_fingerprint=None if selecting is None else "a stream" if is_stream(selecting) else len(selecting),
        validation_content=partial(checksums_of, selecting.__getitem__, len(selecting)) if is_list else None,
        stream=source if isinstance(source, Stream) else None,
    )


def _source(dataset: Any, keyword: str, seed: int) -> Blend | Stream:
    if not is_stream(dataset):
        check_dataset(dataset, keyword)
        return Blend([Examples(dataset, seed)], [1])
    stream = Stream(dataset, keyword)
    if keyword != "train_data":
        stream.check_repeats()
    return stream


def _corpora(settings: Settings, stored: Tokenizer | None, growth: Growth, say: Callable[[str], None]) -> RunData:
    parse_split(settings.data.split)
    sources = parse_data_path(settings.data.data_path)
    files = named_files(settings.reports.valid_data, "--valid-data")
    further = {name: source_of(file, "validation") for name, file in files.items()}
    cache = TokenCache(settings.data.data_cache_path, settings.text, say, settings.data.data_cache_mb)
    tokenizer = tokenizer_for(sources, list(further.values()), settings, stored, growth, cache)
    corpora = [source.open(cache, tokenizer) for source in sources]
    vocab_size = vocab_size_of(settings, tokenizer, corpora)
    assert vocab_size is not None

    splits = []
    for corpus in corpora:
        corpus.check_vocabulary(vocab_size)
        splits.append(split_corpus(corpus, settings.data.split))
        sizes = [f"{part.token_count:,} {name}" for name, part in zip(SPLIT_NAMES, splits[-1], strict=True) if part]
        say(f"{corpus.name}: {corpus.describe()}; split into {', '.join(sizes)}")

    def blend(index: int) -> Blend | None:
        parts = [part for split in splits if (part := split[index])]
        seeds = [derive_seed(settings.training.seed, "corpus", n) if index == 0 else None for n in range(len(parts))]
        samples = [
            text_samples(part, settings, vocab_size, tokenizer, seed) for part, seed in zip(parts, seeds, strict=True)
        ]
        if not parts:
            return None
        pairs = zip(sources, samples, strict=True)
        return Blend(
            samples, [len(own) if source.weight is None else source.weight for source, own in pairs], _names(sources)
        )

    training = blend(0)
    assert training is not None
    fingerprints = [
        {"name": corpus.name, "size": corpus.describe(), "share": float(share), **corpus.record}
        for corpus, share in zip(corpora, training.shares, strict=True)
    ]
    validation: dict[str, Blend | Stream] = {"validation": split} if (split := blend(1)) else {}
    for name, source in further.items():
        if name in validation:
            raise InputError(f"the split is already named {name}; give --valid-data another, as in other={source.name}")
        corpus = source.open(cache, tokenizer)
        validation[name] = Blend([whole_samples(corpus, settings, vocab_size, tokenizer, None)], [1])
        say(f"{corpus.name}: {corpus.describe()}, for validation")
    data = RunData(training, fingerprints, tokenizer, vocab_size, settings.data.seq_length, validation, blend(2))
    return with_text_task(data, settings)


def _names(sources: Sequence[Source]) -> list[str]:
    """Return each corpus's name: the user's, or else its file's stem, or its path where two would be alike."""
    if len(sources) == 1 and not sources[0].title:
        return []
    short = [source.title or Path(source.name).name.partition(".")[0].strip("*?") for source in sources]
    pairs = zip(short, sources, strict=True)
    names = [name if source.title or (name and short.count(name) == 1) else source.name for name, source in pairs]
    return [name if names.count(name) == 1 else f"{name} {number}" for number, name in enumerate(names, 1)]


def tokenizer_for(
    sources: Sequence[Source],
    further: Sequence[Source],
    settings: Settings,
    stored: Tokenizer | None,
    growth: Growth,
    cache: TokenCache,
) -> Tokenizer | None:
    """Return the tokenizer of the flags, the starting weights or the datasets. Text with none is read as bytes.

    A new char tokenizer is made from the `sources`, and the characters of the `further` ones are added to it.
    """
    tokenizer = choose_tokenizer(settings.tokenizer, stored, lambda: "".join(s.characters(cache) for s in sources))
    tokenizer = tokenizer or next(filter(None, (source.made_by(cache) for source in sources)), None)
    texts = [source for source in [*sources, *further] if source.files]
    if tokenizer is None and texts:
        if any(source.prefix for source in sources):
            raise InputError("the data mixes text with tokens; name the tokenizer that made those, with --tokenizer")
        return ByteTokenizer()
    if not isinstance(tokenizer, CharTokenizer):
        return tokenizer
    characters = "".join(source.characters(cache) for source in texts)
    if growth.adds_characters:
        return tokenizer.extended(characters)
    if new := tokenizer.lacking(characters):
        raise InputError(
            f"the data has changed: it holds {''.join(sorted(new))[:20]!r}, which the checkpoint's char tokenizer "
            "lacks; remove those characters, or start a new run with another --save"
        )
    return tokenizer


def whole_samples(
    corpus: Corpus, settings: Settings, vocab_size: int, tokenizer: Tokenizer | None, seed: int | None
) -> Samples:
    corpus.check_vocabulary(vocab_size)
    whole = split_corpus(corpus, "1")[0]
    assert whole is not None
    return text_samples(whole, settings, vocab_size, tokenizer, seed)


def text_samples(
    split: Split, settings: Settings, vocab_size: int, tokenizer: Tokenizer | None, seed: int | None
) -> Samples:
    """Return a split's samples. With no seed they are held out, and a GLM's blanks are the same in every run."""
    packed = PackedSamples(split, settings.data, vocab_size, seed)
    if (markers := markers_of(replace(settings.model, vocab_size=vocab_size))) is None:
        return packed
    segments = segments_of(settings.infilling, settings.data.seq_length)
    return InfillingSamples(packed, SpanMasker(settings.infilling, markers, tokenizer), segments, seed or 0)


def with_text_task(data: RunData, settings: Settings) -> RunData:
    task = Infilling(settings.infilling.mem_length)
    return replace(data, task=task, collate=task.collate) if settings.model.block_lm else data


def vocab_size_of(settings: Settings, tokenizer: Tokenizer | None, corpora: list[Corpus]) -> int | None:
    """Return the embedding's rows. A pretrained one may lack its tokenizer's last ids, if the data does too."""
    asked = settings.model.vocab_size
    if tokenizer is not None and asked is not None and asked < tokenizer.vocab_size:
        if not settings.checkpoints.load_pretrained:
            raise InputError(
                f"--vocab-size {asked} is smaller than the {tokenizer.kind} tokenizer's {tokenizer.vocab_size}; "
                "leave it out, or name the right tokenizer"
            )
        if isinstance(tokenizer, CharTokenizer):  # it has gained this run's characters
            return tokenizer.vocab_size
    if asked or tokenizer or not corpora:
        return asked or (tokenizer.vocab_size if tokenizer else None)
    if unread := [corpus.name for corpus in corpora if not corpus.is_scanned]:
        raise InputError(f"{unread[0]} is too large to scan for its largest id; give --tokenizer or --vocab-size")
    return max(corpus.largest_id() for corpus in corpora) + 1
