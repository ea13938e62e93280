"""`preprocess` over many files: the same bytes however it is shared or interrupted."""

import re
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatrain.commands.main import main
from megatrain.config.settings import TextSettings
from megatrain.data.text import shard_jobs
from megatrain.data.text.corpus import TokenCache, source_of
from megatrain.data.text.indexed import pair_of
from megatrain.data.text.preprocess import Tokenising
from megatrain.data.text.shard_jobs import Output, tokenise_files
from megatrain.data.tokenizers.kinds import ByteTokenizer
from megatrain.data.tokenizers.loading import recorded_tokenizer
from megatrain.errors import InputError
from tests.helpers import command, flags, write_documents


@pytest.fixture(autouse=True, scope="module")
def _a_shard_for_each_file():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shard_jobs, "LEAST_SHARD_BYTES", 1)
        patch.setattr(shard_jobs, "_TOKENS_AT_ONCE", 5)
        yield


def contents(prefix):
    return [path.read_bytes() for path in pair_of(prefix)]


def shards_in(folder, count=9):
    folder.mkdir()
    return [write_documents(folder / f"{number}.jsonl", [f"text {number}", "more"]) for number in range(count)]


@settings(max_examples=25)
@given(st.lists(st.lists(st.text("ab", max_size=9), min_size=1, max_size=4), min_size=1, max_size=5), st.booleans())
def test_shards_are_the_dataset_of_one_file(shards, append_eod):
    shards = [["first"], *shards]
    how = Tokenising(TextSettings(), ByteTokenizer(), append_eod, workers=1)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        files = [write_documents(folder / f"{number}.jsonl", texts) for number, texts in enumerate(shards)]
        joined = write_documents(folder / "all.jsonl", [text for texts in shards for text in texts])
        counts = tokenise_files([joined], how, Output(folder / "one"))
        assert tokenise_files(files, how, Output(folder / "merged")) == counts
        assert tokenise_files(files, how, Output(folder / "kept", keeps_shards=True)) == counts
        assert contents(folder / "merged") == contents(folder / "one")
        cache = TokenCache(name, TextSettings(), print)
        one, kept = (source_of(f"{folder}/{each}").open(cache, None) for each in ("one", "kept"))
        assert (kept.fingerprint, kept.probed_fingerprint) == (one.fingerprint, one.probed_fingerprint)


def test_a_bad_line_is_named_and_nothing_finished_is_done_again(tmp_path, capsys, monkeypatch):
    files = shards_in(tmp_path / "in")
    expected = command("preprocess", input=tmp_path / "in", output_prefix=tmp_path / "whole", workers=2)["prefix"]
    good = files[8].read_text()
    files[8].write_text(good + "{oops\n")
    run = {"input": tmp_path / "in", "output_prefix": tmp_path / "out"}
    assert main(["preprocess", *flags(workers=2, **run)]) == 2
    assert f"{files[8]}, line 3" in capsys.readouterr().err

    files[8].write_text(good)
    read, encoded = [], shard_jobs.encoded
    monkeypatch.setattr(shard_jobs, "encoded", lambda own, *rest: read.extend(own) or encoded(own, *rest))
    assert contents(command("preprocess", **run)["prefix"]) == contents(expected)
    assert read == files[8:] and not list(tmp_path.glob("*.shards"))


def test_a_launchers_ranks_divide_the_shards(tmp_path, monkeypatch):
    shards_in(tmp_path / "in")
    expected = command("preprocess", input=tmp_path / "in", output_prefix=tmp_path / "whole")
    run = {"input": tmp_path / "in", "output_prefix": tmp_path / "out", "workers": 1}
    monkeypatch.setenv("WORLD_SIZE", "3")
    for rank in (2, 1):
        monkeypatch.setenv("RANK", str(rank))
        assert command("preprocess", **run) is None
        assert len(list(tmp_path.glob("*.shards/*.idx"))) == 3 * (3 - rank)
    monkeypatch.setenv("RANK", "0")
    assert contents(command("preprocess", **run)["prefix"]) == contents(expected["prefix"])


@pytest.mark.parametrize(("first", "second"), [(True, True), (True, None), (None, True), (None, None)])
def test_an_earlier_dataset_is_replaced_only_on_request(first, second, tmp_path, capsys):
    files = shards_in(tmp_path / "in", 2)
    run = flags(input=tmp_path / "in", output_prefix=tmp_path / "out")
    assert main(["preprocess", *run, *["--keep-shards"] * bool(first)]) == 0
    write_documents(files[0], ["other"])
    again = ["preprocess", *run, *["--keep-shards"] * bool(second)]
    assert main(again) == 2 and "--overwrite" in capsys.readouterr().err
    assert main([*again, "--overwrite"]) == 0
    source = source_of(f"{tmp_path}/out_text_document")
    tokenizer = source.made_by(cache := TokenCache(str(tmp_path / "cache"), TextSettings(), print))
    dataset = source.open(cache, tokenizer).dataset
    assert tokenizer.decode(dataset[0].tolist()) == "other"


def test_the_first_rank_ends_when_another_fails(tmp_path, monkeypatch, capsys):
    shards_in(tmp_path / "in", 2)[1].write_text("{oops\n")
    words = ["preprocess", *flags(input=tmp_path / "in", output_prefix=tmp_path / "out", workers=1)]

    def run_the_second_rank(seconds):
        monkeypatch.setenv("RANK", "1")
        assert main(words) == 2

    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(shard_jobs, "time", SimpleNamespace(sleep=run_the_second_rank))
    assert main(words) == 2
    assert re.search(r"waiting for 1 shard.*rank 1 failed: .*1\.jsonl, line 1", capsys.readouterr().err, re.DOTALL)


def test_a_glob_of_kept_shards_has_their_order_and_tokenizer(tmp_path):
    shards_in(tmp_path / "in")
    prefix = command("preprocess", input=tmp_path / "in", output_prefix=tmp_path / "out", keep_shards=True)["prefix"]
    for name in (f"{prefix}.shards", f"{prefix}.shards/*.idx"):
        source = source_of(name)
        assert (source.shards, recorded_tokenizer(source.prefix).kind) == (source_of(prefix).shards, "byte")


def test_a_later_releases_listing_asks_for_an_upgrade(tmp_path):
    (tmp_path / "a.shards.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match=r"format version 99.*upgrade it"):
        source_of(str(tmp_path / "a"))
