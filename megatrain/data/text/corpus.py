"""Turns `--data-path` into indexed datasets. Raw text is tokenised once, into a cache keyed by its content."""

import dataclasses
import hashlib
import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from megatrain.config.settings import DataSettings, TextSettings
from megatrain.config.values import split_name
from megatrain.data.folders import find_files, way_to_find
from megatrain.data.text.indexed import IndexedDataset, pair_of
from megatrain.data.text.preprocess import Tokenising, characters_of, usable_cores
from megatrain.data.text.shard_jobs import Output, tokenise_files
from megatrain.data.text.sharded import ShardedDataset, listed_shards, merge_indexes, stamps_of
from megatrain.data.tokenizers.findings import Findings
from megatrain.data.tokenizers.kinds import CharTokenizer, Tokenizer
from megatrain.data.tokenizers.loading import recorded_tokenizer
from megatrain.errors import InputError
from megatrain.storage.blocks import BlockCache
from megatrain.storage.caches import BoundedCache, cache_folder
from megatrain.storage.copies import local_copy
from megatrain.storage.paths import has_changed, is_file, is_pattern, is_remote, is_there, path_of, stamp_of
from megatrain.utils.files import file_digest, json_digest, write_atomically, write_json
from megatrain.utils.reading import holds_json
from megatrain.utils.wording import counted

_FORMAT_VERSION = 2
_ALWAYS_HASH_BYTES = 2**28

SCAN_LIMIT_BYTES = 2**30
_REMOTE_SCAN_BYTES = 2**23  # which the probes would fetch too
_SCANNED_AT_ONCE = 2**24
_PROBES = 256
_PROBE_TOKENS = 2**14


class TokenCache:
    """A cache of tokenised text, and of the indexes and blocks of remote corpora.

    Ranks that share the folder take a lock, and others each build the same bytes. So no rank waits for a file that
    another was meant to write.
    """

    def __init__(
        self,
        folder: str | None,
        text: TextSettings,
        say: Callable[[str], None],
        most_mb: int = DataSettings.data_cache_mb,
    ) -> None:
        self._folder = Path(folder or cache_folder()).expanduser()
        self._text, self._say = text, say
        self._blocks = BlockCache(self._folder, most_mb * 2**20)
        self._indexes = BoundedCache(self._folder / "indexes", most_mb * 2**20)
        self.recorded_tokenizer = lru_cache(None)(partial(recorded_tokenizer, cache=self._indexes))

    def tokens(self, files: list[Path], tokenizer: Tokenizer, name: str) -> IndexedDataset:
        stamps = [stamp_of(file) for file in files if not is_remote(file)]
        with self._entry("tokens", key := self._content_key(files), tokenizer.fingerprint) as prefix:
            facts = prefix.with_suffix(".facts")
            if (dataset := _whole_dataset(prefix)) is not None:
                self._say(f"{name}: tokens are in the cache, {prefix}")
                self._tell(name, facts)
                return dataset
            self._say(f"{name}: tokenising into the cache, {prefix}")
            prefix.with_suffix(".json").unlink(missing_ok=True)
            findings = Findings()
            tokenise_files(files, Tokenising(self._text, tokenizer, True, usable_cores()), Output(prefix), findings)
            if findings.found:
                write_atomically(facts, ", ".join(findings.facts("time")))
            self._tell(name, facts)
            is_touched = stamps != [stamp_of(file) for file in files if not is_remote(file)]
            if is_touched and key != self._content_key(files):
                pair_of(prefix)[1].unlink()
                raise has_changed(name)
            dataset = IndexedDataset(prefix)
            write_json(prefix.with_suffix(".json"), _seal_if_scanned(dataset))
            return dataset

    def indexed(self, prefixes: list[Path]) -> IndexedDataset:
        """Open one or more shards as one dataset. Only their indexes come into the cache whole."""
        if len(prefixes) == 1 and not is_remote(prefixes[0]):
            return IndexedDataset(prefixes[0])
        stamps = stamps_of(prefixes)
        of_tokens = [tokens for tokens, _ in stamps]
        with self._writing():
            if len(prefixes) == 1:
                index = local_copy(pair_of(prefixes[0])[1], cache=self._indexes)
            else:
                index = self._indexes.kept([[str(prefix.resolve()) for prefix in prefixes], stamps]) / "merged.idx"
                with FileLock(index.with_name(".lock")):
                    if not index.exists():
                        self._indexes.make_room(sum(of_index.size for _, of_index in stamps))
                        merge_indexes(prefixes, [stamp.size for stamp in of_tokens], index)
        return ShardedDataset(prefixes, of_tokens, index, self._blocks)

    def remote_digest(self, dataset: ShardedDataset) -> str:
        """Return the digest of all of a remote corpus. A host reads each version of it once."""
        key = [str(dataset.bin_path), dataset.stamps, file_digest(dataset.local_index)]
        return self._remember(lambda: _digest_of(dataset, dataset.stream()), "content", key)

    def characters(self, files: list[Path]) -> str:
        return self._remember(lambda: characters_of(files, self._text), "characters", self._content_key(files))

    def _tell(self, name: str, facts: Path) -> None:
        """Say what was found when the text was tokenised."""
        if facts.exists():
            self._say(f"{name}: {facts.read_text('utf-8')}")

    def _content_key(self, files: list[Path]) -> Any:
        return [dataclasses.asdict(self._text), [self._kind_and_digest(file) for file in files]]

    def _kind_and_digest(self, file: Path) -> tuple[Any, Any]:
        return (str(file), stamp_of(file)) if is_remote(file) else (holds_json(file), self._digest(file))

    def _digest(self, file: Path) -> str:
        try:
            status = file.stat()
            if status.st_size <= _ALWAYS_HASH_BYTES:
                return file_digest(file)
        except OSError as error:
            raise InputError(f"{file}: {error.strerror}; check the file") from None
        # Any write moves the change time, which a program can't set back as it can the modification time.
        stamp = [str(file.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        return self._remember(lambda: file_digest(file), "digest", stamp)

    def _remember(self, compute: Callable[[], str], kind: str, key: Any) -> str:
        with self._entry(kind, key) as prefix:
            path = prefix.with_suffix(".json")
            try:
                return json.loads(path.read_bytes())
            except (FileNotFoundError, ValueError):
                write_json(path, value := compute())
                return value

    @contextmanager
    def _entry(self, kind: str, *key: Any) -> Iterator[Path]:
        prefix = self._folder / f"{kind}-{json_digest([_FORMAT_VERSION, *key])[:24]}"
        with self._writing(), FileLock(prefix.with_suffix(".lock")):
            yield prefix

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            yield
        except OSError as error:
            raise InputError(
                f"can't write the token cache in {self._folder}: {error.strerror}; choose another --data-cache-path"
            ) from None


def _is_within_limit(dataset: IndexedDataset) -> bool:
    return dataset.token_count * dataset.dtype.itemsize <= SCAN_LIMIT_BYTES


def _seal_if_scanned(dataset: IndexedDataset) -> list[int]:
    return dataset.seal() if _is_within_limit(dataset) else []


def _whole_dataset(prefix: Path) -> IndexedDataset | None:
    """Return an entry of the token cache, unless it is absent or no longer as it was written."""
    try:
        dataset = IndexedDataset(prefix)
        seal = _seal_if_scanned(dataset)
        return dataset if not seal or json.loads(prefix.with_suffix(".json").read_bytes()) == seal else None
    except (FileNotFoundError, ValueError):
        return None


def _digest_of(dataset: IndexedDataset, contents: Iterable[bytes | memoryview]) -> str:
    digest = hashlib.sha256(file_digest(dataset.local_index).encode())
    for content in contents:
        digest.update(content)
    return digest.hexdigest()


@dataclass(frozen=True)
class Source:
    """One entry of `--data-path`: the prefix of an indexed dataset, or else raw files."""

    name: str
    weight: float | None
    prefix: Path | None
    files: list[Path]
    shards: Sequence[Path] = ()  # the prefixes of its pairs
    title: str | None = None  # that the user has given it

    def made_by(self, cache: TokenCache) -> Tokenizer | None:
        """Return the tokenizer of a dataset that `preprocess` wrote."""
        return cache.recorded_tokenizer(self.prefix) if self.prefix else None

    def characters(self, cache: TokenCache) -> str:
        if self.prefix is None:
            return cache.characters(self.files)
        if not isinstance(made_by := self.made_by(cache), CharTokenizer):
            raise InputError(
                f"{self.name} is already tokens, and not those of a char tokenizer; name the tokenizer that made it, "
                "or leave --tokenizer out"
            )
        return made_by.characters

    def open(self, cache: TokenCache, tokenizer: Tokenizer | None) -> "Corpus":
        if self.prefix is None:
            assert tokenizer is not None
            return Corpus(self.name, cache.tokens(self.files, tokenizer, self.name))
        dataset = cache.indexed(list(self.shards))
        corpus = Corpus(self.name, dataset, cache)
        if (made_by := self.made_by(cache)) and tokenizer and (difference := _difference(tokenizer, made_by, corpus)):
            raise InputError(
                f"{self.name} was made by a {made_by.kind} tokenizer that gives other ids than this run's "
                f"{tokenizer.kind} tokenizer ({difference}); preprocess it again with the run's, or give the text "
                "files instead"
            )
        _seal_if_scanned(dataset)
        return corpus


def _difference(tokenizer: Tokenizer, made_by: Tokenizer, corpus: "Corpus") -> str | None:
    """Describe an id of the corpus that means something else to the tokenizer, or nothing at all."""
    if difference := tokenizer.difference_from(made_by):
        return difference
    if made_by.vocab_size > tokenizer.vocab_size and tokenizer.vocab_size <= corpus.largest_id() < made_by.vocab_size:
        return f"only one has {made_by.spelling(corpus.largest_id())!r}"
    return None


def parse_data_path(words: Sequence[str]) -> list[Source]:
    """Parse `PATH ...` or `WEIGHT PATH WEIGHT PATH ...`. Each path may follow `NAME=`."""
    sources: list[Source] = []
    for weight, word in _weighted(words):
        title, name = split_name(word)
        if title and title in (source.title for source in sources):
            raise InputError(f"--data-path has two corpora named {title}; rename one")
        sources.append(dataclasses.replace(source_of(name), weight=weight, title=title))
    return sources


def _weighted(words: Sequence[str]) -> list[tuple[float | None, str]]:
    weights = [_weight(word) for word in words]
    if all(weight is None or Path(word).exists() for word, weight in zip(words, weights, strict=True)):
        return [(None, word) for word in words]
    if len(words) % 2 or None in weights[::2]:
        raise InputError(f"--data-path {' '.join(words)}: give a weight before every path, or before none")
    if not all(weight is not None and math.isfinite(weight) and weight >= 0 for weight in weights[::2]) or not any(
        weights[::2]
    ):
        raise InputError(f"--data-path {' '.join(words)}: weights must be 0 or more, and one must be above 0")
    return list(zip(weights[::2], words[1::2], strict=True))


def _weight(word: str) -> float | None:
    try:
        return float(word)
    except ValueError:
        return None


def _is_prefix(name: str) -> bool:
    """Return whether an indexed dataset has exactly this prefix, with any wildcard in it taken literally."""
    return any(is_there(name + suffix) for suffix in (".idx", ".shards.json"))


def source_of(name: str, use: str = "training") -> Source:
    """Find the corpus that a name means. A data set with splits gives the one for this `use`."""
    if is_pattern(name) and not _is_prefix(name):
        files = find_files([name], use)
        if not all(file.suffix in (".bin", ".idx") for file in files):
            return Source(name, None, None, files)
        shards = list(dict.fromkeys(file.with_suffix("") for file in files))
        folder = shards[0].parent
        whole = folder.with_suffix("") if folder.suffix == ".shards" and folder == shards[-1].parent else None
        if whole and (listed := listed_shards(whole)):
            return Source(name, None, whole, [], [shard for shard in listed if shard in shards] or listed)
        return Source(name, None, shards[0], [], shards)
    is_choice = "#" in name and not (path_of(name).exists() or _is_prefix(name))
    path = path_of(name.rpartition("#")[0] if is_choice else name)
    prefix = path.with_suffix("") if path.suffix in (".bin", ".idx", ".shards") else path
    if prefix.name and (prefix != path or not is_file(path)):
        if any(map(is_file, pair_of(prefix))):
            return Source(name, None, prefix, [], [prefix])
        if listed := listed_shards(prefix):
            return Source(name, None, prefix, [], listed)
    if not path.exists():
        others = [each for kind in (".idx", ".shards") for each in path.parent.glob(f"*{kind}")]
        near = sorted(str(each.with_suffix("")) for each in others if each.name.startswith(prefix.name))
        way_out = f"did you mean {near[0]}?" if near else way_to_find(name)
        raise InputError(f"--data-path {name} is neither a file nor the prefix of a .bin and .idx pair; {way_out}")
    return Source(name, None, None, find_files([name], use))


@dataclass(frozen=True)
class Corpus:
    """An open dataset of tokens, with the checks of its ids and the fingerprints by which a resume knows it."""

    name: str
    dataset: IndexedDataset
    cache: TokenCache | None = field(default=None, compare=False)

    @property
    def is_scanned(self) -> bool:
        """Whether start-up reads every token. A larger corpus is probed, and its ids are checked as they are used."""
        limit = _REMOTE_SCAN_BYTES if self.dataset.is_remote else SCAN_LIMIT_BYTES
        return self.dataset.token_count * self.dataset.dtype.itemsize <= limit

    @cached_property
    def fingerprint(self) -> str:
        return self._digest(self._stretches())

    @cached_property
    def probed_fingerprint(self) -> str:
        """The fingerprint that the same corpus has where it is not scanned, as in a bucket."""
        return self._digest(self._probes) if self.is_scanned else self.fingerprint

    @cached_property
    def record(self) -> dict[str, str | None]:
        """The digests that a run stores, to recognise these tokens wherever they lie. See `have_same_tokens`."""
        dataset = self.dataset
        content = self.fingerprint if self.is_scanned else None
        version = None
        if isinstance(dataset, ShardedDataset) and dataset.is_remote:
            if content is None and self.cache and _is_within_limit(dataset):
                content = self.cache.remote_digest(dataset)
            if all(stamp.is_versioned for stamp in dataset.stamps):
                version = json_digest(dataset.stamps)
        place = str(dataset.bin_path) if version else None
        probed = self.probed_fingerprint
        return {"fingerprint": self.fingerprint, "probed": probed, "content": content, "url": place, "version": version}

    def describe(self) -> str:
        lengths = self.dataset.document_lengths()
        empty = int((lengths == 0).sum())
        documents = counted(len(lengths), "document") + (f", {empty:,} empty" if empty else "")
        return f"{lengths.sum():,} tokens in {documents}"

    def largest_id(self) -> int:
        return max((int(stretch.max(initial=0)) for stretch in self._stretches()), default=0)

    def check_vocabulary(self, vocab_size: int) -> None:
        for stretch in self._stretches():
            self.check_ids(stretch, vocab_size)

    def check_ids(self, ids: np.ndarray, vocab_size: int) -> None:
        lowest, highest = int(ids.min(initial=0)), int(ids.max(initial=0))
        if lowest < 0:
            raise InputError(f"{self.dataset.bin_path} is damaged: it holds the token id {lowest}; copy it again")
        if highest >= vocab_size:
            raise InputError(
                f"{self.name} holds the token id {highest}, beyond the vocabulary of {vocab_size}; "
                f"use the tokenizer that made it, or a --vocab-size of at least {highest + 1}"
            )

    def _digest(self, stretches: Iterable[np.ndarray]) -> str:
        return _digest_of(self.dataset, (stretch.data for stretch in stretches))

    def _stretches(self) -> Iterable[np.ndarray]:
        if not self.is_scanned:
            return self._probes
        count = self.dataset.token_count
        spans = ((first, min(count, first + _SCANNED_AT_ONCE)) for first in range(0, count, _SCANNED_AT_ONCE))
        return (self.dataset.read([span])[0] for span in spans)

    @cached_property
    def _probes(self) -> list[np.ndarray]:
        count = self.dataset.token_count
        firsts = (max(0, count - _PROBE_TOKENS) * probe // (_PROBES - 1) for probe in range(_PROBES))
        return self.dataset.read([(first, min(count, first + _PROBE_TOKENS)) for first in firsts])


def have_same_tokens(old: dict[str, Any], new: dict[str, Any]) -> bool:
    """Return whether two records are of the same tokens, by the best that both have: content, ETags or probes."""
    if (before := _content_of(old)) and (now := _content_of(new)):
        return before == now
    if old.get("url") and old["url"] == new.get("url") and old["version"] != new["version"]:
        return False
    return old["fingerprint"] in (new["fingerprint"], new.get("probed")) or old.get("probed") == new["fingerprint"]


def _content_of(record: dict[str, Any]) -> str | None:
    """Return the digest of all of a record's tokens, if it has one.

    An older record has no `content`, but its fingerprint is that digest if its probes have a digest of their own.
    """
    was_scanned = record.get("probed") not in (None, record["fingerprint"])
    return record.get("content") or (record["fingerprint"] if was_scanned else None)
