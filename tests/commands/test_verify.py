import json

import pytest

from megatrain.commands.main import main
from tests.faults.processes import FAULTY
from tests.helpers import TINY, flags

pytestmark = pytest.mark.usefixtures("pair")  # for its skip on a single GPU


@pytest.mark.slow
def test_a_built_in_model_with_dropout_passes_and_the_users_folder_is_left_alone(corpus, tmp_path, capsys):
    words = flags(data_path=corpus, save=tmp_path / "run", model="llama", hidden_dropout=0.1, **TINY)
    assert main(["verify", "--deepspeed_config", "ds_configs/zero3_offload.json", *words]) == 0
    output = capsys.readouterr().out
    assert (output.count("  ok"), output.count("not judged")) == (9, 1)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_loss_that_depends_on_the_rank_fails(corpus, capsys, monkeypatch):
    monkeypatch.setenv("FAULT", "lopsided 1 0")
    assert main(["verify", "--json", *flags(data_path=corpus, task=FAULTY, zero_stages=2, **TINY)]) == 1
    verdicts = {each["name"]: each["passed"] for each in json.loads(capsys.readouterr().out)["comparisons"]}
    assert verdicts == {
        "2 ranks, ZeRO-2, micro-batch 2": False,
        "1 rank, ZeRO-2, micro-batch 1": True,
        "resumed on the same 2 ranks, ZeRO-2, micro-batch 2": True,
        "resumed from there on 1 rank, ZeRO-2, micro-batch 2": False,
    }


def test_a_batch_that_the_ranks_cannot_divide_is_refused(corpus, capsys):
    assert main(["verify", *flags(data_path=corpus, global_batch_size=3)]) == 2
    assert "can't be divided among" in capsys.readouterr().err
