"""Opens text: the blend of `--data-path`, or the file of `--train-data`, with the further files that are scored."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from megatrain.config.glm_markers import markers_of
from megatrain.config.settings import Settings
from megatrain.config.stages import stages_in
from megatrain.data.held_out import HeldOut
from megatrain.data.samples import Once, Samples
from megatrain.data.schedule import Blend
from megatrain.data.text.corpus import Corpus, Source, TokenCache, parse_data_path, source_of
from megatrain.data.text.cutting import EarlierLength
from megatrain.data.text.infilling import InfillingSamples, SpanMasker, segments_of
from megatrain.data.text.packing import SPLIT_NAMES, PackedSamples, Split, parse_split, split_corpus
from megatrain.data.tokenizers.kinds import ByteTokenizer, CharTokenizer, Tokenizer
from megatrain.data.tokenizers.loading import choose_tokenizer
from megatrain.errors import InputError
from megatrain.tasks.glm import Infilling
from megatrain.tasks.past_text import whereabouts
from megatrain.tasks.run_data import Learner, RunData, samples_to_score, vocab_size_of
from megatrain.utils.seeds import derive_seed


@dataclass(frozen=True)
class Packer:
    """Cuts corpora into a model's samples."""

    settings: Settings
    vocab_size: int
    tokenizer: Tokenizer | None

    def split(self, corpus: Corpus, shares: str = "1") -> Sequence[Split | None]:
        corpus.check_vocabulary(self.vocab_size)
        return split_corpus(corpus, shares)

    def samples(self, split: Split | None, seed: int | None = None, earlier: Sequence[EarlierLength] = ()) -> Samples:
        """Return a split's samples. With no seed they are held out, and a GLM's blanks are the same in every run."""
        assert split is not None
        settings = self.settings
        packed = PackedSamples(split, settings.data, self.vocab_size, seed, earlier)
        if (markers := markers_of(replace(settings.model, vocab_size=self.vocab_size))) is None:
            return packed
        segments = segments_of(settings.infilling, settings.data.seq_length)
        return InfillingSamples(packed, SpanMasker(settings.infilling, markers, self.tokenizer), segments, seed or 0)

    def held_out(self, corpus: Corpus, most: int | None = None) -> HeldOut:
        """Return a corpus as a set to score: all of it, or its `most` first samples."""
        samples = self.samples(self.split(corpus)[0])
        if most is None:
            return HeldOut.of(Once(samples), corpus.name, fingerprint=corpus.fingerprint)
        return HeldOut.first_of(Blend([samples], [1]), most)


def open_texts(settings: Settings, valid: Mapping[str, str], learner: Learner, say: Callable[[str], None]) -> RunData:
    """Open the training text, the `valid` files by name, and any test file.

    One file is read in epochs, and its other files are scored whole. A blend is split, and scored on its first samples.
    """
    file, test_file = settings.finetuning.train_data, settings.finetuning.test_data
    shares = "1" if file else settings.data.split
    parse_split(shares)
    sources = [source_of(file, "training")] if file else parse_data_path(settings.data.data_path)
    further = [source_of(each, "validation") for each in valid.values()]
    further += [source_of(test_file, "test")] if test_file else []
    cache = TokenCache(settings.data.data_cache_path, settings.text, say, settings.data.data_cache_mb)
    coming = _of_all_stages(settings) if learner.adds_characters or not learner.tokenizer else []
    tokenizer = _tokenizer(sources + further if file else sources, further + coming, settings, learner, cache)
    tokenizer, gained = learner.fitted(tokenizer, settings.tokenizer) if tokenizer else (None, range(0))
    past = learner.past
    named = [(source, source.open(cache, tokenizer)) for source in sources]
    placed = past.in_their_places(named, lambda source: source.open(cache, tokenizer))
    sources, corpora = [source for source, _ in placed], [corpus for _, corpus in placed]
    others = [source.open(cache, tokenizer) for source in further]
    vocab_size = vocab_size_of(settings, tokenizer, corpora + others, gained)
    assert vocab_size is not None
    packer = Packer(settings, vocab_size, tokenizer)
    splits = [packer.split(corpus, shares) for corpus in corpora]
    for corpus, parts in zip(corpora, splits, strict=True):
        sizes = [f"{part.token_count:,} {name}" for name, part in zip(SPLIT_NAMES, parts, strict=True) if part]
        say(f"{corpus.name}: {corpus.describe()}" + ("" if file else f"; split into {', '.join(sizes)}"))
    for number, corpus in enumerate(others):
        say(f"{corpus.name}: {corpus.describe()}, for {'validation' if number < len(valid) else 'the test'}")

    def blend(samples: Sequence[Samples]) -> Blend:
        pairs = zip(sources, samples, strict=True)
        weights = [len(own) if source.weight is None else source.weight for source, own in pairs]
        return Blend(samples, weights, _names(sources))

    def of_the_split(index: int) -> HeldOut | None:
        if not (most and splits[0][index]):
            return None
        held_out = blend([packer.samples(parts[index]) for parts in splits])
        apart = {
            held_out.names[number]: HeldOut.first_of(Blend([own], [1]), math.ceil(most * past.last_share(number)))
            for number, own in enumerate(held_out.sources)
            if past.last_share(number) and not held_out.weights[number]
        }
        return replace(HeldOut.first_of(held_out, most), apart=apart)

    seed = settings.training.seed
    seeds = [seed] if file else [derive_seed(seed, "corpus", number) for number in range(len(sources))]
    training = blend(
        [packer.samples(splits[number][0], own, past.lengths_of(number)) for number, own in enumerate(seeds)]
    )
    most = None if file else samples_to_score(settings, settings.data.seq_length)
    sets = [] if most == 0 else [packer.held_out(corpus, most) for corpus in others]
    validation = {"validation": split} if (split := of_the_split(1)) else {}
    if validation and (clash := valid.get("validation")):
        raise InputError(f"the split is already named validation; give --valid-data another, as in other={clash}")
    filling = Infilling(settings.infilling.mem_length) if settings.model.block_lm else None
    return RunData(
        training=training,
        has_epochs=file is not None,
        fingerprints=[
            {"name": corpus.name, "size": corpus.describe(), "share": float(share), **corpus.record}
            | {"last_share": float(share) or past.last_share(number), **whereabouts(sources[number])}
            for number, (corpus, share) in enumerate(zip(corpora, training.shares, strict=True))
        ],
        tokenizer=tokenizer,
        vocab_size=vocab_size,
        tokens_per_sample=settings.data.seq_length,
        validation=validation | dict(zip(valid, sets, strict=False)),
        test=sets[-1] if test_file else of_the_split(2),
        collate=filling.collate if filling else None,
        task=filling,
        past=past,
        gained_ids=gained,
    )


def _of_all_stages(settings: Settings) -> list[Source]:
    """Return the corpora that the stages name, which the tokenizer must suit from the start."""
    stages = stages_in(settings.training)
    blends = [stage.choices["data_path"].value for stage in stages if "data_path" in stage.choices]
    return [source for blend in blends for source in parse_data_path(blend)]


def _names(sources: Sequence[Source]) -> list[str]:
    """Return each corpus's name: the user's, or else its file's stem, or its path where two would be alike."""
    if len(sources) == 1 and not sources[0].title:
        return []
    short = [source.title or Path(source.name).name.partition(".")[0].strip("*?") for source in sources]
    pairs = zip(short, sources, strict=True)
    names = [name if source.title or (name and short.count(name) == 1) else source.name for name, source in pairs]
    return [name if names.count(name) == 1 else f"{name} {number}" for number, name in enumerate(names, 1)]


def _tokenizer(
    sources: Sequence[Source], further: Sequence[Source], settings: Settings, learner: Learner, cache: TokenCache
) -> Tokenizer | None:
    """Return the tokenizer of the flags, the starting weights or the datasets. Text with none is read as bytes.

    A new char tokenizer is made from the `sources`, and the characters of the `further` ones are added to it.
    """
    tokenizer = choose_tokenizer(
        settings.tokenizer, learner.tokenizer, lambda: "".join(source.characters(cache) for source in sources)
    )
    tokenizer = tokenizer or next(filter(None, (source.made_by(cache) for source in sources)), None)
    texts = [source for source in [*sources, *further] if source.files]
    if tokenizer is None and texts:
        if any(source.prefix for source in sources):
            raise InputError("the data mixes text with tokens; name the tokenizer that made those, with --tokenizer")
        return ByteTokenizer()
    if not isinstance(tokenizer, CharTokenizer):
        return tokenizer
    characters = "".join(source.characters(cache) for source in texts)
    if learner.adds_characters:
        return tokenizer.extended(characters)
    if new := tokenizer.lacking(characters):
        raise InputError(
            f"the data has changed: it holds {''.join(sorted(new))[:20]!r}, which the checkpoint's char tokenizer "
            "lacks; remove those characters, or start a new run with another --save"
        )
    return tokenizer
