"""Adapters out to `peft`, and in from it."""

import json

import peft
import pytest
import torch
import transformers

import megatrain
from megatrain import InputError
from megatrain.commands.main import main
from tests.chat_styles import saved_model
from tests.helpers import command, finetune, flags
from tests.tasks.test_encoders import saved_encoder, saved_t5

TOKENS = torch.randint(5, 13, (2, 9), generator=torch.Generator().manual_seed(0))
KINDS = ["gpt2", "llama", "qwen3", "gpt_neox"]  # the last trains as its own class


def logits_of(model):
    output = model(TOKENS, **{"decoder_input_ids": TOKENS} if hasattr(model, "decoder") else {})
    return getattr(output, "logits", output)


def trained(source, run, data, **more):
    finetune(
        **{"load_pretrained": source, "train_data": data, "save": run, "lora_rank": 2, "train_iters": 2}
        | more
        | {"epochs": None}
    )


def assert_peft_agrees(run, base):
    folder = run.with_name("adapter")
    command("export", load=run, output=folder, adapter=True)
    before, expected = logits_of(base), logits_of(megatrain.load_model(run))
    assert (before - expected).abs().max() > 0.01
    torch.testing.assert_close(logits_of(peft.PeftModel.from_pretrained(base, folder)), expected, atol=1e-4, rtol=0)
    return folder


@pytest.mark.filterwarnings("error::UserWarning:peft")
@pytest.mark.parametrize(
    ("kind", "more"),
    [
        *((kind, {}) for kind in KINDS),
        ("qwen3", {"lora_targets": "blocks.1.*.qkv", "unfreeze": "*_norm", "lora_alpha": 3}),
    ],
)
def test_peft_loads_an_export_and_so_does_megatrain(kind, more, corpus, tmp_path):
    base, _ = saved_model(tmp_path / "base", kind)
    trained(tmp_path / "base", tmp_path / "run", corpus, seq_length=8, **more)
    folder = assert_peft_agrees(tmp_path / "run", base)
    assert json.loads((folder / "adapter_config.json").read_text())["base_model_name_or_path"] == str(tmp_path / "base")
    torch.testing.assert_close(*(logits_of(megatrain.load_model(each)) for each in (folder, tmp_path / "run")))


def test_so_it_does_for_an_encoder_with_its_head_and_for_t5(files, tmp_path):
    saved_encoder(tmp_path / "bert", "distilbert")
    trained(tmp_path / "bert", tmp_path / "a/run", files["train_data"], task="classify")
    assert_peft_agrees(
        tmp_path / "a/run", transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "bert")
    )
    base, _ = saved_t5(tmp_path / "t5")
    trained(
        tmp_path / "t5", tmp_path / "b/run", files["train_data"], task="sft", text_columns="text", label_column="text"
    )
    assert_peft_agrees(tmp_path / "b/run", base)


def trained_by_peft(folder, kind="llama", tied=False, **options):
    base, _ = saved_model(folder / "base", kind, tie_word_embeddings=tied)
    config = peft.LoraConfig(**{"r": 3, "lora_alpha": 5, "fan_in_fan_out": kind == "gpt2"} | options)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(folder / "base"), config)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    for _ in range(2):
        model(TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
    model.eval().save_pretrained(folder / "theirs")
    return base, model


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("kind", "tied", "options"),
    [
        *((kind, kind == "gpt2", {"target_modules": "all-linear"}) for kind in KINDS),
        (
            "llama",
            False,
            {"use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"0.self_attn.v_proj": 9}},
        ),
        ("llama", True, {"target_modules": ["k_proj"], "modules_to_save": ["embed_tokens", "norm"]}),
        ("llama", True, {"target_modules": ["k_proj", "lm_head"]}),
    ],
)
def test_an_adapter_that_peft_trained_loads(kind, tied, options, tmp_path):
    _, theirs = trained_by_peft(tmp_path, kind, tied, **options)
    torch.testing.assert_close(
        logits_of(megatrain.load_model(tmp_path / "theirs")), logits_of(theirs), atol=1e-4, rtol=0
    )


def test_updates_on_top_of_updates_become_one_adapter_for_the_original(corpus, tmp_path):
    base, _ = trained_by_peft(tmp_path)
    trained(tmp_path / "theirs", tmp_path / "first", corpus, seq_length=8, lora_targets="*.out")
    trained(tmp_path / "first", tmp_path / "second", corpus, seq_length=8, lora_alpha=1)
    assert json.loads((assert_peft_agrees(tmp_path / "second", base) / "adapter_config.json").read_text())["r"] == 7


def test_what_an_adapter_can_not_say_is_refused(base, tmp_path, capsys):
    assert main(["export", *flags(load=base, output=tmp_path / "out", adapter=True)]) == 2
    assert "is no LoRA of a pretrained model" in capsys.readouterr().err
    trained_by_peft(tmp_path, alora_invocation_tokens=[5], task_type="CAUSAL_LM")
    with pytest.raises(InputError, match=r"peft can't merge .*aLoRA"):
        megatrain.load_model(tmp_path / "theirs")
    trained_by_peft(tmp_path)
    saved_model(tmp_path / "base", hidden_size=8)
    with pytest.raises(
        InputError, match=r"size mismatch for .*layers.0.self_attn.q_proj.* the base that it was trained on"
    ):
        megatrain.load_model(tmp_path / "theirs")
