"""What an earlier release stored still opens. Add a folder to tests/stored for each new version; never change one."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import megatrain
from megatrain.checkpoint import manifest, run_folder
from megatrain.commands.main import main
from megatrain.config.settings import TextSettings
from megatrain.convert.families.own import family
from megatrain.data.text.corpus import TokenCache, source_of
from tests.helpers import ROOT, Recorder, command, contents, records

# How each run went on when it was not stopped. It was saved at iteration 4, the first two on 2 ranks.
CONTINUATIONS = {
    "v1": [2.393008, 2.431104, 2.425744, 2.404237],  # under ZeRO-2
    "v2": [2.395033, 2.433206, 2.427399, 2.407026],  # split by tensors, with experts and a moving average
    "v3": [2.421195, 2.405473, 2.422143, 2.39783],  # on a dataset that records its tokenizer
    "v3-two-ranks": [2.421195, 2.405473, 2.422143, 2.39783],  # whose pieces are listed with a count
    "v3-fp16-moments": [2.421195, 2.405473, 2.422141, 2.397829],  # which are scaled, and the second a root
    "v2-balanced-by-pass": [2.490216, 2.543289, 2.390615, 2.515444],  # a mixture, over each micro-batch
    "v3-latent-experts": [2.517797, 2.513492, 2.549134, 2.459049],  # with the experts' last load, and their bias
    "v3-bitwise": [2.421195, 2.405473, 2.422143, 2.39783],  # with its gradients' peaks, and digests
    "v4-stages": [2.428871, 2.398902, 2.40163, 2.412628],  # at its second length, and a corpus has left its blend
}


@pytest.mark.parametrize("version", CONTINUATIONS)
def test_a_stored_dataset_and_run_resume_and_generate(version, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored" / version, tmp_path / version, symlinks=True))
    assert main(["generate", "--load", "run", "--prompt", "2 4"]) == 0
    assert megatrain.load_model("run/global_step4").settings.hidden_size == 8
    recorder = Recorder()
    megatrain.pretrain(config="run.yaml", save="run", callbacks=[recorder])
    assert [step.loss for step in recorder.steps] == pytest.approx(CONTINUATIONS[version], abs=1e-5)


@pytest.mark.parametrize(
    ("name", "train", "losses"),
    [
        # Muon at a scale factor of 0.5, on documents with no start token.
        ("muon", megatrain.pretrain, [1.920202, 1.887223, 1.912628, 1.8661]),
        # LoRA for sft, on rows that were cut and had lost the characters that the tokenizer lacks.
        ("lora", megatrain.finetune, [2.367425, 2.371754, 2.372031, 2.371973]),
    ],
)
def test_a_run_with_earlier_defaults_keeps_them_through_its_resumes(name, train, losses, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored/v2-earlier-defaults", tmp_path / "runs", symlinks=True))
    recorder = Recorder()
    for stop in (6, None):
        train(config=f"{name}.yaml", save=name, exit_interval=stop, callbacks=[recorder])
    assert [step.loss for step in recorder.steps] == pytest.approx(losses, abs=2e-6)


def test_every_built_in_callback_finds_its_stored_state(tmp_path, monkeypatch):
    """The run was stopped at iteration 10, inside a log interval and one epoch after its best."""
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored/v2-callbacks", tmp_path / "runs", symlinks=True))

    def keys_at(iteration):
        return set(json.loads(Path(f"run/global_step{iteration}/manifest.json").read_text())["state"]["callbacks"])

    stored, recorder = keys_at(10), Recorder()
    result = megatrain.finetune(config="run.yaml", save="run", callbacks=[recorder])
    assert (len(stored), keys_at(24)) == (6, stored)
    assert (result.best_iteration, result.iteration) == (9, 24)
    assert [step.lr for step in recorder.steps] == pytest.approx([0.05] * 5 + [0.005] * 6 + [0.0005] * 3)
    logged = {entry["iteration"]: entry["loss"] for entry in records("run", "train")}
    assert [logged[12], logged[24]] == pytest.approx([0.238963, 0.055579], abs=1e-4)


@pytest.mark.parametrize("version", CONTINUATIONS)
def test_the_other_commands_open_a_stored_run(version):
    run = ROOT / "tests/stored" / version / "run"
    assert command("logs", run)["summary"]["iteration"] == 4
    assert main(["checkpoints", str(run)]) == 0


def test_each_format_version_has_a_stored_run():
    manifests, configs = (
        {json.loads(path.read_text())["format_version"] for path in ROOT.glob(f"tests/stored/*/run/{name}")}
        for name in ("global_step4/manifest.json", "config.json")
    )
    assert manifests == set(range(1, manifest.FORMAT_VERSION + 1))
    assert configs == set(range(1, run_folder.FORMAT_VERSION + 1))


@pytest.mark.parametrize("name", ["run/config.json", "run/global_step4/manifest.json", "counting_text_document.idx"])
def test_a_newer_format_is_refused_and_left_as_it_is(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored/v1", tmp_path / "v1", symlinks=True))
    content = (path := Path(name)).read_bytes()
    newer = content.replace(b'"format_version": 1', b'"format_version": 99')
    path.write_bytes(content[:9] + bytes([99]) + content[10:] if path.suffix == ".idx" else newer)
    before = contents("run")
    assert main(["pretrain", "--config", "run.yaml", "--save", "run"]) == 2
    assert "version 99" in capsys.readouterr().err
    assert before.items() <= contents("run").items()


def test_stored_shards_open(tmp_path):
    source = source_of(str(ROOT / "tests/stored/dataset-shards/words_text_document"))
    tokenizer = source.made_by(cache := TokenCache(str(tmp_path), TextSettings(), print))
    dataset = source.open(cache, tokenizer).dataset
    assert [tokenizer.decode(tokens.tolist()) for [tokens] in dataset.documents()] == ["one", "two", "three"]


@pytest.mark.parametrize("version", range(1, family.FORMAT_VERSION + 1))
def test_a_stored_export_opens(version):
    stored = megatrain.load_model(ROOT / f"tests/stored/export-{version}")(torch.arange(8)[None])
    torch.testing.assert_close(
        stored, megatrain.load_model(ROOT / "tests/stored/v3-latent-experts/run")(torch.arange(8)[None])
    )


@pytest.mark.parametrize(
    ("version", "copies", "losses"),
    [
        # LoRA with a teacher. Its base is the files of a model, and its fingerprints are spot checks.
        (
            "v3-sources",
            {"base_weights", "base_weights.copy", "teacher_weights"},
            [2.24619, 2.029394, 2.000731, 2.192167],
        ),
        # LoRA for dpo, with a copy of its base and a checksum of its reference scores.
        ("v4-sources", {"base_weights"}, [0.666502, 0.663719, 0.659564, 0.657838]),
    ],
)
def test_a_stored_run_goes_on_with_copies_of_its_sources(version, copies, losses, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored" / version, tmp_path / version))
    before, recorder = megatrain.load_model("run")(torch.arange(8)[None]), Recorder()
    megatrain.finetune(config="run.yaml", save="run", exit_interval=6, keep_last=3, callbacks=[recorder])
    assert {path.name for path in Path("run").glob("*_weights*")} == copies
    shutil.rmtree("teacher", ignore_errors=True)
    if "base_weights.copy" in copies:
        Path("run/base_weights/model.safetensors").write_bytes(b"rewritten through its hard link")
    megatrain.finetune(save="run", callbacks=[recorder])
    assert [step.loss for step in recorder.steps] == pytest.approx(losses, abs=1e-5)
    assert torch.equal(megatrain.load_model("run/global_step4")(torch.arange(8)[None]), before)


def test_a_stored_average_opens():
    average, source = (megatrain.load_model(ROOT / "tests/stored/v4-stages" / name) for name in ["average", "run"])
    tokens = torch.arange(8)[None]
    assert 0 < (average(tokens) - source(tokens)).abs().max() < 0.2


def test_a_stored_adapter_opens_on_the_base_that_it_holds():
    models = (megatrain.load_model(ROOT / "tests/stored/v4-sources" / name) for name in ["adapter", "run"])
    torch.testing.assert_close(*(model(torch.arange(8)[None]) for model in models))
