"""Tokenises text files into an indexed dataset, in parallel and in bounded memory."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from megatrain.config.settings import TextSettings
from megatrain.data.prefetch import map_ahead
from megatrain.data.text.auditing import Audit
from megatrain.data.text.documents import PASSAGE_CHARACTERS, Passage, read_passages
from megatrain.data.text.indexed import IndexedDataset, IndexedWriter, dtype_for, pair_of
from megatrain.data.tokenizers.findings import Findings
from megatrain.data.tokenizers.kinds import Tokenizer
from megatrain.errors import InputError
from megatrain.storage.copies import reading_locally
from megatrain.storage.paths import check_unchanged, is_file, stamp_of
from megatrain.utils.files import would_replace

_BYTES_WORTH_A_PROCESS = 2**18

Chunk = tuple[np.ndarray, np.ndarray]  # ids, and the places among them at which a document ends
_Bundle = tuple[tuple[Any, ...], ...]  # some passages, with a tuple for each of their fields


@dataclass
class TokenCounts:
    documents: int = 0
    empty_documents: int = 0
    tokens: int = 0


@dataclass(frozen=True)
class Tokenising:
    text: TextSettings
    tokenizer: Tokenizer
    append_eod: bool
    workers: int  # processes; with 0, the caller's does all


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def encoded(
    files: list[Path], how: Tokenising, on_read: Callable[[int], Any] | None, findings: Findings
) -> Iterator[Chunk]:
    """Yield the files' tokens, and add to the `findings`. The tokens do not depend on the number of workers."""
    tokenizer = how.tokenizer
    audit = Audit(tokenizer, how.text, findings)
    encode = partial(_encode, audit.special.of_corpora, list(tokenizer.opening) if how.text.prepend_bos else [])
    waiting: deque[tuple[str, ...]] = deque()  # the texts of the bundles that the workers have

    def passages() -> Iterator[Passage]:
        documents = 0
        for file in files:
            audit.open_file(file, documents)
            for passage in _passages([file], how.text, on_read, is_last_use=True):
                documents += passage.ends_document
                yield passage

    def handed_out() -> Iterator[_Bundle]:
        for bundle in _bundles(passages()):
            waiting.append(bundle[0])
            yield bundle

    bundles = handed_out()
    processes = how.workers and min(how.workers, sum(stamp_of(file).size for file in files) // _BYTES_WORTH_A_PROCESS)
    ending = [tokenizer.eod] if how.append_eod and tokenizer.eod is not None else []
    has_begun = False  # whether the open document has tokens
    with closing(map_ahead(encode, bundles, processes) if how.workers else (encode(each) for each in bundles)) as done:
        for ids, ends in done:
            audit.check(waiting.popleft(), ids, ends)
            is_filled, has_begun = _filled(ids, ends, has_begun)
            yield (np.insert(ids, ends[is_filled], ending), ends + np.cumsum(is_filled)) if ending else (ids, ends)


def write_dataset(
    chunks: Iterable[Chunk],
    prefix: Path,
    how: Tokenising,
    files: list[Path] | None = None,
    overwrite: bool = True,
    drafts_in: Path | None = None,
) -> TokenCounts:
    """Write `prefix.bin` and `prefix.idx`. Given the `files` that they come from, there must be some tokens.

    Without `overwrite`, this stops at the first token that differs from those of an earlier dataset there.
    """
    earlier = None if overwrite else _earlier_dataset(prefix)
    counts = TokenCounts()
    has_begun = False
    with IndexedWriter(prefix, dtype_for(how.tokenizer.vocab_size), drafts_in) as writer:
        for ids, ends in chunks:
            if earlier is not None and not _continues_with(earlier, counts, ids, ends):
                raise would_replace(earlier.bin_path, "--output-prefix")
            writer.extend_documents(ids, ends.tolist())
            is_filled, has_begun = _filled(ids, ends, has_begun)
            counts.documents += len(ends)
            counts.empty_documents += int((~is_filled).sum())
            counts.tokens += len(ids)
        if files and not counts.tokens:
            raise holds_no_text(files)
        if earlier is not None and (len(earlier.tokens), earlier.document_count) != (counts.tokens, counts.documents):
            raise would_replace(earlier.bin_path, "--output-prefix")
    return counts


def holds_no_text(files: list[Path]) -> InputError:
    return InputError(f"{', '.join(map(str, files[:3]))} holds no text; check the files")


def _filled(ids: np.ndarray, ends: np.ndarray, has_begun: bool) -> tuple[np.ndarray, bool]:
    """Return which of the documents that end here have tokens, and whether the one that is left open has."""
    is_filled = np.diff(ends, prepend=0) > 0
    is_filled[:1] |= has_begun
    return is_filled, len(ids) > ends[-1] if len(ends) else has_begun or len(ids) > 0


def _earlier_dataset(prefix: Path) -> IndexedDataset | None:
    if not (present := [path for path in pair_of(prefix) if path.exists()]):
        return None
    try:
        return IndexedDataset(prefix)
    except InputError:
        raise would_replace(present[0], "--output-prefix") from None


def _continues_with(earlier: IndexedDataset, done: TokenCounts, ids: np.ndarray, ends: np.ndarray) -> bool:
    """Return whether the earlier dataset has these tokens next, with documents that end at the same places."""
    sequences = earlier.document_index[done.documents + 1 :][: len(ends)]  # the first after each document
    is_inside = sequences < len(earlier)
    their_ends = np.full(len(sequences), len(earlier.tokens))
    their_ends[is_inside] = earlier.offsets[sequences[is_inside]] // earlier.dtype.itemsize
    has_tokens = np.array_equal(earlier.tokens[done.tokens :][: len(ids)], ids)
    return has_tokens and np.array_equal(their_ends, done.tokens + ends)


def characters_of(files: list[Path], text: TextSettings) -> str:
    found: set[str] = set()
    for passage in _passages(files, text, None, is_last_use=False):
        found.update(passage.text)
    return "".join(sorted(found))


def _passages(
    files: list[Path], text: TextSettings, on_read: Callable[[int], Any] | None, is_last_use: bool
) -> Iterator[Passage]:
    for file in files:
        with reading_locally(file, is_last_use) as local:
            before = stamp_of(local) if is_file(local) else None
            yield from read_passages([local], text, on_read)
            if before:
                check_unchanged(local, before)


def _bundles(passages: Iterable[Passage]) -> Iterator[_Bundle]:
    """Group passages into bundles that are worth sending to a worker, in the form that is cheapest to pickle."""
    bundle: list[Passage] = []
    size = 0
    for passage in passages:
        bundle.append(passage)
        size += len(passage.text) + 1
        if size >= PASSAGE_CHARACTERS:
            yield tuple(zip(*bundle, strict=True))
            bundle, size = [], 0
    if bundle:
        yield tuple(zip(*bundle, strict=True))


def _encode(tokenizer: Tokenizer, opening: list[int], bundle: _Bundle) -> Chunk:
    texts, befores, start_documents, end_documents = bundle
    if not (opening or any(befores)):
        ids, lengths = tokenizer.encode_all(list(texts))
        return ids, np.cumsum(lengths)[list(end_documents)]
    # Some tokenizers mark the start of a text. The character before a cut takes that mark, and both are dropped.
    ids, lengths = tokenizer.encode_all([before + text for before, text in zip(befores, texts, strict=True)])
    parts = []
    for part, before, is_start in zip(np.split(ids, np.cumsum(lengths)), befores, start_documents, strict=False):
        if before:
            part = part[len(tokenizer.encode(before)) :]
        if opening and is_start and len(part) and part[0] != opening[0]:
            part = np.insert(part, 0, opening)
        parts.append(part)
    return np.concatenate(parts), np.cumsum(list(map(len, parts)))[list(end_documents)]
