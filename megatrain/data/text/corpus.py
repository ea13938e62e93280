"""Turns `--data-path` into indexed datasets. Raw text is tokenised once, into a cache keyed by its content."""

import dataclasses
import hashlib
import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from megatrain.config.settings import TextSettings
from megatrain.data.folders import find_files
from megatrain.data.text.indexed import IndexedDataset, pair_of
from megatrain.data.text.preprocess import characters_of, tokenise_files
from megatrain.data.tokenizers.kinds import CharTokenizer, Tokenizer
from megatrain.data.tokenizers.loading import recorded_tokenizer
from megatrain.errors import InputError
from megatrain.utils.caches import cache_folder
from megatrain.utils.files import file_digest, json_digest, write_json
from megatrain.utils.reading import holds_json
from megatrain.utils.wording import counted

_FORMAT_VERSION = 1
_ALWAYS_HASH_BYTES = 2**28

SCAN_LIMIT_BYTES = 2**30
_PROBES = 256
_PROBE_TOKENS = 2**14


class TokenCache:
    """A cache of tokenised text. Ranks that share the folder take a lock, and others each build the same bytes.

    So no rank waits for a file that another was meant to write.
    """

    def __init__(self, folder: str | None, text: TextSettings, say: Callable[[str], None]) -> None:
        self._folder = Path(folder or cache_folder()).expanduser()
        self._text, self._say = text, say

    def tokens(self, files: list[Path], tokenizer: Tokenizer, name: str) -> IndexedDataset:
        with self._entry("tokens", self._content_key(files), tokenizer.fingerprint) as prefix:
            try:
                dataset = IndexedDataset(prefix)
                self._say(f"{name}: tokens are in the cache, {prefix}")
                return dataset
            except InputError:  # absent or damaged
                self._say(f"{name}: tokenising into the cache, {prefix}")
                tokenise_files(files, self._text, tokenizer, prefix, append_eod=True, workers=None)
                return IndexedDataset(prefix)

    def characters(self, files: list[Path]) -> str:
        return self._remember(lambda: characters_of(files, self._text), "characters", self._content_key(files))

    def _content_key(self, files: list[Path]) -> Any:
        return [dataclasses.asdict(self._text), [(holds_json(file), self._digest(file)) for file in files]]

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
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with FileLock(prefix.with_suffix(".lock")):
                yield prefix
        except OSError as error:
            raise InputError(
                f"can't write the token cache in {self._folder}: {error.strerror}; choose another --data-cache-path"
            ) from None


@dataclass(frozen=True)
class Source:
    """One entry of `--data-path`: the prefix of an indexed dataset, or else raw files."""

    name: str
    weight: float | None
    prefix: Path | None
    files: list[Path]

    @cached_property
    def made_by(self) -> Tokenizer | None:
        """The tokenizer of a dataset that `preprocess` wrote."""
        return recorded_tokenizer(self.prefix) if self.prefix else None

    def characters(self, cache: TokenCache) -> str:
        if self.prefix is None:
            return cache.characters(self.files)
        if not isinstance(self.made_by, CharTokenizer):
            raise InputError(
                f"{self.name} is already tokens, and not those of a char tokenizer; name the tokenizer that made it, "
                "or leave --tokenizer out"
            )
        return self.made_by.characters

    def open(self, cache: TokenCache, tokenizer: Tokenizer | None) -> "Corpus":
        if self.prefix is None:
            assert tokenizer is not None
            return Corpus(self.name, cache.tokens(self.files, tokenizer, self.name))
        dataset = IndexedDataset(self.prefix)
        if self.made_by and tokenizer and not tokenizer.agrees_with(self.made_by):
            raise InputError(
                f"{self.name} was made by a {self.made_by.kind} tokenizer that gives other ids than this run's "
                f"{tokenizer.kind} tokenizer; preprocess it again with the run's, or give the text files instead"
            )
        return Corpus(self.name, dataset)


def parse_data_path(words: Sequence[str]) -> list[Source]:
    """Parse `PATH ...` or `WEIGHT PATH WEIGHT PATH ...`."""
    weights = [_weight(word) for word in words]
    if all(weight is None or Path(word).exists() for word, weight in zip(words, weights, strict=True)):
        return [_source(word, None) for word in words]
    if len(words) % 2 or None in weights[::2]:
        raise InputError(f"--data-path {' '.join(words)}: give a weight before every path, or before none")
    if not all(weight is not None and math.isfinite(weight) and weight >= 0 for weight in weights[::2]) or not any(
        weights[::2]
    ):
        raise InputError(f"--data-path {' '.join(words)}: weights must be 0 or more, and one must be above 0")
    return [_source(word, weight) for weight, word in zip(weights[::2], words[1::2], strict=True)]


def _weight(word: str) -> float | None:
    try:
        return float(word)
    except ValueError:
        return None


def _source(name: str, weight: float | None) -> Source:
    path = Path(name).expanduser()
    prefix = path.with_suffix("") if path.suffix in (".bin", ".idx") else path
    if (prefix != path or not path.is_file()) and any(half.exists() for half in pair_of(prefix)):
        return Source(name, weight, prefix, [])
    if not path.exists():
        near = sorted(index for index in path.parent.glob("*.idx") if index.name.startswith(prefix.name))
        way_out = f"did you mean {near[0].with_suffix('')}?" if near else "check the path"
        raise InputError(f"--data-path {name} is neither a file nor the prefix of a .bin and .idx pair; {way_out}")
    return Source(name, weight, None, find_files([path]))


@dataclass(frozen=True)
class Corpus:
    name: str
    dataset: IndexedDataset

    @property
    def is_scanned(self) -> bool:
        """Whether start-up reads every token. A larger corpus is probed, and its ids are checked as they are used."""
        return self.dataset.tokens.nbytes <= SCAN_LIMIT_BYTES

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256(file_digest(self.dataset.idx_path).encode())
        for stretch in self._stretches():
            digest.update(stretch.data)
        return digest.hexdigest()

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

    def _stretches(self) -> list[np.ndarray]:
        tokens = self.dataset.tokens
        if self.is_scanned:
            return [tokens]
        room = max(0, len(tokens) - _PROBE_TOKENS)
        return [tokens[room * probe // (_PROBES - 1) :][:_PROBE_TOKENS] for probe in range(_PROBES)]
