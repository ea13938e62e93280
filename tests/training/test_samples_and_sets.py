"""Samples, the learning curve, and several validation sets."""

import wave

import numpy as np
import PIL.Image
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import megatrain
from megatrain import Audio, Image, InputError
from tests.convert.test_huggingface import TOKENS, exported
from tests.helpers import evaluate, finetune, records, train, write_documents


def draw(model, context):
    noise = torch.rand(5, 3, 4, 6)
    return {"../a grid": Image(noise), "tone": Audio(torch.tensor([0.0, 0.5, -2.0]), 8000), "words": "<b>*x*</b>"}


def test_samples_have_fixed_noise_go_to_files_and_tensorboard_and_leave_training_alone(corpus, tmp_path, pair):
    run = {"hidden_dropout": 0.1, "train_iters": 5}
    curve = pair(train, corpus, "zero3", samples=draw, sample_prompts=["the "], sample_interval=3, save=tmp_path, **run)
    assert curve.steps == pair(train, corpus, "zero3", **run).steps
    folder = tmp_path / "samples"
    first, last = (np.asarray(PIL.Image.open(folder / f"_a_grid-{number:07d}.png")) for number in (3, 5))
    assert first.shape == (2 * 6, 3 * 8, 3)
    assert (first == last).all()
    with wave.open(str(folder / "tone-0000003.wav")) as audio:
        assert (audio.getframerate(), np.frombuffer(audio.readframes(9), "<i2").tolist()) == (8000, [0, 16384, -32767])
    assert (folder / "prompt0-0000005.txt").read_text().startswith("the ")
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert (len(board.Images("samples/../a grid")), len(board.Audio("samples/tone"))) == (2, 2)
    assert board.Tensors("samples/words/text_summary")[0].tensor_proto.string_val == [b"    <b>*x*</b>"]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"samples": lambda *_: {"x": torch.zeros(3)}}, "the sample x is a Tensor"),
        ({"samples": lambda *_: {"x": Image(torch.zeros(5, 4, 4))}}, r"has shape \[5, 4, 4\]"),
        ({"sample_interval": 2}, "has nothing to sample"),
        ({"valid-data": ["a/dev.txt", "b/dev.txt"]}, "two sets named dev"),
    ],
)
def test_mistakes_are_named(corpus, keywords, message):
    with pytest.raises(InputError, match=message):
        train(corpus, train_iters=1, **keywords)


def test_an_export_holds_the_average_that_was_validated(corpus, tmp_path):
    run = tmp_path / "run"
    train(corpus, save=run, ema_decay=0.9)
    averaged, raw = (megatrain.load_model(run, ema=ema)(TOKENS) for ema in (True, False))
    torch.testing.assert_close(exported(run, tmp_path / "out")(TOKENS).logits, averaged, atol=1e-5, rtol=0)
    assert (averaged - raw).abs().max() > 0.1


def test_pretraining_reports_further_files_by_name(corpus, tmp_path):
    other = write_documents(tmp_path / "pets.jsonl", ["the cat sat on the dog"] * 3)
    train(corpus, save=tmp_path / "run", train_iters=2, valid_data=other)
    (entry,) = records(tmp_path / "run", "validation")
    assert entry["loss"] == entry["validation/loss"] != entry["pets/loss"]
    assert entry["pets/loss"] == pytest.approx(evaluate(load=tmp_path / "run", data=other, task="lm")["loss"], abs=1e-5)


def test_finetuning_scores_each_set_selects_by_any_and_draws_its_curve(base, files, tmp_path):
    sets = {"dev": files["valid_data"], "far": files["test_data"]}
    run = {
        "task": "classify",
        "load_pretrained": base,
        "train_data": files["train_data"],
        "epochs": 2,
        "save": tmp_path,
    }
    finetune(valid_data=sets, validation_metric="far/loss", **run)
    scores = [entry["scores"] for entry in records(tmp_path, "epoch")]
    assert all(each["accuracy"] == each["dev/accuracy"] for each in scores)
    best = min(each["far/loss"] for each in scores)
    assert evaluate(load=tmp_path, data=sets["far"])["loss"] == pytest.approx(best, abs=1e-5)
    colours = {colour for _, colour in PIL.Image.open(tmp_path / "learning_curve.png").convert("RGB").getcolors(2**24)}
    assert {(0x00, 0x72, 0xB2), (0xD5, 0x5E, 0x00)} <= colours


def test_datasets_of_ones_own_are_reported_by_name():
    model, sets = torch.nn.Linear(1, 1), {"near": [torch.ones(1)], "far": [torch.full((1,), 9.0)] * 3}
    run = {"forward_step": lambda model, batch: model(batch).mean(), "train_data": sets["near"], "train_iters": 1}
    scores = megatrain.pretrain(model=model, valid_data=sets, precision="fp32", **run).best_scores
    near, far = (model(sets[name][0]).item() for name in sets)
    assert scores == pytest.approx({"loss": near, "near/loss": near, "far/loss": far}, abs=1e-5)
