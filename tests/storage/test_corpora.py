"""Corpora in a bucket give the tokens that they give on a disk, and only what is needed is fetched."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatrain.config.settings import TextSettings
from megatrain.data.folders import find_files
from megatrain.data.text import corpus as corpora
from megatrain.data.text import shard_jobs
from megatrain.data.text.indexed import IndexedWriter
from megatrain.storage import blocks
from megatrain.storage.blocks import BlockCache, RemoteFile
from megatrain.storage.paths import path_of, stamp_of
from tests.comparing import assert_close
from tests.helpers import command, train, write_documents


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 100), st.integers(0, 100))), st.integers(1, 400))
def test_the_cache_gives_any_ranges_and_keeps_its_bound(tmp_path_factory, wanted, most):
    contents = [bytes(range(100)), bytes(range(200, 100, -1))]
    paths = [path_of(f"memory://blocks/{number}") for number in range(2)]
    for path, content in zip(paths, contents, strict=True):
        path.write_bytes(content)
    files = [RemoteFile(str(path), stamp_of(path)) for path in paths]
    ranges = [(number, *sorted(ends)) for number, *ends in wanted]
    folder = tmp_path_factory.mktemp("blocks")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "BLOCK_BYTES", 8)
        for _ in range(2):
            found = BlockCache(folder, most).read([(files[number], start, stop) for number, start, stop in ranges])
            assert found == [contents[number][start:stop] for number, start, stop in ranges]
    assert (folder / "blocks").stat().st_size <= max(most, 24)


def test_an_indexed_corpus_is_read_by_ranges_and_a_local_run_goes_on_from_it(server, s3, bucket, tmp_path, monkeypatch):
    with IndexedWriter(tmp_path / "tokens", np.uint16) as writer:
        for document in np.random.default_rng(0).integers(50, size=(200, 100)):
            writer.add_document(document)
    s3.put(f"{tmp_path}/tokens.*", f"{bucket}/")
    for module, name, value in [
        (blocks, "BLOCK_BYTES", 64),
        (corpora, "_REMOTE_SCAN_BYTES", 0),
        (corpora, "_is_within_limit", lambda dataset: False),  # below which a resume reads all of it
        (corpora, "_PROBES", 4),
        (corpora, "_PROBE_TOKENS", 8),
    ]:
        monkeypatch.setattr(module, name, value)
    run = {"tokenizer": None, "vocab_size": 50, "train_iters": 4, "data_cache_path": tmp_path / "cache"}
    whole = train(tmp_path / "tokens", **run)
    first = train(tmp_path / "tokens", save=tmp_path / "run", exit_interval=2, **run)
    server.requests.clear()
    rest = train(f"{bucket}/tokens", save=tmp_path / "run", num_workers=1, **run)
    assert (first.losses + rest.losses, rest.validations) == (whole.losses, whole.validations)
    ranges = [
        span[6:].split("-") for method, path, span in server.requests if method == "GET" and path.endswith(".bin")
    ]
    assert 0 < sum(int(last) + 1 - int(first) for first, last in ranges) < 0.3 * 40_000


@pytest.mark.slow
def test_preprocess_from_a_bucket_to_a_bucket(corpus, s3, bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(shard_jobs, "LEAST_SHARD_BYTES", 1)
    lines = corpus.read_text().splitlines(keepends=True)
    s3.pipe({f"{bucket}/text/{number}.jsonl": "".join(lines[6 * number :][:6]).encode() for number in range(10)})
    flags = {"output_prefix": f"{bucket}/out", "tokenizer": "char", "append_eod": True, "workers": 2}
    made = command("preprocess", input=f"{bucket}/text/*.jsonl", **flags)
    assert (made["documents"], len(s3.glob(f"{bucket}/out_text_document.shards/*.bin"))) == (60, 10)
    expected = train(corpus, train_iters=3).losses
    assert_close(train(made["prefix"], tokenizer=None, train_iters=3).losses, expected, 1e-9)
    assert_close(train(f"{bucket}/text", train_iters=3).losses, expected, 1e-9)


def test_an_index_is_downloaded_once_for_its_tokenizer_and_its_tokens(corpus, server, s3, bucket, tmp_path):
    command("preprocess", input=corpus, output_prefix=tmp_path / "a", tokenizer="byte", workers=1)
    s3.put(f"{tmp_path}/a_text_document.*", f"{bucket}/")
    server.requests.clear()
    source, cache = corpora.source_of(f"{bucket}/a_text_document"), corpora.TokenCache(tmp_path, TextSettings(), print)
    assert source.made_by(cache).kind == "byte"
    assert source.open(cache, source.made_by(cache)).dataset.document_count == 60
    assert sum(method == "GET" and path.endswith(".idx") for method, path, _ in server.requests) == 1


def test_a_changed_object_is_tokenised_again(s3, bucket, tmp_path):
    losses = []
    for text in ("one text ", "the next "):
        s3.put(str(write_documents(tmp_path / "a.jsonl", [text * 9] * 20)), f"{bucket}/a.jsonl")
        losses.append(train(f"{bucket}/a.jsonl", tokenizer="byte", train_iters=1).losses)
    assert losses[0] != losses[1]


def test_files_that_fit_the_cache_are_fetched_once_and_brackets_may_be_a_name(server, s3, bucket, tmp_path):
    urls = [f"{bucket}/notes{name}" for name in ("[1]", "1", "2")]
    s3.pipe(dict.fromkeys(urls, bytes(2 * blocks.BLOCK_BYTES)))
    cache = BlockCache(tmp_path, 7 * blocks.BLOCK_BYTES)
    ranges = [(cache.add(url, stamp_of(path_of(url))), 0, 2 * blocks.BLOCK_BYTES) for url in urls]
    cache.read(ranges)
    server.requests.clear()
    cache.read(ranges)
    assert not server.requests
    assert list(map(str, find_files(urls[:1]))) == urls[:1]
