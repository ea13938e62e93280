"""The finetuning tasks on a GPU, against `evaluate` of the saved weights in a process that sees none."""

import json
import os
import subprocess
import sys

import pytest

from tests.helpers import finetune, flags, write_rows

pytestmark = pytest.mark.gpu
ROWS = {
    "classify": [{"text": f"the {pet} sat", "label": pet} for pet in ["cat", "dog"]],
    "multiple-choice": [{"text": "the cat", "choices": ["sat", "ran"], "label": label} for label in (0, 1)],
    "sft": [{"prompt": f"a {pet}", "response": "sat"} for pet in ["cat", "dog"]],
}


@pytest.mark.parametrize("task", ROWS)
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 5e-2)])
def test_lora_under_zero3_scores_as_on_a_cpu(base, tmp_path, task, precision, tolerance):
    data, run = write_rows(tmp_path / "rows.jsonl", ROWS[task] * 8), tmp_path / "run"
    files = {"train_data": data, "valid_data": data, "save": run}
    *_, loss = finetune("zero3", load_pretrained=base, task=task, lora_rank=2, precision=precision, **files)
    command = [sys.executable, "-m", "megatrain", "evaluate", *flags(load=run, data=data, json=True)]
    output = subprocess.run(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, stdout=subprocess.PIPE, check=True)
    assert json.loads(output.stdout)["loss"] == pytest.approx(loss, abs=tolerance)
