"""An import reads what `transformers` reads, and an exported tokenizer gives the ids of training."""

import json
import shutil
from fnmatch import fnmatch
from types import SimpleNamespace

import huggingface_hub
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

import megatrain
from megatrain import InputError
from megatrain.checkpoint.stored_model import Reading
from megatrain.commands.main import main
from megatrain.convert import loading
from megatrain.convert.exported_tokenizer import as_transformers_tokenizer
from megatrain.convert.importing import open_hugging_face
from megatrain.data.tokenizers.kinds import ByteTokenizer, CharTokenizer, HuggingFaceTokenizer
from tests.convert.test_huggingface import (
    CONFIGS,
    GROUPED,
    OURS,
    SIZES,
    TOKENIZERS,
    TOKENS,
    exported,
    saved,
    saved_with_tokenizer,
    sentencepiece_of,
)
from tests.data.test_text import PROSE
from tests.helpers import finetune, flags, train

KINDS = ["llama", "granite"]  # one that becomes the built-in model, and one that trains as it is


def config_of(kind, **changes):
    return transformers.AutoConfig.for_model(kind, **GROUPED | {"head_dim": 4} | changes)


def logits(model):
    output = model(TOKENS)
    return getattr(output, "logits", output)


def assert_loads_as(path, model):
    torch.testing.assert_close(logits(megatrain.load_model(path)), logits(model), atol=1e-4, rtol=0)


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def zeroed(folder):
    tensors = {name: tensor for path in folder.glob("model-*.safetensors") for name, tensor in load_file(path).items()}
    return {name: torch.zeros_like(tensor) for name, tensor in tensors.items()}


@pytest.mark.parametrize("kind", KINDS)
def test_the_files_are_those_that_transformers_reads(kind, tmp_path):
    model = saved(config_of(kind), tmp_path)
    zeros = zeroed(tmp_path)
    save_file(zeros, tmp_path / "model-99999-of-99999.safetensors")
    assert_loads_as(tmp_path, model)
    save_file(zeros, tmp_path / "model.safetensors")
    assert not logits(megatrain.load_model(tmp_path)).any()
    save_file(model.state_dict(), tmp_path / "chosen.safetensors")
    edit_config(tmp_path, transformers_weights="chosen.safetensors")
    assert_loads_as(tmp_path, model)


@pytest.mark.parametrize("kind", KINDS)
def test_an_own_output_layer_survives_training_and_export(kind, corpus, tmp_path):
    model = saved_with_tokenizer(config_of(kind), tmp_path / "in")
    edit_config(tmp_path / "in", tie_word_embeddings=True)
    assert_loads_as(tmp_path / "in", model)
    finetune(load_pretrained=tmp_path / "in", train_data=corpus, lr=0, save=tmp_path / "run")
    assert_loads_as(tmp_path / "run", exported(tmp_path / "run", tmp_path / "out"))
    assert_loads_as(tmp_path / "out", model)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("left_out", ["", "model.embed_tokens.weight"])
def test_a_tied_pair_stays_tied_under_either_name_or_both(kind, left_out, tmp_path):
    model = saved(config_of(kind, tie_word_embeddings=True), tmp_path)
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items() if name != left_out}
    save_file(tensors, tmp_path / "model.safetensors")
    assert_loads_as(tmp_path, model)
    assert sum(each.numel() for each in megatrain.load_model(tmp_path).parameters()) == model.num_parameters()


@pytest.mark.parametrize("kind", KINDS)
def test_no_tensor_of_the_models_layers_is_dropped(kind, tmp_path):
    model = saved(config_of(kind), tmp_path)
    harmless = {"score.weight": torch.ones(2, 16), "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(2)}
    save_file(model.state_dict() | harmless, tmp_path / "model.safetensors")
    assert_loads_as(tmp_path, model)
    for name in ["lm_head.bias", "model.layers.0.mlp.up_proj.bias", "model.layers.2.input_layernorm.weight"]:
        save_file(model.state_dict() | {name: torch.ones(16)}, tmp_path / "model.safetensors")
        with pytest.raises(InputError, match=f"holds {name}, for which its config.json has no place"):
            megatrain.load_model(tmp_path)


def test_an_adapter_is_not_passed_over(tmp_path):
    saved(config_of("llama"), tmp_path)
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(InputError, match="PEFT adapter"):
        megatrain.load_model(tmp_path)


@pytest.mark.parametrize(
    "config",
    [
        lambda: transformers.GPT2Config(**SIZES, embd_pdrop=0.3),
        lambda: config_of("llama", partial_rotary_factor=0.5),
        lambda: config_of("mistral", layer_types=["sliding_attention", "full_attention"], sliding_window=3),
    ],
)
def test_a_model_with_a_field_that_the_built_in_one_lacks_is_taken_as_it_is(config, tmp_path):
    saved(config(), tmp_path)
    assert open_hugging_face(str(tmp_path), "--load").is_unconverted


def test_a_run_over_a_base_that_was_read_as_its_config_says_still_opens(corpus, tmp_path, monkeypatch):
    saved_with_tokenizer(config_of("llama"), tmp_path / "in")
    edit_config(tmp_path / "in", tie_word_embeddings=True)
    with monkeypatch.context() as patch:
        patch.setattr(
            loading,
            "open_hugging_face",
            lambda name, flag, *_: open_hugging_face(name, flag, None, Reading(is_strict=False)),
        )
        finetune(load_pretrained=tmp_path / "in", train_data=corpus, lora_rank=2, save=tmp_path / "run")
        expected = megatrain.load_model(tmp_path / "run")
    assert_loads_as(tmp_path / "run", expected)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A repository with a folder for each commit, from which the hub's client copies into a cache."""
    hub = SimpleNamespace(main="first", commits=tmp_path / "commits", cache=tmp_path / "cache")

    def download(name, revision=None, allow_patterns=()):
        commit = revision or hub.main
        (hub.cache / commit).mkdir(parents=True, exist_ok=True)
        for path in (hub.commits / commit).iterdir():
            if any(fnmatch(path.name, pattern) for pattern in allow_patterns):
                shutil.copy(path, hub.cache / commit)
        return hub.cache / commit

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda name, file, revision: download(name, revision, [file]) / file
    )
    monkeypatch.setattr("megatrain.convert.imported.open_tokenizer", lambda *_: ByteTokenizer())
    return hub


def test_a_base_on_the_hub_is_pinned_to_its_commit(hub, corpus, tmp_path):
    model = saved(config_of("llama"), hub.commits / "first")
    save_file(zeroed(hub.commits / "first"), hub.commits / "first/model-stale.safetensors")
    run = {"load_pretrained": "someone/model", "train_data": corpus, "lora_rank": 2, "lr": 0, "save": tmp_path / "run"}
    finetune(**run)
    assert not (hub.cache / "first/model-stale.safetensors").exists()
    shutil.rmtree(tmp_path / "run/base_weights")

    saved(config_of("llama", num_hidden_layers=1), hub.commits / "second")
    hub.main = "second"
    shutil.rmtree(hub.cache)
    assert finetune(epochs=2, **run)
    assert_loads_as(tmp_path / "run", model)


def byte_level(folder):
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator([PROSE, "12345 " * 99], 400, special_tokens=["<|endoftext|>"], show_progress=False)
    backend.save_model(str(folder))
    plain = tokenizers.ByteLevelBPETokenizer(str(folder / "vocab.json"), str(folder / "merges.txt"))
    return HuggingFaceTokenizer(tokenizers.Tokenizer.from_str(plain.to_str()), 0)


SYMBOLS = {"user_defined_symbols": ["<sep>", "a+b"], "byte_fallback": True}
MORE_TOKENIZERS = TOKENIZERS | {
    "char": lambda folder: CharTokenizer(PROSE + "".join(TEXTS)),
    "gpt2": byte_level,
    "bpe with symbols": lambda folder: sentencepiece_of(folder, model_type="bpe", **SYMBOLS),
    "unigram with symbols": lambda folder: sentencepiece_of(folder, model_type="unigram", **SYMBOLS),
    "trimming": lambda folder: sentencepiece_of(folder, model_type="bpe", **OURS | {"remove_extra_whitespaces": True}),
}
TEXTS = [
    "\n the 12345 objects\n",
    " cafe\u0301  a+b ",
    "one<sep>two <sep> three",
    "an end<|endoftext|> </s> <unk> <0x41>",
]


@pytest.mark.parametrize("kind", MORE_TOKENIZERS)
def test_an_exported_tokenizer_gives_the_same_ids_for_awkward_text(kind, tmp_path):
    ours = MORE_TOKENIZERS[kind](tmp_path)
    as_transformers_tokenizer(ours).save_pretrained(tmp_path / "out")
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert [theirs.encode(text) for text in TEXTS] == [ours.encode(text).tolist() for text in TEXTS]
    if kind == "char":
        with pytest.raises(Exception, match="unknown character"):
            theirs.encode("\u4e2d")


@pytest.mark.parametrize(
    "family",
    [
        {"model": "gpt"},
        {"window_size": 4},
        {"add_qkv_bias": True},
        {"num_experts": 2, "topk": 2},
        {"num_experts": 2, "add_qkv_bias": True},
        {"model": "deepseek", "num_experts": 2},
    ],
)
def test_every_family_exports_with_the_ids_and_logits_of_training(family, corpus, tmp_path):
    run = {"model": "llama", "tokenizer": "byte", "train_iters": 2, "config": None, "engine": "ddp"} | family
    train(corpus, save=tmp_path / "run", hidden_size=24, ffn_hidden_size=32, **run)
    assert_loads_as(tmp_path / "run", exported(tmp_path / "run", tmp_path / "out"))
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert [theirs.encode(text) for text in TEXTS] == [list(text.encode()) for text in TEXTS]


def test_a_qwen2_with_qwens_own_tokenizer_stays_one(tmp_path):
    byte_level(tmp_path)
    transformers.Qwen2Tokenizer.from_pretrained(tmp_path).save_pretrained(tmp_path / "in")
    saved(CONFIGS["qwen2"](), tmp_path / "in")
    assert exported(tmp_path / "in", tmp_path / "out").config.model_type == "qwen2"


def test_a_model_whose_tokenizer_transformers_would_change_is_not_exported(tmp_path, capsys):
    saved(config_of("qwen2", hidden_act="gelu"), tmp_path / "in")
    assert main(["export", *flags(load=tmp_path / "in", tokenizer="byte", output=tmp_path / "out")]) == 2
    assert "other ids" in capsys.readouterr().err
