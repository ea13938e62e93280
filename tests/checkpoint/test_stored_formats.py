"""What an earlier release stored still opens. Add a folder to tests/stored for each new version; never change one."""

import shutil

import pytest

import megatrain
from megatrain.commands.main import main
from tests.helpers import ROOT, Recorder

# How each run went on when it was not stopped. It was saved at iteration 4, on 2 ranks under ZeRO-2.
CONTINUATIONS = {"v1": [2.393008, 2.431104, 2.425744, 2.404237]}


@pytest.mark.parametrize("version", CONTINUATIONS)
def test_a_stored_dataset_and_run_resume_and_generate(version, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored" / version, tmp_path / version, symlinks=True))
    assert main(["generate", "--load", "run", "--prompt", "2 4"]) == 0
    assert megatrain.load_model("run/global_step4").settings.hidden_size == 8
    recorder = Recorder()
    megatrain.pretrain(config="run.yaml", save="run", callbacks=[recorder])
    assert [step.loss for step in recorder.steps] == pytest.approx(CONTINUATIONS[version], abs=1e-5)
