"""`transformers` writes tokenizers with drawn added tokens, and megatrain must give the same ids everywhere."""

import json
import tempfile
from pathlib import Path

import pytest
import tokenizers as hf
import transformers
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from megatrain.config.settings import TokenizerSettings
from megatrain.convert.exported_tokenizer import as_transformers_tokenizer, save_tokenizer
from megatrain.data.chats.messages import Message
from megatrain.data.chats.transcripts import Transcriber
from megatrain.data.tables.framing import Encoder, Frame
from megatrain.data.tables.table import Row
from megatrain.data.tokenizers.kinds import stored_tokenizer
from megatrain.data.tokenizers.loading import open_tokenizer
from megatrain.data.tokenizers.special import SpecialTokens
from megatrain.errors import InputError
from tests.helpers import command, finetune, write_rows

NAMES = ["<turn>", "<think>", "[SEP]", "<|x|>", "ab", "<extra_id_0>"]
LETTERS = sorted(set("".join(NAMES) + "</s>abABuserassistant[sep]"))
TEMPLATE = (
    "{% for m in messages %}{{ '<turn>' + m.role + ' ' + m.content + '</s>' }}{% endfor %}"
    "{{ '<turn>assistant ' if add_generation_prompt }}"
)
UNSHRUNK = [Phase.explicit, Phase.generate]

texts = st.lists(st.sampled_from([*NAMES, "</s>", "</S>", "[sep]", "a", "B", " ", "  ", "<"]), max_size=8).map("".join)
options = st.fixed_dictionaries(dict.fromkeys(["lstrip", "rstrip", "normalized", "special"], st.booleans()))


def backend_of(kind):
    if kind == "bytes":
        pieces = [*sorted(hf.pre_tokenizers.ByteLevel.alphabet()), "ab", "</", "</s", "</s>"]
        merges = [("a", "b"), ("<", "/"), ("</", "s"), ("</s", ">")]
        backend = hf.Tokenizer(hf.models.BPE({piece: id for id, piece in enumerate(pieces)}, merges))
        backend.pre_tokenizer = hf.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = hf.decoders.ByteLevel()
    elif kind == "unigram":
        pieces = [("<unk>", 0), ("</s>", 0), *((piece, -3) for piece in [*LETTERS, "▁", "▁a"])]
        backend = hf.Tokenizer(hf.models.Unigram(pieces, 0))
        backend.pre_tokenizer = hf.pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder = hf.decoders.Metaspace(prepend_scheme="first")
    else:
        pieces = ["[UNK]", "[SEP]", *LETTERS, *(f"##{letter}" for letter in LETTERS)]
        backend = hf.Tokenizer(hf.models.WordPiece({piece: id for id, piece in enumerate(pieces)}))
        backend.normalizer = hf.normalizers.BertNormalizer()
        backend.pre_tokenizer = hf.pre_tokenizers.BertPreTokenizer()
    return backend


@st.composite
def owners(draw):
    backend = backend_of(draw(st.sampled_from(["bytes", "unigram", "wordpiece"])))
    end = hf.AddedToken("</s>", **draw(options) | {"special": True})
    owner = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=end, chat_template=TEMPLATE, split_special_tokens=draw(st.booleans())
    )
    for name in draw(st.lists(st.sampled_from(NAMES), unique=True)):
        token = hf.AddedToken(name, **draw(options))
        owner.add_tokens([token], special_tokens=token.special)
    return owner


def ids_of(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def written(owner, folder):
    owner.save_pretrained(folder)
    return read(folder)


def read(folder):
    """Return the tokenizer as its owner reads the folder, and as we do."""
    return transformers.AutoTokenizer.from_pretrained(folder), open_tokenizer(TokenizerSettings(str(folder)), str)


@settings(max_examples=40, phases=UNSHRUNK)
@given(owners(), st.lists(texts, min_size=5, max_size=5), st.booleans())
def test_ids_are_the_owners_in_training_in_a_checkpoint_and_in_an_export(owner, samples, is_classifier):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        owner, ours = written(owner, folder / "given")
        (folder / ours.file_name).write_bytes(ours.content())
        stored = stored_tokenizer(folder)
        save_tokenizer(as_transformers_tokenizer(stored, is_classifier), folder / "export")
        exported, again = read(folder / "export")
    assert exported.chat_template == TEMPLATE and exported.eos_token_id == owner.eos_token_id == stored.eod
    assert again.agrees_with(ours)
    for text in samples:
        wanted = ids_of(owner, text)
        assert Encoder(Frame(ours, 99, None, "rows"), "a row")(text) == wanted
        assert stored.encode_all([text])[0].tolist() == wanted
        assert ids_of(exported, text) == wanted
        assert again.encode(text).tolist() == wanted


@settings(max_examples=40, phases=UNSHRUNK)
@given(
    st.sampled_from(["bytes", "unigram", "wordpiece"]),
    st.dictionaries(st.sampled_from(NAMES), options),
    options,
    st.lists(texts, min_size=5, max_size=5),
)
def test_so_are_those_of_a_bare_tokenizer_json(kind, added, of_the_end, samples):
    owner = backend_of(kind)
    owner.add_tokens([hf.AddedToken(name, **own) for name, own in (added | {"</s>": of_the_end}).items()])
    with tempfile.TemporaryDirectory() as folder:
        owner.save(path := f"{folder}/tokenizer.json")
        ours = open_tokenizer(TokenizerSettings(path), str)
        save_tokenizer(as_transformers_tokenizer(ours), Path(folder, "export"))
        exported = transformers.AutoTokenizer.from_pretrained(Path(folder, "export"))
    for text in samples:
        assert ours.encode(text).tolist() == ids_of(exported, text) == owner.encode(text).ids


@settings(max_examples=40, phases=UNSHRUNK)
@given(owners(), texts, texts)
def test_a_reply_ends_once_whatever_the_chat_spells(owner, question, reply):
    with tempfile.TemporaryDirectory() as folder:
        owner, ours = written(owner, folder)
    chat = [{"role": "user", "content": f"a{question}a"}, {"role": "assistant", "content": f"a{reply}a"}]
    messages, row = [Message(fields, is_learnt=True) for fields in chat], Row("a row", {})

    def transcript(reading):
        encode = Encoder(Frame(ours, 99, None, "rows", special_tokens_as=reading), row.place)
        return Transcriber(ours).of_chat(messages, row, encode), encode.findings

    wanted = owner.apply_chat_template(chat)["input_ids"]
    assert transcript("tokens")[0].tokens[: len(wanted)] == wanted
    if owner.split_special_tokens:
        with pytest.raises(InputError, match="split_special_tokens"):
            transcript("auto")
        return
    safe, findings = transcript("auto")
    assert safe.tokens.count(ours.eod) == 2 and safe.tokens[safe.replies[0].end - 1] == ours.eod
    assert safe.tokens == wanted or findings.count("as_text")
    if isinstance(owner.backend_tokenizer.model, hf.models.BPE):
        assert "".join(owner.decode(safe.tokens).split()) == "".join(owner.decode(wanted).split())


@settings(max_examples=20, phases=UNSHRUNK)
@given(owners(), texts)
def test_text_is_as_the_owner_splits_it_unless_the_vocabulary_spells_the_token(owner, text):
    with tempfile.TemporaryDirectory() as folder:
        owner, ours = written(owner, folder)
    special = SpecialTokens(ours, "text")
    ids = special.of_corpora.encode(text).tolist()
    wanted = owner.encode(text, add_special_tokens=False, split_special_tokens=True)
    assert set(ids).isdisjoint(special.watched)
    assert ids == wanted or not set(wanted).isdisjoint(special.watched)


@settings(max_examples=3, phases=UNSHRUNK)
@given(owners(), st.lists(texts, min_size=9, max_size=9))
def test_a_run_and_both_its_exports_keep_the_owners_ids(owner, samples):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        owner, _ = written(owner, folder / "base")
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        config = transformers.LlamaConfig(vocab_size=len(owner), eos_token_id=owner.eos_token_id, **sizes)
        transformers.LlamaForCausalLM(config).save_pretrained(folder / "base")
        rows = write_rows(folder / "rows.jsonl", [{"prompt": "a", "response": "ab"}] * 4)
        finetune(
            engine="ddp",
            compile=False,
            task="sft",
            load_pretrained=folder / "base",
            train_data=rows,
            lora_rank=1,
            epochs=1,
            save=folder / "run",
        )
        for output, words in {"whole": [], "adapter": ["--adapter"]}.items():
            command("export", "--load", folder / "run", "--output", folder / output, *words)
            exported = transformers.AutoTokenizer.from_pretrained(folder / output)
            assert [ids_of(exported, text) for text in samples] == [ids_of(owner, text) for text in samples]
            assert json.loads((folder / output / "tokenizer_config.json").read_text())["eos_token"] == "</s>"
