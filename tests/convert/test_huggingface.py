"""Weights and tokenizers in from `transformers`, and out to it."""

import json

import pytest
import sentencepiece
import tokenizers
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import megatrain
from megatrain import InputError
from megatrain.commands.main import main
from megatrain.convert.exported_tokenizer import as_transformers_tokenizer
from megatrain.convert.importing import open_hugging_face
from megatrain.data.tokenizers.kinds import ByteTokenizer, CharTokenizer, SentencePieceTokenizer
from tests.data.test_text import PROSE
from tests.helpers import command, evaluate, finetune, flags, layout, train

TOKENS = torch.randint(14, (2, 15), generator=torch.Generator().manual_seed(0))
SIZES = {
    "vocab_size": 257,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
}
SIZES |= {"bos_token_id": None, "eos_token_id": None}
GROUPED = SIZES | {"intermediate_size": 21, "num_key_value_heads": 2}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
CONFIGS = {
    "gpt2": lambda: transformers.GPT2Config(**SIZES),
    "llama": lambda: transformers.LlamaConfig(**GROUPED, attention_bias=True, mlp_bias=True),
    "llama3": lambda: transformers.LlamaConfig(
        **GROUPED,
        head_dim=12,
        tie_word_embeddings=True,
        rope_parameters=LLAMA3 | {"rope_theta": 50.0, "original_max_position_embeddings": 32},
    ),
    "mistral": lambda: transformers.MistralConfig(**GROUPED, sliding_window=5),
    "qwen2": lambda: transformers.Qwen2Config(**GROUPED),
}


def saved(config, folder):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    model.save_pretrained(folder, max_shard_size="20KB")
    return model


def exported(source, folder):
    assert main(["export", *flags(load=source, output=folder)]) == 0
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, trust_remote_code=True
    )
    assert not any(report.values())
    return model


def start_from(folder, corpus, run):
    keywords = {"train_iters": 1, "lr": 0, "seq_length": 8, "tokenizer": "byte", "precision": "fp32"}
    megatrain.finetune(
        load_pretrained=folder, train_data=corpus, deepspeed_config=layout("zero3"), save=run, **keywords
    )


@pytest.mark.parametrize("family", CONFIGS)
def test_logits_survive_import_under_zero3_on_two_ranks_and_export(family, corpus, tmp_path, pair, monkeypatch):
    monkeypatch.setattr("megatrain.convert.exporting.FILE_BYTES", 20_000)
    expected = saved(CONFIGS[family](), tmp_path / "in")(TOKENS).logits
    torch.testing.assert_close(megatrain.load_model(tmp_path / "in")(TOKENS), expected, atol=1e-4, rtol=0)
    pair(start_from, tmp_path / "in", corpus, tmp_path / "run")
    model = exported(tmp_path / "run", tmp_path / "out")
    kind = "llama" if family == "qwen2" else CONFIGS[family]().model_type  # a Qwen2 can't have the byte tokenizer
    assert model.config.model_type == kind
    torch.testing.assert_close(model(TOKENS).logits, expected, atol=1e-4, rtol=0)


@pytest.fixture(scope="module", params=["gpt2", "qwen2"])
def imported(request, tmp_path_factory):
    saved(CONFIGS[request.param](), folder := tmp_path_factory.mktemp("imported"))
    return open_hugging_face(str(folder), "--load")


@given(st.integers(0, 500), st.integers(1, 12))
def test_any_run_of_a_fused_or_transposed_tensor_can_be_read(imported, start, length):
    name = "weights/blocks.1.attention.qkv.weight"
    assert torch.equal(imported.read(name, start, start + length), imported.read(name, 0, 512)[start : start + length])


@pytest.mark.parametrize(
    "extra", [{}, {"disable_bias_linear": True, "untie_embeddings_and_output_weights": True}, {"model": "llama"}]
)
def test_a_run_of_ours_exports_with_its_tokenizer(corpus, tmp_path, extra):
    train(corpus, save=tmp_path / "run", train_iters=3, **extra)
    model, tokenizer = (
        exported(tmp_path / "run", tmp_path / "out"),
        transformers.AutoTokenizer.from_pretrained(tmp_path / "out"),
    )
    torch.testing.assert_close(model(TOKENS).logits, megatrain.load_model(tmp_path / "run")(TOKENS), atol=1e-5, rtol=0)
    assert tokenizer("a cat")["input_ids"] == [" acdeghmnorstu".index(character) for character in "a cat"]
    assert tokenizer.eos_token_id == model.config.eos_token_id == model.config.vocab_size - 1


def sentencepiece_of(folder, **options):
    lines = iter(PROSE.splitlines())
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_prefix=folder / "t", vocab_size=600, minloglevel=2, **options
    )
    return SentencePieceTokenizer((folder / "t.model").read_bytes())


OURS = {
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "add_dummy_prefix": False,
}
TOKENIZERS = {
    "byte": lambda folder: ByteTokenizer(),
    "char": lambda folder: CharTokenizer(PROSE),
    "bpe": lambda folder: sentencepiece_of(folder, model_type="bpe", **OURS),
    "unigram": lambda folder: sentencepiece_of(folder, model_type="unigram", **OURS),
    "normalising": lambda folder: sentencepiece_of(folder, model_type="bpe", character_coverage=1.0),
}


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_an_exported_tokenizer_gives_the_same_ids(tmp_path, kind):
    ours, text = TOKENIZERS[kind](tmp_path), "The  \u201cobject\u201d is\n  called with arguments, if it has any."
    as_transformers_tokenizer(ours).save_pretrained(tmp_path / "out")
    theirs, ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "out"), ours.encode(text).tolist()
    assert (theirs(text)["input_ids"], theirs.decode(ids), theirs.eos_token_id) == (ids, ours.decode(ids), ours.eod)


def test_what_cannot_be_imported_is_named(tmp_path):
    transformers.GPT2Config(**SIZES).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"has no model\.safetensors"):
        megatrain.load_model(tmp_path)
    saved(CONFIGS["gpt2"](), tmp_path)
    first = min(tmp_path.glob("*.safetensors"))
    first.write_bytes(first.read_bytes()[:-9])
    with pytest.raises(InputError, match=f"{first.name} is damaged"):
        megatrain.load_model(tmp_path)
    first.unlink()
    with pytest.raises(InputError, match=f"lacks {first.name}, which its index names"):
        megatrain.load_model(tmp_path)


def test_export_refuses_a_folder_in_use_and_an_overflow_and_leaves_nothing(corpus, tmp_path, capsys):
    train(corpus, save=tmp_path / "run", train_iters=1, init_method_std=1e5, lr=0)
    for output, message in [("out", "too large for fp16"), ("run", "not an empty folder")]:
        assert main(["export", *flags(load=tmp_path / "run", output=tmp_path / output, dtype="fp16")]) == 2
        assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


OTHERS = {
    "gpt_neox": lambda: transformers.GPTNeoXConfig(**SIZES, intermediate_size=8),
    "relu": lambda: transformers.GPT2Config(
        **SIZES, activation_function="relu", resid_pdrop=0, embd_pdrop=0, attn_pdrop=0
    ),
    "bloom": lambda: transformers.BloomConfig(vocab_size=257, hidden_size=16, n_layer=1, n_head=2),
}


def saved_with_tokenizer(config, folder):
    as_transformers_tokenizer(ByteTokenizer()).save_pretrained(folder)
    return saved(config, folder)


@pytest.mark.parametrize("kind", OTHERS)
def test_any_other_causal_model_trains_as_it_is_resumes_and_exports(kind, corpus, tmp_path, pair):
    original = saved_with_tokenizer(OTHERS[kind](), tmp_path / "in")
    assert type(megatrain.load_model(tmp_path / "in")) is type(original)
    torch.testing.assert_close(megatrain.load_model(tmp_path / "in")(TOKENS).logits, original(TOKENS).logits)
    run = {"train_data": corpus, "seq_length": 32, "epochs": None, "train_iters": 4}
    whole = finetune(load_pretrained=tmp_path / "in", **run)
    first = pair(finetune, "zero3", load_pretrained=tmp_path / "in", save=tmp_path / "run", exit_interval=2, **run)
    assert first + finetune("zero2", save=tmp_path / "run", **run) == pytest.approx(whole, abs=1e-4)

    model = exported(tmp_path / "run", tmp_path / "out")
    torch.testing.assert_close(model(TOKENS).logits, megatrain.load_model(tmp_path / "run")(TOKENS).logits)
    theirs = model.generate(torch.tensor([list(b"a cat")]), max_new_tokens=6, do_sample=False)[0].tolist()
    ours = command("generate", load=tmp_path / "run", prompt="a cat", max_new_tokens=6, temperature=0)
    assert ours["text"] == "a cat" + as_transformers_tokenizer(ByteTokenizer()).decode(theirs)[5:]
    with pytest.raises(InputError, match="num_layers 3 is for the built-in model"):
        finetune(load_pretrained=tmp_path / "in", num_layers=3, **run)


@pytest.mark.parametrize("config", [CONFIGS["gpt2"], CONFIGS["qwen2"], OTHERS["gpt_neox"]])
def test_an_exported_classifier_predicts_the_same_from_padded_text(config, files, tmp_path):
    saved_with_tokenizer(config(), tmp_path / "in")
    if config is CONFIGS["qwen2"]:  # AutoTokenizer reads any tokenizer of a Qwen2 as byte-level BPE
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        vocabulary = {piece: id for id, piece in enumerate([*alphabet, "<|endoftext|>"])}
        transformers.Qwen2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(tmp_path / "in")
    finetune(task="classify", load_pretrained=tmp_path / "in", lr=1e-4, lora_rank=2, save=tmp_path / "run", **files)
    evaluate(load=tmp_path / "run", data=files["test_data"], predictions=tmp_path / "ours.jsonl")
    command("export", load=tmp_path / "run", output=tmp_path / "out")
    texts = [line.split("\t")[0].strip() for line in files["test_data"].read_text().splitlines()[1:]]
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path / "out")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "out")
    probabilities, best = model(**tokenizer(texts, padding=True, return_tensors="pt")).logits.softmax(-1).max(-1)
    ours = [json.loads(line) for line in (tmp_path / "ours.jsonl").read_text().splitlines()]
    assert [row["prediction"] for row in ours] == [model.config.id2label[number] for number in best.tolist()]
    assert [row["probability"] for row in ours] == pytest.approx(probabilities.tolist(), abs=1e-4)


def test_an_exported_chat_model_stops_at_its_templates_end_of_turn(tmp_path):
    saved(CONFIGS["llama"](), tmp_path / "in")
    tokenizer = as_transformers_tokenizer(ByteTokenizer())
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}#\n{% endfor %}"
    tokenizer.save_pretrained(tmp_path / "in")
    assert exported(tmp_path / "in", tmp_path / "out").generation_config.eos_token_id == [256, ord("#")]
