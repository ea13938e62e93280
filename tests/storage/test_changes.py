"""A corpus that changes is noticed, and the caches keep their bounds."""

import os

import numpy as np
import pytest

from megatrain import InputError
from megatrain.config.settings import TextSettings
from megatrain.data.text import corpus as corpora
from megatrain.data.text.corpus import TokenCache, have_same_tokens, source_of
from megatrain.data.text.indexed import IndexedWriter
from megatrain.data.tokenizers.kinds import ByteTokenizer
from megatrain.storage.caches import BoundedCache
from megatrain.storage.copies import copy_file
from megatrain.storage.paths import path_of
from tests.helpers import train

TOKENS = np.arange(100_000, dtype="<u2") % 50
CHANGED = np.where(np.arange(len(TOKENS)) == 60_001, 7, TOKENS).astype("<u2")


@pytest.fixture
def opened(tmp_path, monkeypatch):
    """Open a corpus, of which the probes see little."""
    for name, value in [("_REMOTE_SCAN_BYTES", 0), ("_PROBES", 2), ("_PROBE_TOKENS", 8)]:
        monkeypatch.setattr(corpora, name, value)
    cache = TokenCache(str(tmp_path / "cache"), TextSettings(), print)
    return lambda name: source_of(str(name)).open(cache, ByteTokenizer())


def write(prefix, tmp_path, tokens=TOKENS):
    with IndexedWriter(tmp_path / "made", np.uint16) as writer:
        for document in np.split(tokens, 100):
            writer.add_document(document)
    for kind in (".bin", ".idx"):
        copy_file(tmp_path / f"made{kind}", path_of(f"{prefix}{kind}"))
    return prefix


@pytest.mark.parametrize("store", ["bucket", "memory"])
def test_tokens_that_are_replaced_in_a_store_are_refused_and_not_cached(opened, bucket, tmp_path, store):
    prefix = write(f"{bucket if store == 'bucket' else 'memory://changes'}/web", tmp_path)
    dataset = opened(prefix).dataset
    path_of(f"{prefix}.bin").write_bytes(CHANGED.tobytes())
    with pytest.raises(InputError, match=r"web\.bin has changed"):
        dataset.read([(60_000, 60_005)])
    path_of(f"{prefix}.bin").write_bytes(TOKENS.tobytes())
    assert opened(prefix).dataset.read([(60_000, 60_005)])[0].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("name", ["web-1", "web-*.idx"])
@pytest.mark.parametrize("content", [CHANGED.tobytes(), b""], ids=["rewritten", "emptied"])
def test_a_local_file_that_is_rewritten_in_place_is_refused_and_a_touched_one_is_not(opened, tmp_path, name, content):
    write(tmp_path / "web-1", tmp_path), write(tmp_path / "web-2", tmp_path)
    dataset, file = opened(tmp_path / name).dataset, tmp_path / "web-1.bin"
    os.utime(file, (1, 1))
    assert dataset.read([(60_000, 60_002)])[0].tolist() == [0, 1]
    file.write_bytes(content)
    os.utime(file, (1, 1))
    with pytest.raises(InputError, match=r"web-1\.bin has changed"):
        dataset.read([(60_000, 60_002)])


def test_one_token_tells_corpora_apart_on_a_disk_and_in_a_bucket(opened, bucket, tmp_path, monkeypatch):
    def records(tokens):
        return [opened(write(prefix, tmp_path, tokens)).record for prefix in (tmp_path / "web", f"{bucket}/web")]

    first, second = records(TOKENS), records(CHANGED)
    assert all(have_same_tokens(old, new) for old in first for new in first)
    assert not any(have_same_tokens(old, new) for old in first for new in second)
    released = [{key: each[key] for key in ("fingerprint", "probed")} for each in first]
    assert all(have_same_tokens(old, new) for old in released for new in first)
    assert not have_same_tokens(released[0], second[1])

    monkeypatch.setattr(corpora, "SCAN_LIMIT_BYTES", 0)
    first, second = records(TOKENS), records(CHANGED)
    assert have_same_tokens(*first)
    assert not have_same_tokens(first[1], second[1])  # by its ETag


def test_damaged_tokens_in_the_cache_are_made_again(opened, tmp_path):
    (text := tmp_path / "a.txt").write_text("some text")
    dataset = opened(text).dataset
    right = dataset.read([(0, 4)])[0].tolist()
    with dataset.bin_path.open("r+b") as file:
        file.write(b"\x01")
    assert opened(text).dataset.read([(0, 4)])[0].tolist() == right


@pytest.mark.slow
def test_a_run_goes_on_with_its_shards_in_the_order_that_it_began_with(tmp_path):
    write(tmp_path / "part-10", tmp_path), write(tmp_path / "part-2", tmp_path, TOKENS[::-1])
    run = {"tokenizer": None, "vocab_size": 50, "eval_iters": 0}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("megatrain.storage.paths._by_value", lambda number: number[0])
        whole = train(tmp_path / "part-*.idx", **run).losses
        first = train(tmp_path / "part-*.idx", save=tmp_path / "run", exit_interval=1, **run).losses
    assert first + train(tmp_path / "part-*.idx", save=tmp_path / "run", **run).losses == whole
    assert train(tmp_path / "part-*.idx", **run).losses != whole


def test_remote_text_is_downloaded_once_and_not_kept(server, s3, bucket, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr("megatrain.storage.copies.cache_folder", lambda: tmp_path)
    s3.put(str(corpus), f"{bucket}/corpus.jsonl")
    for _ in range(2):
        train(f"{bucket}/corpus.jsonl", train_iters=1, eval_iters=0)
    assert sum(method == "GET" and path.endswith(".jsonl") for method, path, _ in server.requests) == 1
    assert not list((tmp_path / "downloads").iterdir())


def test_a_cache_drops_the_oldest_entries_that_are_not_in_use(tmp_path):
    cache = BoundedCache(tmp_path, 1000)
    with cache.using("held") as held:
        (held / "file").write_bytes(bytes(300))
        for number in range(10):
            with cache.using(number) as entry:
                cache.make_room(300)
                (entry / "file").write_bytes(bytes(300))
                os.utime(entry, (number, number))
            assert sum(file.stat().st_size for file in tmp_path.glob("*/file")) <= 1000
        assert (held / "file").exists()
    assert (entry / "file").exists()


def test_a_resume_notices_one_changed_token_in_a_bucket(opened, bucket, tmp_path):
    run = {"tokenizer": None, "vocab_size": 50, "save": tmp_path / "run", "eval_iters": 0, "train_iters": 2}
    train(write(f"{bucket}/web", tmp_path), exit_interval=1, **run)
    with pytest.raises(InputError, match="differs from"):
        train(write(f"{bucket}/web", tmp_path, CHANGED), **run)
    assert len(train(write(tmp_path / "web", tmp_path), **run).losses) == 1
