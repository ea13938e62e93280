"""Tokenises many files as shards, so that cores and hosts can share the work and a kill loses none that is finished."""

import json
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
from tqdm import tqdm

from megatrain.data.prefetch import map_ahead
from megatrain.data.text.indexed import Index, pair_of
from megatrain.data.text.preprocess import Chunk, TokenCounts, Tokenising, encoded, holds_no_text, write_dataset
from megatrain.data.text.sharded import indexes_of, listed_shards, listing_of, shards_folder, write_listing
from megatrain.data.tokenizers.findings import Findings
from megatrain.errors import DeletionRefused, InputError, MegatrainError
from megatrain.storage.copies import copy_file
from megatrain.storage.paths import is_file, is_remote, remote_files, stamp_of
from megatrain.utils.files import json_digest, would_replace, write_atomically, write_json
from megatrain.utils.reading import print_note
from megatrain.utils.wording import counted

LEAST_SHARD_BYTES = 2**19  # smaller files share a shard
_SHARDS_FOR_A_WORKER = 4  # with fewer, the workers share each file instead
_TOKENS_AT_ONCE = 2**22
_FAILED = "failed.txt"
_FINDINGS = ".findings.json"  # beside a shard that has any, until the dataset is whole


@dataclass(frozen=True)
class Output:
    prefix: Path
    overwrite: bool = True
    keeps_shards: bool = False
    rank: int = 0  # among the processes that a launcher has started
    ranks: int = 1


@dataclass(frozen=True)
class _Shard:
    files: list[Path]
    size: int
    prefix: Path  # named after all that its tokens depend on


def tokenise_files(
    files: list[Path], how: Tokenising, output: Output, findings: Findings | None = None
) -> TokenCounts | None:
    """Write an indexed dataset, whose bytes do not depend on who shares the work.

    The first rank returns its counts, and adds to the `findings`.
    """
    findings = findings or Findings()
    prefix = output.prefix
    keeps_shards = output.keeps_shards or is_remote(prefix)
    other_form = list(pair_of(prefix)) if keeps_shards else [listing_of(prefix)]
    if not output.overwrite and (found := next(filter(is_file, other_form), None)):
        raise would_replace(found, "--output-prefix")
    shards = _shards_of(files, how, shards_folder(prefix))
    prefixes = [shard.prefix for shard in shards]
    if keeps_shards and not output.overwrite and listed_shards(prefix) not in (None, prefixes):
        raise InputError(
            f"{listing_of(prefix)} was made with other settings, or from files that have been touched since; choose "
            "another --output-prefix, or add --overwrite"
        )
    is_direct = len(shards) == 1 and not keeps_shards
    if not is_direct:
        with _telling_of_failure(shards_folder(prefix) / _FAILED, output):
            _write_shards(shards[output.rank :: output.ranks], how)
    if output.rank:
        return None
    if is_direct:
        with _progress(shards[0].size) as bar:
            chunks = _mostly_known(encoded(files, how, bar.update, findings), how, findings)
            counts = write_dataset(chunks, prefix, how, files, output.overwrite)
    else:
        _wait_for(shards)
        _gather_findings(prefixes, how, findings)
        counts = _keep(prefixes, files, output) if keeps_shards else _merge(prefixes, files, how, output)
    for path in other_form:
        path.unlink(missing_ok=True)
    if not keeps_shards:
        shutil.rmtree(shards_folder(prefix), ignore_errors=True)
    return counts


def _mostly_known(chunks: Iterator[Chunk], how: Tokenising, findings: Findings) -> Iterator[Chunk]:
    """Pass the chunks on, and raise after the last if too much was lost, before a dataset is made of them."""
    tokens = 0
    for chunk in chunks:
        tokens += len(chunk[0])
        yield chunk
    if not how.text.allow_unknown_tokens:
        findings.check_most_is_known(findings.count("unknown"), tokens)


def _gather_findings(prefixes: list[Path], how: Tokenising, findings: Findings) -> None:
    present = _names_in(prefixes[0].parent, _FINDINGS)
    for path in (prefix.with_name(prefix.name + _FINDINGS) for prefix in prefixes):
        if path.name in present:
            findings.update(Findings.from_json(json.loads(path.read_bytes())))
    if findings.count("unknown") and not how.text.allow_unknown_tokens:
        findings.check_most_is_known(findings.count("unknown"), sum(each.token_count for each in indexes_of(prefixes)))


def _names_in(folder: Path, suffix: str) -> set[str]:
    pattern = f"*{suffix}"
    return {path.name for path in (remote_files(folder, pattern) if is_remote(folder) else folder.glob(pattern))}


def _progress(total: int, done: int = 0) -> tqdm:
    return tqdm(desc="tokenising", total=total, initial=done, unit="B", unit_scale=True, disable=None, leave=False)


def _shards_of(files: list[Path], how: Tokenising, folder: Path) -> list[_Shard]:
    settings = [asdict(how.text), how.tokenizer.fingerprint, how.append_eod]
    shards, own, size = [], [], 0
    for number, file in enumerate(files, 1):
        own.append((file, stamp := stamp_of(file)))
        size += stamp.size
        if size >= LEAST_SHARD_BYTES or number == len(files):
            name = json_digest([settings, [(str(each.resolve()), stamp) for each, stamp in own]])[:20]
            shards.append(_Shard([each for each, _ in own], size, folder / name))
            own, size = [], 0
    return shards


def _unfinished(shards: Sequence[_Shard]) -> list[_Shard]:
    """Return the shards that have no index yet, which is the last of their files to be written."""
    if not shards:
        return []
    indexes = _names_in(shards[0].prefix.parent, ".idx")
    return list({each.prefix.name: each for each in shards if f"{each.prefix.name}.idx" not in indexes}.values())


def _write_shards(shards: Sequence[_Shard], how: Tokenising) -> None:
    left = _unfinished(shards)
    total = sum(shard.size for shard in shards)
    with _progress(total, total - sum(shard.size for shard in left)) as bar:
        if how.workers == 1 or len(left) < _SHARDS_FOR_A_WORKER * how.workers:
            for shard in left:
                _write_shard(how, shard, bar)
            return
        with closing(map_ahead(partial(_write_shard, replace(how, workers=0)), left, how.workers)) as done:
            for shard, _ in zip(left, done, strict=True):
                bar.update(shard.size)


def _write_shard(how: Tokenising, shard: _Shard, bar: tqdm | None = None) -> None:
    def with_findings() -> Iterator[Chunk]:
        yield from encoded(shard.files, how, None if bar is None else bar.update, findings := Findings())
        if findings.found:  # before the index, which says that the shard is done
            write_json(shard.prefix.with_name(shard.prefix.name + _FINDINGS), findings.as_json())

    chunks = with_findings()
    if not is_remote(shard.prefix):
        shard.prefix.parent.mkdir(exist_ok=True)
        write_dataset(chunks, shard.prefix, how)
        return
    with tempfile.TemporaryDirectory() as folder:
        write_dataset(chunks, Path(folder, "shard"), how)
        for source, target in zip(pair_of(Path(folder, "shard")), pair_of(shard.prefix), strict=True):
            copy_file(source, target)


@contextmanager
def _telling_of_failure(marker: Path, output: Output) -> Iterator[None]:
    """Write this rank's error to `marker`, so that the first rank stops waiting for its shards."""
    if output.ranks > 1 and not output.rank:
        marker.unlink(missing_ok=True)
    try:
        yield
    except MegatrainError as error:
        if output.rank:
            write_atomically(marker, f"rank {output.rank} failed: {error}")
        raise


def _wait_for(shards: Sequence[_Shard]) -> None:
    marker = shards[0].prefix.with_name(_FAILED)
    for seconds in count():
        if not (left := _unfinished(shards)):
            return
        if is_file(marker):
            raise InputError(marker.read_text())
        if seconds % 60 == 0:
            print_note(f"waiting for {counted(len(left), 'shard')} of other ranks, such as that of {left[0].files[0]}")
        time.sleep(1)


def _merge(prefixes: list[Path], files: list[Path], how: Tokenising, output: Output) -> TokenCounts:
    chunks = (chunk for index in indexes_of(prefixes) for chunk in _chunks_of(index))
    return write_dataset(chunks, output.prefix, how, files, output.overwrite, shards_folder(output.prefix))


def _chunks_of(index: Index) -> Iterator[Chunk]:
    ends = np.cumsum(index.document_lengths())
    taken = 0
    for first in range(0, index.token_count or 1, _TOKENS_AT_ONCE):
        ids = np.fromfile(index.bin_path, index.dtype, _TOKENS_AT_ONCE, offset=first * index.dtype.itemsize)
        stop = int(np.searchsorted(ends, first + len(ids), side="right"))
        yield ids, ends[taken:stop] - first
        taken = stop


def _keep(prefixes: list[Path], files: list[Path], output: Output) -> TokenCounts:
    """List the shards under the prefix, and remove those of other attempts."""
    counts = TokenCounts()
    for index in indexes_of(prefixes):
        counts.documents += index.document_count
        counts.empty_documents += int((index.document_lengths() == 0).sum())
        counts.tokens += index.token_count
    if not counts.tokens:
        raise holds_no_text(files)
    write_listing(output.prefix, prefixes)
    folder = shards_folder(output.prefix)
    kept = {path.name for prefix in prefixes for path in pair_of(prefix)}
    for path in (path for path in list(folder.iterdir()) if path.name not in kept):
        with suppress(FileNotFoundError, DeletionRefused):  # the listing names the shards that count
            path.unlink()
    return counts
