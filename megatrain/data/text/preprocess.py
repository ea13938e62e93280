"""Tokenises text files into an indexed dataset, in parallel and in bounded memory."""

import os
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from megatrain.config.settings import TextSettings
from megatrain.data.prefetch import map_ahead
from megatrain.data.text.documents import PASSAGE_CHARACTERS, Passage, read_passages
from megatrain.data.text.indexed import IndexedDataset, IndexedWriter, dtype_for, pair_of
from megatrain.data.tokenizers.kinds import Tokenizer
from megatrain.errors import InputError
from megatrain.utils.files import would_replace

_BYTES_WORTH_A_PROCESS = 2**18

_Bundle = tuple[tuple[Any, ...], ...]  # some passages, with a tuple for each of their fields


@dataclass
class TokenCounts:
    documents: int = 0
    empty_documents: int = 0
    tokens: int = 0


def tokenise_files(
    files: list[Path],
    text: TextSettings,
    tokenizer: Tokenizer,
    prefix: Path,
    append_eod: bool,
    workers: int | None,
    overwrite: bool = True,
) -> TokenCounts:
    """Write `prefix.bin` and `prefix.idx`. The bytes do not depend on the number of workers.

    Without `overwrite`, this stops at the first token that differs from those of an earlier dataset there.
    """
    earlier = None if overwrite else _earlier_dataset(prefix)
    encode = partial(_encode, tokenizer, list(tokenizer.opening) if text.prepend_bos else [])
    size = sum(file.stat().st_size for file in files)
    processes = min(workers or os.cpu_count() or 1, size // _BYTES_WORTH_A_PROCESS)
    ending = [tokenizer.eod] if append_eod and tokenizer.eod is not None else []
    counts = TokenCounts()
    with (
        tqdm(desc="tokenising", total=size, unit="B", unit_scale=True, disable=None, leave=False) as bar,
        IndexedWriter(prefix, dtype_for(tokenizer.vocab_size)) as writer,
        closing(map_ahead(encode, _bundles(read_passages(files, text, bar.update)), processes)) as done,
    ):
        has_begun = False  # whether the open document has tokens
        for ids, ends in done:
            is_filled = np.diff(ends, prepend=0) > 0
            is_filled[:1] |= has_begun
            has_begun = len(ids) > ends[-1] if len(ends) else has_begun or len(ids) > 0
            if ending:
                ids = np.insert(ids, ends[is_filled], ending)
                ends = ends + np.cumsum(is_filled)
            if earlier is not None and not _continues_with(earlier, counts, ids, ends):
                raise would_replace(earlier.bin_path, "--output-prefix")
            writer.extend_documents(ids, ends.tolist())
            counts.documents += len(ends)
            counts.empty_documents += int((~is_filled).sum())
            counts.tokens += len(ids)
        if not counts.tokens:
            raise InputError(f"{', '.join(map(str, files[:3]))} holds no text; check the files")
        if earlier is not None and (len(earlier.tokens), earlier.document_count) != (counts.tokens, counts.documents):
            raise would_replace(earlier.bin_path, "--output-prefix")
    return counts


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
    for passage in read_passages(files, text):
        found.update(passage.text)
    return "".join(sorted(found))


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


def _encode(tokenizer: Tokenizer, opening: list[int], bundle: _Bundle) -> tuple[np.ndarray, np.ndarray]:
    """Return the ids, and the places among them at which a document ends."""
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
