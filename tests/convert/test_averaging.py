"""`megatrain average`."""

import json

import pytest
import torch

import megatrain
from megatrain.commands.main import main
from tests.convert.test_huggingface import TOKENS, exported
from tests.helpers import command, contents, finetune, train


@pytest.fixture(scope="module")
def run(corpus, tmp_path_factory):
    train(corpus, save=(run := tmp_path_factory.mktemp("run")), save_interval=2, train_iters=6, eval_iters=0)
    return run


def weights_of(path):
    return megatrain.load_model(path).state_dict()


def test_the_last_checkpoints_are_weighted_and_the_result_is_taken_wherever_weights_are(corpus, run, tmp_path):
    before = contents(run)
    made = command("average", run, "--weights", 1, 3, last=2, output=tmp_path / "mean")
    assert contents(run) == before
    older, newer = (weights_of(run / f"global_step{step}") for step in (4, 6))
    torch.testing.assert_close(
        weights_of(tmp_path / "mean"), {name: (older[name] + 3 * newer[name]) / 4 for name in older}
    )
    recorded = json.loads((tmp_path / "mean/manifest.json").read_text())
    assert recorded["run"]["copy_of"]["average_of"] == made["sources"]
    assert [(each["location"][-5:], each["weight"]) for each in made["sources"]] == [("step4", 0.25), ("step6", 0.75)]
    assert list(recorded["aliases"]) == ["weights/head.weight"]

    ours = megatrain.load_model(tmp_path / "mean")(TOKENS)
    torch.testing.assert_close(exported(tmp_path / "mean", tmp_path / "hf")(TOKENS).logits, ours, atol=1e-4, rtol=0)
    assert len(command("average", tmp_path / "hf", tmp_path / "mean", output=tmp_path / "soup")["sources"]) == 2
    command("average", tmp_path / "mean", tmp_path / "hf", output=tmp_path / "again")
    torch.testing.assert_close(megatrain.load_model(tmp_path / "again")(TOKENS), ours, atol=1e-4, rtol=0)
    assert finetune(load_pretrained=tmp_path / "mean", train_data=corpus, lora_rank=2, save=tmp_path / "tuned")


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"num_attention_heads": 2}, "--num-attention-heads is 3 in the first, and 2 in the second"),
        ({"tokenizer": "byte"}, "--vocab-size is 15 in the first"),
        ({"max_position_embeddings": 20}, "embedding.positions.weight has shape [15, 18] in the first"),
    ],
)
def test_models_that_differ_are_refused_by_the_difference(corpus, run, tmp_path, capsys, other, message):
    train(corpus, save=tmp_path / "other", train_iters=1, **other)
    assert main(["average", str(run), str(tmp_path / "other"), "--output", str(tmp_path / "mean")]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "mean").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--last 4 --output {out}", "has 3 checkpoints"),
        ("--output {out}", "two checkpoints or more"),
        ("--last 2 --weights 1 --output {out}", "a number for each of the 2"),
        ("--last 2 --output {run}/global_step8", "would be taken for a part of"),
        ("--last 2 --output {run}", "is not an empty folder"),
    ],
)
def test_bad_requests_are_refused(run, tmp_path, capsys, words, message):
    assert main(["average", str(run), *words.format(out=tmp_path / "mean", run=run).split()]) == 2
    assert message in capsys.readouterr().err
