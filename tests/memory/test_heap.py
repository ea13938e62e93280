"""A CPU rank keeps the memory that it frees, and must be able to use it again."""

import subprocess
import sys

import pytest

from tests.helpers import records

MODEL = "--preset tiny --vocab-size 50000 --split 1,1,0 --micro-batch-size 4 --no-compile --train-iters 2"


@pytest.mark.slow
def test_a_long_validation_needs_no_more_memory_than_a_short_one(tmp_path):
    (text := tmp_path / "long.txt").write_text("a few words, and some more " * 2000)

    def peak(batches):
        words = [*MODEL.split(), "--data-path", text, "--log-interval", "1", "--eval-interval", "1"]
        run = ["--eval-iters", str(batches), "--save", tmp_path / str(batches)]
        subprocess.run([sys.executable, "-m", "megatrain", "pretrain", *words, *run], check=True, capture_output=True)
        return records(tmp_path / str(batches), "memory")[-1]["max_allocated_mb"]

    assert peak(80) < peak(2) + 150
