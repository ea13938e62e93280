"""Freezing, LoRA, and the checkpoints that hold only what changed."""

import shutil

import pytest
import torch
import torch.nn.functional as F

import megatrain
from megatrain import InputError
from megatrain.config.settings import FreezingSettings
from megatrain.models.lora import InitialUpdates, Update
from tests.convert.test_huggingface import OTHERS, TOKENS, exported, saved_with_tokenizer
from tests.helpers import evaluate, finetune, records, stored_tensors, train
from tests.reference import plain_loop


@pytest.mark.parametrize("way", [{"lora_rank": 3}, {"freeze": ["embedding", "blocks.0"], "unfreeze": "*_norm"}])
def test_the_curve_survives_any_layout_and_a_resume_and_only_changes_are_stored(way, base, files, pair, tmp_path):
    run = {"task": "classify", "epochs": 2, "drop_unknown_characters": True, **files}  # so the embedding does not grow
    whole = finetune(load_pretrained=base, **run, **way)
    first = pair(finetune, "zero3", load_pretrained=base, save=tmp_path, exit_interval=5, **run, **way)
    assert first + pair(finetune, "zero2", save=tmp_path, **run) == pytest.approx(whole, abs=2e-5)

    stored, original = stored_tensors(tmp_path / "best"), stored_tensors(base / "best")
    assert not {"weights/embedding.tokens.weight", "weights/blocks.0.attention.qkv.weight"} & stored.keys()
    assert "weights/score.weight" in stored
    assert ("weights/blocks.0.attention_norm.weight" in stored) == ("unfreeze" in way)
    loaded = megatrain.load_model(tmp_path)
    assert torch.equal(loaded.embedding.tokens.weight, original["weights/embedding.tokens.weight"])
    test = records(tmp_path, "test")[-1]["loss"]
    assert evaluate(load=tmp_path, data=files["test_data"])["loss"] == pytest.approx(test, abs=1e-5)
    with pytest.raises(InputError, match=r"a resume can't change what trains: --lora-rank was \d, and is now 5"):
        finetune(save=tmp_path, lora_rank=5, **run)


def test_lora_on_a_users_model_is_the_textbook_update_and_comes_back_merged():
    torch.manual_seed(0)
    x, model = torch.randn(8, 5), torch.nn.Sequential(torch.nn.Linear(5, 4))
    weight, bias = (parameter.detach().clone() for parameter in model.parameters())
    holder = torch.nn.ModuleDict(
        {"0": torch.nn.ModuleDict({"lora": Update((4, 5), False, FreezingSettings(lora_rank=2))})}
    )
    right = InitialUpdates(holder, {"0.lora.right": (2, 5)}, 1234).read("weights/0.lora.right", 0, 10).view(2, 5)
    left, right = torch.zeros(4, 2, requires_grad=True), right.requires_grad_()
    expected, _ = plain_loop(
        [left, right],
        lambda batch: F.linear(batch, weight + 1.5 * left @ right, bias).square().mean(),
        [x] * 4,
        [0.01] * 4,
    )
    run = {"train_data": list(x), "epochs": 4, "lr_decay_style": "constant", "lora_rank": 2, "lora_alpha": 3}
    losses = finetune("zero3", model=model, forward_step=lambda model, batch: model(batch).square().mean(), **run)
    assert losses == pytest.approx(expected, abs=1e-6)
    assert [(name, p.requires_grad) for name, p in model.named_parameters()] == [("0.weight", True), ("0.bias", True)]
    torch.testing.assert_close(model(x), F.linear(x, weight + 1.5 * left @ right, bias))


@pytest.mark.parametrize("foreign", [False, True])
def test_export_merges_and_a_base_that_moved_or_changed_is_noticed(foreign, corpus, tmp_path):
    home = tmp_path / "home"
    if foreign:
        saved_with_tokenizer(OTHERS["relu"](), home / "base")
    else:
        train(corpus, save=home / "base", train_iters=1)
    texts = {"train_data": corpus, "valid_data": corpus, "seq_length": 15}
    trained = finetune(load_pretrained=home / "base", lora_rank=2, save=home / "run", **texts)[-1]
    home = home.rename(tmp_path / "moved")
    model = exported(home / "run", tmp_path / "out")
    assert evaluate(load=tmp_path / "out", data=corpus, task="lm", seq_length=15)["loss"] == pytest.approx(
        trained, abs=1e-4
    )
    assert not torch.allclose(model(TOKENS).logits, exported(home / "base", tmp_path / "plain")(TOKENS).logits)

    shutil.rmtree(home / "base")
    assert torch.equal(exported(home / "run", tmp_path / "again")(TOKENS).logits, model(TOKENS).logits)
    shutil.rmtree(home / "run/base_weights")
    with pytest.raises(
        InputError, match=r"needs its frozen weights: its run has no base_weights, and .*base.* is gone"
    ):
        megatrain.load_model(home / "run")
    if not foreign:
        train(corpus, save=home / "base", train_iters=1, seed=2)
        with pytest.raises(InputError, match="now holds other weights"):
            megatrain.load_model(home / "run")


def test_a_frozen_base_stays_exact_in_low_precision(base, corpus, tmp_path):
    finetune("zero3", load_pretrained=base, train_data=corpus, precision="bf16", lora_rank=2, save=tmp_path)
    assert torch.equal(megatrain.load_model(tmp_path).head.weight, megatrain.load_model(base).head.weight)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"freeze": "*"}, "leaves nothing to train"),
        ({"freeze": "block"}, "--freeze block matches no tensor"),
        ({"lora_rank": 2, "lora_targets": "q_proj"}, "matches no linear layer; they have names such as blocks.0.att"),
        ({"lora_alpha": 2}, "needs LoRA"),
        ({"lora_rank": 2, "load_pretrained": None}, "give one with --load-pretrained"),
    ],
)
def test_what_would_not_train_is_refused(keywords, message, base, corpus):
    with pytest.raises(InputError, match=message):
        finetune(**{"load_pretrained": base, "train_data": corpus} | keywords)


def test_a_loaded_built_in_model_comes_back_with_its_own_modules(base):
    model, tokens = megatrain.load_model(base), torch.arange(24).view(4, 6) % 5
    modules, before = dict(model.named_modules()), model(tokens)
    run = {"train_data": list(tokens), "epochs": 3, "lora_rank": 2, "recompute_granularity": "full"}
    finetune("zero3", model=model, forward_step=lambda model, batch: model(batch, batch), **run)
    assert dict(model.named_modules()) == modules
    assert not torch.equal(model(tokens), before)
