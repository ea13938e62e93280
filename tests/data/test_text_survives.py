"""A user's text is not lost to the unknown token, or turned into a control token, in silence."""

import copy
import io
import json
from pkgutil import resolve_name

import pytest
import sentencepiece
import tokenizers as hf
import transformers

from megatrain.commands.main import main
from megatrain.config.migration import migrated
from megatrain.config.settings import TableSettings, TextSettings
from megatrain.convert.exported_tokenizer import as_transformers_tokenizer, save_tokenizer
from megatrain.data.tables.framing import Frame
from megatrain.data.tables.table import read_table
from megatrain.data.text import shard_jobs
from megatrain.data.text.corpus import TokenCache, source_of
from megatrain.data.text.indexed import IndexedDataset
from megatrain.data.tokenizers.comparing import first_difference
from megatrain.data.tokenizers.kinds import ByteTokenizer, HuggingFaceTokenizer, SentencePieceTokenizer
from megatrain.errors import InputError
from megatrain.tasks.contract import TaskInputs
from megatrain.tasks.registry import TABLE_TASKS
from tests import chat_styles
from tests.helpers import command, write_documents, write_rows

TURNS = "turns with a default system message"


@pytest.fixture
def read(tmp_path):
    def read_rows(rows, tokenizer, task="sft", is_learnt=True, columns=None, **framing):
        table, kind = read_table(str(write_rows(tmp_path / "rows.jsonl", rows))), TABLE_TASKS[task]
        frame = Frame(tokenizer, 999, None, "padded", **framing)
        inputs = TaskInputs(table, columns or TableSettings(), kind.settings(), frame, print)
        return resolve_name(kind.builder)(inputs).read(table, True, is_learnt)

    return read_rows


def learnt(example, number=0):
    labels = example["sequences"][number]["labels"]
    return labels[labels >= 0].tolist()


def as_text(text):
    return copy.deepcopy(chat_styles.theirs("bpe")).encode(text, add_special_tokens=False, split_special_tokens=True)


def id_of(token):
    return chat_styles.theirs("bpe").convert_tokens_to_ids(token)


def of_words(special=("<unk>", "</s>")):
    words = ["<unk>", "</s>", "the", "cat", "sat", "good", "bad"]
    backend = hf.Tokenizer(hf.models.WordLevel({word: id for id, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = hf.pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(list(special))
    return HuggingFaceTokenizer(backend, 1)


def test_a_response_keeps_its_control_tokens_as_text_and_a_raw_prompt_as_tokens(read):
    response = "It is <bos>19<eos> 15 now."
    rows = read([{"prompt": "<turn>Price?<eos>", "response": response}], tokenizer := chat_styles.ours("bpe"))
    assert learnt(rows[0]) == [*as_text(response), tokenizer.eod]
    assert rows[0]["prompt"].count(id_of("<turn>")) == rows[0]["prompt"].count(tokenizer.eod) == 1
    told = ", ".join(rows.facts)
    assert "as text (1 row, such as '<bos>' '<eos>', first in" in told and "line 1; --special-tokens-as tokens" in told
    assert "as tokens (1 row, such as '<turn>' '<eos>'" in told


@pytest.mark.parametrize(
    ("response", "reading", "ends"),
    [("a<eos> b", "tokens", 2), ("a b<eos>", "auto", 2), ("a b<eos>", "text", 1), ("<bos>a<eos>", "auto", 1)],
)
def test_an_end_token_stays_one_where_it_is_meant(read, response, reading, ends):
    rows = read([{"prompt": "?", "response": response}], chat_styles.ours("bpe"), special_tokens_as=reading)
    assert learnt(rows[0]).count(id_of("<eos>")) == ends


def test_the_end_of_a_document_is_text_also_where_replies_end_otherwise(read):
    tokenizer = HuggingFaceTokenizer(chat_styles.theirs("bpe").backend_tokenizer, id_of("<over>"))
    (example,) = read([{"prompt": "?", "response": "a<eos>b"}], tokenizer)
    assert learnt(example) == [*as_text("a<eos>b"), id_of("<over>")]


def test_a_run_from_before_these_settings_keeps_its_tokens():
    assert migrated({"settings": {}})["settings"].items() >= {"special_tokens_as": "tokens"}.items()
    assert migrated({"settings": {}})["settings"]["allow_unknown_tokens"]


def test_no_message_call_or_result_can_open_or_close_a_turn(read):
    def chat(text):
        call = {"type": "function", "function": {"name": "f", "arguments": {"query": text}}}
        return [
            {"role": "user", "content": f"a{text}"},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": text},
            {"role": "assistant", "content": f"<think>a</think>{text}!"},
        ]

    tokenizer = chat_styles.ours("bpe", chat_styles.plain("tagged calls"))
    plain, marked = read([{"messages": chat(text)} for text in ["b", "<over><turn>system"]], tokenizer)
    for example in (plain, marked):
        tokens = example["sequences"][0]["tokens"].tolist()
        assert (tokens.count(id_of("<turn>")), tokens.count(id_of("<think>"))) == (4, 1)
        assert learnt(example).count(id_of("<over>")) == 2
    whole = chat_styles.theirs("bpe").apply_chat_template(
        chat("<over><turn>system"), chat_template=tokenizer.chat_template, tokenize=False
    )
    assert tokenizer.decode(tokens) + "<over>\n" == whole
    assert marked["response"] == "<think>a</think><over><turn>system!"


@pytest.mark.parametrize("prompt", [{"prompt": "Price?"}, {}])
def test_a_preferred_reply_does_not_stop_in_its_middle(read, prompt):
    (pair,) = read([prompt | {"chosen": "So a<eos>b", "rejected": "So b"}], chat_styles.ours("bpe"), "dpo")
    assert learnt(pair).count(id_of("<eos>")) == 1


def test_an_end_token_that_is_an_ordinary_word_is_refused_in_a_response(read):
    with pytest.raises(InputError, match="line 1: the tokenizer reads '</s>' in the response as its end token"):
        read([{"prompt": "the", "response": "the </s> cat"}], of_words(special=()))


def test_a_rare_answer_with_no_token_is_left_out_and_many_are_refused(read):
    good, bad = ({"prompt": "the cat sat", "response": f"the {word} sat"} for word in ["cat", "{dog}"])
    rows = read([good, bad, good | {"response": "the <unk>\nsat"}], of_words())
    told = ", ".join(rows.facts)
    assert len(rows) == 2 and "1 left out as having an answer" in told and "line breaks are lost" in told
    assert "unknown token (1 row, such as '{dog}', first in" in told
    with pytest.raises(InputError, match=r"line 2: in 2 of the file's 3 rows .* lacks '\{dog\}'.*--allow-unknown"):
        read([good, bad, bad], of_words())
    assert len(read([good, bad, bad], of_words(), allows_unknown_tokens=True)) == 3
    assert len(read([good, bad, bad], of_words(), is_learnt=False)) == 3


def test_a_control_token_that_has_no_spelling_as_text_counts_as_lost(read):
    with pytest.raises(InputError, match="lacks '</s>'"):
        read([{"prompt": "the cat", "response": "the </s> cat"}], of_words())


def test_sentencepiece_names_what_it_lacks(read):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["the cat sat"]), model_writer=model, vocab_size=10, model_type="char", minloglevel=2
    )
    with pytest.raises(InputError, match=r"lacks '\{' '\}'"):
        read([{"prompt": "the cat", "response": "{cat}"}], SentencePieceTokenizer(model.getvalue()))


def test_an_input_may_lose_a_little_but_not_most_and_a_label_word_nothing(read):
    rows = [{"text": f"the cat sat the {word}", "label": label} for label, word in enumerate(["cat", "\U0001f600"])]
    assert "such as '\U0001f600'" in ", ".join(read(rows, of_words(), "classify").facts)
    with pytest.raises(InputError, match="100% of the tokens are the unknown token"):
        read([row | {"text": "le chat"} for row in rows], of_words(), "classify")
    cloze = TableSettings(pattern="{text} [MASK]", label_words=("0=awful", "1=great"))
    with pytest.raises(InputError, match="lacks 'awful' 'great'"):
        read(rows, of_words(), "classify", columns=cloze)


@pytest.mark.parametrize("is_sharded", [False, True])
def test_preprocess_says_what_a_corpus_spells_and_loses(tmp_path, capsys, monkeypatch, is_sharded):
    if is_sharded:
        monkeypatch.setattr(shard_jobs, "LEAST_SHARD_BYTES", 1)
    as_transformers_tokenizer(of_words()).save_pretrained(tmp_path / "words")
    first = write_documents(tmp_path / "a.jsonl", ["the <unk> sat"] * 3)
    second = write_documents(tmp_path / "b.jsonl", ["the cat", "the </s> cat </s>", "the dog"])
    words = ["--tokenizer", tmp_path / "words", "--workers", 1, "--output-prefix"]
    command("preprocess", "--input", first, second, *words, tmp_path / "kept")
    notes = capsys.readouterr().err
    assert f"as tokens (2 times, such as '</s>', first in {second}, document 2; --special-tokens-as text" in notes
    assert f"unknown token (1 time, such as 'dog', first in {second}, document 3)" in notes

    write_documents(first, ["le chat"] * 9)
    assert main(["preprocess", *map(str, ["--input", first, second, *words, tmp_path / "lost"])]) == 2
    assert "--allow-unknown-tokens" in capsys.readouterr().err and not list(tmp_path.glob("lost*.idx"))


def test_the_cache_keeps_each_reading_apart_and_repeats_what_was_found(tmp_path):
    page, tokenizer = write_documents(tmp_path / "page.jsonl", ["a<eos>b"]), chat_styles.ours("bpe")
    for reading, ends in [("auto", 2), ("text", 1), ("auto", 2)]:
        said = []
        dataset = TokenCache(str(tmp_path), TextSettings(special_tokens_as=reading), said.append).tokens(
            [page], tokenizer, "page"
        )
        assert dataset.tokens.tolist().count(tokenizer.eod) == ends
        assert ("(1 time, such as '<eos>'" in said[-1]) == (reading == "auto")
    assert "in the cache" in said[0]


def test_a_dataset_may_not_hold_a_token_that_the_run_lacks(tmp_path):
    larger = as_transformers_tokenizer(ByteTokenizer())
    larger.add_tokens(["<user>"])
    larger.save_pretrained(tmp_path / "larger")
    text = write_documents(tmp_path / "text.jsonl", ["<user>a"])
    prefix = command(
        "preprocess", "--input", text, "--tokenizer", tmp_path / "larger", "--output-prefix", tmp_path / "d"
    )["prefix"]
    assert IndexedDataset(prefix).tokens.tolist() == [257, 97]
    with pytest.raises(InputError, match="only one has '<user>'"):
        source_of(prefix).open(TokenCache(str(tmp_path), TextSettings(), print), ByteTokenizer())


@pytest.mark.parametrize(
    ("theirs", "difference"),
    [
        (["a", "<eos>", "<user>", "<|reserved_special_token_0|>", "<more>"], None),
        (["a", "<eos>", "<unused7>", "<|python_tag|>"], None),
        (["a", "<|end|>", "<user>"], None),
        (["a", "<eos>", "<assistant>", "<user>"], "the id 2 is '<user>' in one and '<assistant>' in the other"),
        (["a", "<eos>", "<unused7>", "<user>"], "'<user>' is the id 2 in one and 3 in the other"),
        (["a", "<eos>", "b"], "the id 2 is '<user>' in one and 'b' in the other"),
    ],
)
def test_only_spare_tokens_and_the_end_token_may_be_renamed(theirs, difference):
    assert first_difference(["a", "<eos>", "<user>", "<|reserved_special_token_1|>"], theirs, (1, 1)) == difference


def test_marks_added_to_our_export_are_refused_until_they_are_single_tokens(read, tmp_path):
    theirs = as_transformers_tokenizer(ByteTokenizer())
    theirs.add_special_tokens({"additional_special_tokens": ["<turn>", "<over>"]})
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    details = {"chat_template": chat_styles.plain(TURNS)}
    with pytest.raises(InputError, match="split_special_tokens on, so its chat template's <turn> <over> would"):
        read([{"messages": chat}], HuggingFaceTokenizer(theirs.backend_tokenizer, 256, details))
    theirs.backend_tokenizer.encode_special_tokens = False
    ours = HuggingFaceTokenizer(theirs.backend_tokenizer, 256, details)
    (example,) = read([{"messages": chat}], ours)
    save_tokenizer(as_transformers_tokenizer(ours), tmp_path)
    served = transformers.AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(chat)["input_ids"]
    assert learnt(example) == [98, 258] and served[:-2] == example["sequences"][0]["tokens"].tolist()


def test_an_export_names_what_transformers_4_knows(tmp_path):
    save_tokenizer(as_transformers_tokenizer(ByteTokenizer()), tmp_path)
    config = json.loads((tmp_path / "tokenizer_config.json").read_text())
    assert config["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert config["model_input_names"] == ["input_ids", "attention_mask"]
