"""Tokenises text files into an indexed dataset, in parallel and in bounded memory."""

import os
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from tqdm import tqdm

from megatrain.config.settings import TextSettings
from megatrain.data.documents import PASSAGE_CHARACTERS, Passage, read_passages
from megatrain.data.indexed import IndexedWriter, dtype_for
from megatrain.data.parallel import map_ahead
from megatrain.data.tokenizer import Tokenizer
from megatrain.errors import InputError

_BYTES_WORTH_A_PROCESS = 2**18


@dataclass
class Tally:
    documents: int = 0
    empty_documents: int = 0
    tokens: int = 0


def tokenise_files(
    files: list[Path], text: TextSettings, tokenizer: Tokenizer, prefix: Path, append_eod: bool, workers: int | None
) -> Tally:
    """Write `prefix.bin` and `prefix.idx`. The bytes do not depend on the number of workers."""
    size = sum(file.stat().st_size for file in files)
    processes = min(workers or os.cpu_count() or 1, size // _BYTES_WORTH_A_PROCESS)
    ending = [tokenizer.eod] if append_eod and tokenizer.eod is not None else []
    tally, length = Tally(), 0
    with (
        tqdm(desc="tokenising", total=size, unit="B", unit_scale=True, disable=None, leave=False) as bar,
        IndexedWriter(prefix, dtype_for(tokenizer.vocab_size)) as writer,
        closing(
            map_ahead(partial(_encode, tokenizer), _bundles(read_passages(files, text, bar.update)), processes)
        ) as done,
    ):
        for bundle in done:
            for ids, ends_document in bundle:
                writer.extend(ids)
                length += len(ids)
                if ends_document:
                    if length:
                        writer.extend(ending)
                        tally.tokens += length + len(ending)
                    writer.end_document()
                    tally.documents += 1
                    tally.empty_documents += length == 0
                    length = 0
        if not tally.tokens:
            raise InputError(f"{', '.join(map(str, files[:3]))} holds no text; check the files")
    return tally


def characters_of(files: list[Path], text: TextSettings) -> str:
    found: set[str] = set()
    for passage in read_passages(files, text):
        found.update(passage.text)
    return "".join(sorted(found))


def _bundles(passages: Iterable[Passage]) -> Iterator[list[Passage]]:
    """Enough text at a time to be worth the trip to a worker."""
    bundle: list[Passage] = []
    size = 0
    for passage in passages:
        bundle.append(passage)
        size += len(passage.text) + 1
        if size >= PASSAGE_CHARACTERS:
            yield bundle
            bundle, size = [], 0
    yield bundle


def _encode(tokenizer: Tokenizer, bundle: list[Passage]) -> list[tuple[np.ndarray, bool]]:
    def ids_of(passage: Passage) -> np.ndarray:
        if not passage.follows_line:
            return tokenizer.encode(passage.text)
        # Some tokenizers mark the start of a text. The line feed takes that mark, and both are dropped.
        return tokenizer.encode("\n" + passage.text)[len(tokenizer.encode("\n")) :]

    return [(ids_of(passage), passage.ends_document) for passage in bundle]
