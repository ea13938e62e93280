"""What `preprocess` leaves beside its dataset, and what it refuses to replace."""

import pytest

from megatrain import InputError
from megatrain.commands.main import main
from megatrain.data.text.indexed import IndexedDataset, IndexedWriter
from megatrain.data.tokenizers.kinds import ByteTokenizer, stored_tokenizer
from megatrain.data.tokenizers.loading import recorded_tokenizer
from tests import chat_styles
from tests.helpers import command, contents, flags, train, write_documents


@pytest.fixture
def preprocess(tmp_path):
    def run(texts, **keywords):
        source = write_documents(tmp_path / "in.jsonl", texts)
        return main(["preprocess", *flags(input=source, output_prefix=tmp_path / "out/a", **keywords)])

    return run


def test_a_dataset_brings_its_tokenizer_and_refuses_another(corpus, tmp_path):
    for kind in ("bpe", "pieces"):
        chat_styles.theirs(kind).save_pretrained(tmp_path / kind)
    prefix = command("preprocess", input=corpus, tokenizer=tmp_path / "bpe", output_prefix=tmp_path / "a")["prefix"]
    for other in [tmp_path / "pieces", "byte"]:
        with pytest.raises(InputError, match="was made by a huggingface tokenizer that gives other ids"):
            train(prefix, tokenizer=other)
    train(prefix, tokenizer=None, train_iters=1, save=tmp_path / "run")
    assert stored_tokenizer(tmp_path / "run/global_step1").pieces() == chat_styles.ours("bpe").pieces()


def test_the_record_of_a_dataset_that_another_program_has_replaced_is_not_believed(preprocess, tmp_path):
    preprocess(["abc"])
    prefix = tmp_path / "out/a_text_document"
    assert isinstance(recorded_tokenizer(prefix), ByteTokenizer)
    with IndexedWriter(prefix, "<u2") as writer:
        writer.add_document([1, 2])
    assert recorded_tokenizer(prefix) is None


@pytest.mark.parametrize("other", [["ab", "x"], ["a", "bc"], ["ab"], ["ab", "c", "d"], ["ab", "", "c"]])
def test_an_earlier_dataset_is_replaced_only_on_request(preprocess, tmp_path, capsys, other):
    assert preprocess(["ab", "c"]) == preprocess(["ab", "c"]) == 0
    before = contents(tmp_path / "out")
    assert preprocess(other) == 2
    assert "add --overwrite" in capsys.readouterr().err
    assert contents(tmp_path / "out") == before
    assert preprocess(other, overwrite=True) == 0
    assert IndexedDataset(tmp_path / "out/a_text_document").tokens.tolist() == list("".join(other).encode())


@pytest.mark.parametrize("prepends", [True, False])
def test_each_document_has_one_start_token(preprocess, tmp_path, monkeypatch, prepends):
    monkeypatch.setattr("megatrain.data.text.documents.PASSAGE_CHARACTERS", 10)
    (tokenizer := chat_styles.theirs("bpe")).save_pretrained(tmp_path / "bpe")
    texts = ["a long document that comes in several parts", "<bos>spelt", "", "short"]
    assert preprocess(texts, tokenizer=tmp_path / "bpe", **{} if prepends else {"no_prepend_bos": True}) == 0
    expected = [tokenizer.encode(text, add_special_tokens=prepends and "<" not in text) for text in texts if text]
    assert [sequence.tolist() for sequence in IndexedDataset(tmp_path / "out/a_text_document")] == expected
