"""The audio recipes and `megatrain synthesize`."""

import shutil

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatrain import InputError, load_model
from megatrain.commands.main import main
from megatrain.config.options import options_of
from megatrain.recipes.loading import load_recipe
from megatrain.recipes.registry import RECIPES
from megatrain.recipes.voice_conversion.config import VoiceConversionSettings
from megatrain.recipes.voice_conversion.model import Generator
from tests.comparing import assert_close
from tests.helpers import command, records, stored_tensors
from tests.recipes.test_clips import tone
from tests.recipes.test_recipes import recipe

RUN = {"split": "8,2", "global_batch_size": 4, "micro_batch_size": 2, "epochs": 2, "log_interval": 1}
RUN |= {"eval_epoch": 1, "precision": "fp32"}
TINY = {
    "vqvae": {"channels": 4, "depth": 1, "codebook_size": 16, "code_size": 4, "clip_seconds": 0.2},
    "prior": {"num_layers": 1, "hidden_size": 8, "num_attention_heads": 2, "seq_length": 16},
    "tacotron": {"channels": 8, "mel_bands": 8},
    "voice-conversion": {"channels": 4, "num_layers": 2, "discriminator_channels": 1, "clip_seconds": 0.2},
}


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    folder, chance = tmp_path_factory.mktemp("clips"), np.random.default_rng(0)
    for digit in range(5):
        for speaker, pitch in [("low", 150), ("high", 260)]:
            waveform = tone(pitch * (digit + 1), seconds=chance.uniform(0.15, 0.3))
            soundfile.write(folder / f"{digit}_{speaker}_0.wav", waveform + chance.normal(0, 0.02, len(waveform)), 8000)
    return folder


@pytest.fixture(scope="module")
def vqvae(clips, tmp_path_factory):
    run = tmp_path_factory.mktemp("vqvae")
    assert recipe("vqvae", data_path=clips, save=run, **RUN, **TINY["vqvae"]) == 0
    return run


@pytest.fixture
def settings(clips, vqvae):
    return lambda name: {"data_path": clips, **RUN, **TINY[name], **({"vqvae": vqvae} if name == "prior" else {})}


def synthesized(run, *words, **keywords):
    command("synthesize", *words, load=run, output=run / "made.wav", overwrite=True, **keywords)
    return soundfile.read(run / "made.wav")[0]


@pytest.mark.parametrize(
    "name", [name if name in ("prior", "tacotron") else pytest.param(name, marks=pytest.mark.slow) for name in TINY]
)
def test_each_trains_tags_a_best_and_resumes_on_two_ranks(name, settings, clips, tmp_path, pair):
    run = settings(name) | {"zero_stage": 2}
    assert recipe(name, save=tmp_path / "one", **run) == 0
    assert pair(recipe, name, save=tmp_path / "unbroken", **run) == 0
    for _ in range(2):
        assert pair(recipe, name, save=tmp_path / "resumed", exit_interval=3, **run) == 0
    one, unbroken, resumed = (
        [entry["loss"] for entry in records(tmp_path / each, "train")] for each in ("one", "unbroken", "resumed")
    )
    assert len(resumed) == 4
    assert resumed == unbroken
    assert_close(resumed, one, 1e-3 * max(one))
    ours, theirs = (stored_tensors(tmp_path / each / "global_step4") for each in ("resumed", "unbroken"))
    assert all(torch.equal(ours[key], theirs[key]) for key in theirs)
    best = min(records(tmp_path / "resumed", "epoch"), key=lambda entry: entry["scores"]["loss"])
    assert (tmp_path / "resumed/best").resolve().name == f"best_step{best['iteration']}"
    assert list((tmp_path / "resumed/samples").glob("*.wav"))

    spoken, heard = {"text": "two", "speaker": "low", "seconds": 0.2}, {"input": clips / "1_low_0.wav"}
    made = synthesized(tmp_path / "resumed", **{"tacotron": spoken, "prior": spoken | heard}.get(name, heard))
    assert np.abs(made).max() > 0
    if name == "voice-conversion":
        assert synthesized(tmp_path / "resumed", chunk_ms=5, **heard) == pytest.approx(made, abs=1e-4)


@pytest.mark.parametrize(
    ("name", "words", "logged"),
    [
        ("vqvae", "--precision bf16 --zero-stage 3", "level1_usage"),
        ("prior", "--zero-stage 3", "lyrics"),
        ("tacotron", "--precision fp16 --initial-loss-scale 4 --mutual-information", "adaptive_factor"),
        ("tacotron", "--zero-stage 3", "alignment"),
        ("voice-conversion", "--discriminator hifigan --target-speaker low --split 4,1 --zero-stage 3", "features"),
        ("voice-conversion", "--precision bf16 --engine ddp", "mel"),
    ],
)
@pytest.mark.slow
def test_options_train(name, words, logged, settings, tmp_path):
    run = {key: value for key, value in settings(name).items() if f"--{key}" not in words}
    assert recipe(name, *words.split(), save=tmp_path, **run) == 0
    last = records(tmp_path, "train")[-1]
    assert any(key.endswith(logged) for key in [*last["losses"], *last.get("metrics", [])])
    assert not records(tmp_path, "skip")


@pytest.mark.slow
def test_a_lower_prior_samples_from_the_one_above(settings, tmp_path, capsys):
    for level in (0, 1):
        assert recipe("prior", level=level, save=tmp_path / str(level), **settings("prior")) == 0
    assert len(synthesized(tmp_path / "0", above=tmp_path / "1", seconds=0.1, text="one")) > 0
    assert main(["synthesize", "--load", str(tmp_path / "0"), "--output", str(tmp_path / "a.wav")]) == 2
    assert "--above" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", pytest.param("bf16", marks=pytest.mark.slow)])
def test_a_prior_outlives_its_vqvae(precision, settings, tmp_path):
    copy = shutil.copytree(settings("prior")["vqvae"], tmp_path / "vqvae", symlinks=True)
    own = settings("prior") | {"vqvae": copy, "precision": precision}
    assert recipe("prior", save=tmp_path / "whole", **own) == 0
    assert recipe("prior", save=tmp_path / "run", exit_interval=1, **own) == 0
    shutil.rmtree(copy)
    assert recipe("prior", save=tmp_path / "run", **own) == 0
    whole, resumed = (records(tmp_path / name, "train")[-1] for name in ("whole", "run"))
    assert (resumed["iteration"], resumed["loss"]) == (whole["iteration"], whole["loss"])


@pytest.mark.slow
def test_a_warm_prior_keeps_the_vqvae_that_it_trains_on(settings, tmp_path):
    assert recipe("vqvae", seed=1, save=tmp_path / "other", **settings("vqvae")) == 0
    assert recipe("prior", save=tmp_path / "first", **settings("prior")) == 0
    warm = {"vqvae": tmp_path / "other", "load_pretrained": tmp_path / "first"}
    assert recipe("prior", save=tmp_path / "warm", **settings("prior") | warm) == 0
    ours, theirs = load_model(tmp_path / "warm").vqvae, load_model(tmp_path / "other")
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.slow
def test_tacotron_follows_given_alignments_and_starts_warm(settings, clips, tmp_path):
    for clip in clips.iterdir():
        letters = len(["zero", "one", "two", "three", "four"][int(clip.name[0])])
        np.save(tmp_path / f"{clip.stem}.npy", np.tile(np.eye(letters)[0], (20, 1)))
    run = settings("tacotron") | {"lr": 0.03}
    assert recipe("tacotron", alignments=tmp_path, save=tmp_path / "first", **run | {"epochs": 5}) == 0
    errors = [entry["losses"]["alignment"] for entry in records(tmp_path / "first", "train")]
    assert errors[-1] < 0.9 * errors[0]
    warm = {"load_pretrained": tmp_path / "first", "ignore_layers": "embedding", "lr": 1e-9}
    assert recipe("tacotron", save=tmp_path / "warm", **run | warm) == 0
    first, second = (load_recipe(str(tmp_path / each), "--load", ["tacotron"])[1] for each in ("first", "warm"))
    pairs = zip(first.named_parameters(), second.parameters(), strict=True)
    assert [name for (name, ours), theirs in pairs if not torch.allclose(ours, theirs, atol=1e-5)] == [
        "embedding.weight"
    ]


@pytest.mark.parametrize(
    ("name", "least", "most"), [("vqvae", 2e6, 8e6), ("tacotron", 25e6, 32e6), ("voice-conversion", 50e6, 90e6)]
)
@pytest.mark.slow
def test_a_paper_preset_takes_a_step(name, least, most, clips, tmp_path):
    short = {} if name == "tacotron" else {"clip_seconds": 0.1}
    run = {"global_batch_size": 1, "train_iters": 1, "eval_iters": 0, "engine": "ddp", "log_interval": 1} | short
    assert recipe(name, preset="paper", data_path=clips, save=tmp_path, **run) == 0
    assert records(tmp_path, "train")[0]["grad_norm"] > 0
    assert least < sum(each.numel() for each in load_recipe(str(tmp_path), "--load", [name])[1].parameters()) < most


def test_the_paper_prior_is_built_on_the_meta_device(vqvae, clips):
    section = RECIPES["prior"].settings
    sizes = {name: each.paper for name, each in options_of(section).items() if each.paper is not None}
    parts = RECIPES["prior"].code().prepare(section(vqvae=str(vqvae), **sizes), str(clips), "9,1")
    with torch.device("meta"):
        assert sum(each.numel() for each in parts.model().parameters()) > 5e9


@given(st.lists(st.integers(0, 70), min_size=1, max_size=8).filter(sum))
def test_a_stream_in_any_chunks_equals_the_whole(lengths):
    torch.manual_seed(0)
    generator = Generator(VoiceConversionSettings(hop=8, channels=8, num_layers=3)).requires_grad_(False)
    waveform = torch.randn(sum(lengths))
    torch.testing.assert_close(generator(waveform[None])[0], waveform, atol=1e-4, rtol=0)
    generator.outward.weight.normal_(0, 0.1)
    streamed = torch.cat(list(generator.stream(waveform.split(lengths))))
    torch.testing.assert_close(streamed, generator(waveform[None])[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("flag", "cause"), [({"speech_weight": 2}, "--speech-model"), ({"align": True}, "no pairs")])
def test_a_conversion_flag_that_would_do_nothing_is_refused(flag, cause, clips):
    with pytest.raises(InputError, match=cause):
        RECIPES["voice-conversion"].code().prepare(VoiceConversionSettings(**flag), str(clips), "8,2")
