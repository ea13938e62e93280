"""Reading, tokenising and caching text."""

import bz2
import gzip
import json
import lzma
import os
from pydoc_data.topics import topics

import pytest
from backports import zstd
from hypothesis import given
from hypothesis import strategies as st

from megatrain import InputError
from megatrain.commands.main import main
from megatrain.config.settings import TextSettings, TokenizerSettings
from megatrain.data.text.corpus import TokenCache
from megatrain.data.text.documents import read_passages
from megatrain.data.text.indexed import IndexedDataset
from megatrain.data.text.preprocess import Tokenising
from megatrain.data.text.shard_jobs import Output, tokenise_files
from megatrain.data.tokenizers.kinds import ByteTokenizer, CharTokenizer, stored_tokenizer
from megatrain.data.tokenizers.loading import open_tokenizer
from tests.helpers import flags, write_documents

PROSE = "\n".join(list(topics.values())[:25])
TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff"), max_size=30)
FORMS = {
    "plain": str.encode,
    "gz": lambda text: gzip.compress(text.encode()),
    "zst": lambda text: zstd.compress(text.encode()[:5]) + zstd.compress(text.encode()[5:]),
    "xz": lambda text: lzma.compress(text.encode()),
    "bz2": lambda text: bz2.compress(text.encode()),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf16": lambda text: text.encode("utf-16"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
}


def texts_of(path, **settings):
    return [passage.text for passage in read_passages([path], TextSettings(**settings))]


@given(st.lists(TEXT, max_size=4), st.sampled_from(list(FORMS)), st.booleans())
def test_every_form_of_a_file_gives_the_same_documents(tmp_path, texts, form, escaped):
    lines, whole = tmp_path / "a.jsonl", tmp_path / "a.txt"
    lines.write_bytes(FORMS[form]("\n\n".join(json.dumps({"text": text}, ensure_ascii=escaped) for text in texts)))
    whole.write_bytes(FORMS[form]("\n".join(texts)))
    assert (texts_of(lines), texts_of(whole)) == (texts, ["\n".join(texts)])


def test_a_file_whose_name_does_not_say_is_json_lines_if_it_starts_so(tmp_path):
    for name in ["shard-00", "a.txt"]:
        write_documents(tmp_path / name, ["a"])
    (tmp_path / "wiki.raw").write_text("{a}")
    found = [texts_of(tmp_path / name) for name in ["shard-00", "a.txt", "wiki.raw"]]
    assert found == [
        ["a"],
        ['{"text": "a"}\n'],
        ["{a}"],
    ]


def test_plain_text_can_be_cut_into_paragraphs_or_lines(tmp_path):
    (path := tmp_path / "a.txt").write_text("a\nb\n \n\nc")
    assert texts_of(path, document_unit="paragraph") == ["a\nb", "c"]
    assert texts_of(path, document_unit="line") == ["a", "b", "c"]


@given(st.lists(TEXT, max_size=6), st.sampled_from([None, 0, 2]), st.booleans(), st.integers(1, 20))
def test_a_json_array_is_a_corpus_wherever_its_parts_are_cut(tmp_path, monkeypatch, texts, indent, is_bare, part):
    monkeypatch.setattr("megatrain.utils.reading._PART", part)
    records = texts if is_bare else [{"n": -1.25e-7, "text": text, "ok": True} for text in texts]
    (tmp_path / "a.json").write_text("\n " + json.dumps(records, indent=indent) + "\n")
    assert texts_of(tmp_path / "a.json") == texts


@pytest.mark.parametrize("text", ['[\n"a"\n"b"]', '[\n"a",\n]', '["a"]\n\n["b"]', '[\n"a",\n{"text": "b'])
def test_a_broken_array_is_refused_at_its_line(tmp_path, text):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(InputError, match="line 3: not valid JSON"):
        texts_of(tmp_path / "a.json")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"text": ', "line 2: not valid JSON"),
        ("a.jsonl", b'{"text": "a"} {"text": "b"}\n', "line 1: not valid JSON"),
        ("a.jsonl", b'{"body": "a"}', r'line 1: no "text" among the keys \["body"\]; choose one with --json-key'),
        ("a.jsonl", b'{"text": null}', "is null, not text"),
        ("a.jsonl", b'{"text": "\\ud800"}', "surrogate"),
        ("a.json", b'[{"text": "a"}, 7]', "item 2: not a JSON object"),
        ("a.txt", b"d\xc3\xa9j\ncaf\xe9", "line 2: not UTF-8"),
        ("a.txt", b"abc\0\0\0", "line 1: not text"),
        ("a.txt.gz", gzip.compress(PROSE.encode())[:-50], "is damaged"),
        ("a.txt.zst", zstd.compress(PROSE.encode())[:-50], "is damaged"),
    ],
    ids=range(10),
)
def test_bad_text_is_refused_naming_the_file_and_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        texts_of(tmp_path / name)


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    import tokenizers as hf
    import transformers

    folder = tmp_path_factory.mktemp("tokenizers")
    (folder / "prose.txt").write_text(PROSE)
    assert main(["train-tokenizer", *flags(input=folder / "prose.txt", vocab_size=600, output=folder / "t.model")]) == 0
    bpe = hf.ByteLevelBPETokenizer()
    bpe.train_from_iterator([PROSE], 500, special_tokens=["<|endoftext|>"], show_progress=False)
    vocabulary, merges = bpe.save_model(str(folder))
    bpe.save(str(folder / "bpe.json"))
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "bpe.json"), eos_token="<|endoftext|>")
    wrapped.save_pretrained(folder / "hf")
    names = {
        "byte": "byte",
        "char": "char",
        "spm": folder / "t.model",
        "json": folder / "bpe.json",
        "hf": folder / "hf",
    }
    chosen = {kind: TokenizerSettings(str(name)) for kind, name in names.items()}
    chosen["gpt2"] = TokenizerSettings(None, vocabulary, merges)
    return {kind: open_tokenizer(settings, lambda: PROSE) for kind, settings in chosen.items()}


KINDS = ["byte", "char", "spm", "json", "hf", "gpt2"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_tokenizer_gives_text_back_and_survives_storage(tokenizers, tmp_path, kind):
    tokenizer, text = tokenizers[kind], PROSE[:500] + ("" if kind == "char" else "\n\t  ünï 漢")
    (tmp_path / tokenizer.file_name).write_bytes(tokenizer.content())
    stored = stored_tokenizer(tmp_path)
    assert stored.decode([*tokenizer.encode(text).tolist(), tokenizer.eod]) == text
    assert stored.fingerprint == tokenizer.fingerprint


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_long_document_in_passages_gives_the_tokens_of_the_whole(tokenizers, tmp_path, monkeypatch, kind, name):
    monkeypatch.setattr("megatrain.data.text.documents.PASSAGE_CHARACTERS", 4000)
    monkeypatch.setattr("megatrain.data.text.preprocess.PASSAGE_CHARACTERS", 4000)
    monkeypatch.setattr("megatrain.data.text.preprocess._BYTES_WORTH_A_PROCESS", 100)
    (path := tmp_path / name).write_text(PROSE if name == "a.txt" else json.dumps({"text": PROSE}))
    assert len(texts_of(path)) > 5
    tokenise_files([path], Tokenising(TextSettings(), tokenizers[kind], False, workers=2), Output(tmp_path / "d"))
    assert IndexedDataset(tmp_path / "d")[0].tolist() == tokenizers[kind].encode(PROSE).tolist()


def test_the_tiny_gpt2_files_make_megatrons_own_tokens(shared):
    folder = shared / "megatron-indexed"
    files = TokenizerSettings(None, str(folder / "gpt2-tiny-vocab.json"), str(folder / "gpt2-tiny-merges.txt"))
    tokenizer, ids = (
        open_tokenizer(files, str),
        IndexedDataset(folder / "meg-gpt2-openwebtext_text_document")[0].tolist(),
    )
    assert [*tokenizer.encode(tokenizer.decode(ids)), tokenizer.eod] == ids


def test_empty_documents_first_in_the_middle_and_last_are_kept_and_counted(tmp_path, capsys):
    path = write_documents(tmp_path / "a.jsonl", ["", "ab", "", "c", ""])
    assert (
        main(
            [
                "preprocess",
                *flags(input=path, tokenizer="byte", output_prefix=tmp_path / "p", append_eod=True, json=True),
            ]
        )
        == 0
    )
    report, dataset = json.loads(capsys.readouterr().out), IndexedDataset(tmp_path / "p_text_document")
    assert (report["documents"], report["empty_documents"], report["tokens"]) == (5, 3, 5)
    assert (dataset.tokens.tolist(), dataset.document_index.tolist()) == ([97, 98, 256, 99, 256], [0, 0, 1, 1, 2, 2])


@pytest.mark.parametrize(("size", "message"), [(50_000, r"use \d+ or less"), (261, r"use \d+ or more")])
def test_a_vocabulary_that_the_text_cannot_give_is_refused_with_one_that_it_can(
    corpus, tmp_path, capsys, size, message
):
    import re

    assert main(["train-tokenizer", *flags(input=corpus, vocab_size=size, output=tmp_path / "t.model")]) == 2
    assert re.search(message, capsys.readouterr().err)


@pytest.mark.parametrize("hash_limit", [2**28, 0])
def test_the_cache_tokenises_once_and_notices_changed_content(tmp_path, monkeypatch, hash_limit):
    monkeypatch.setattr("megatrain.data.text.corpus._ALWAYS_HASH_BYTES", hash_limit)
    said, path = [], tmp_path / "a.txt"
    cache = TokenCache(str(tmp_path / "cache"), TextSettings(), said.append)

    def tokens(tokenizer=None):
        return cache.tokens([path], tokenizer or ByteTokenizer(), "a").tokens.tolist()[:-1]

    path.write_text("ab")
    assert tokens() == tokens() == [97, 98]
    assert ["tokenising" in line for line in said] == [True, False]
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.write_text("ba")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (tokens(), tokens(CharTokenizer("ab"))) == ([98, 97], [1, 0])
    for damaged in (tmp_path / "cache").glob("*.bin"):
        damaged.write_bytes(b"")
    assert tokens() == [98, 97]
