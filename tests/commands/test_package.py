"""The package as it is installed, and `megatrain doctor`."""

import shutil
import subprocess
import sys

import pytest

from megatrain.utils import hardware
from tests.helpers import ROOT, command

JOB = [
    "pretrain --deepspeed_config ds_configs/zero2.json --preset shakespeare-char --data-path {corpus} --split 1 "
    "--train-iters 2 --log-interval 1 --no-compile --save base",
    "finetune --engine ddp --task classify --load-pretrained base --train-data {table} --epochs 1 --save tuned",
    "logs base --html base.html",
]


@pytest.mark.slow
def test_a_wheel_runs_the_main_job_from_an_empty_folder(tmp_path, corpus):
    def run(*words, folder=tmp_path):
        done = subprocess.run([sys.executable, *map(str, words)], cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    site, empty = tmp_path / "site", tmp_path / "empty"
    empty.mkdir()
    (table := tmp_path / "t.csv").write_text("text,label\nthe cat,0\nthe dog,1\na cat,0\na dog,1\n")
    source = shutil.copytree(ROOT, tmp_path / "source", True, shutil.ignore_patterns(".*", "runs", "build", "tests"))
    run("-m", "pip", "install", "--no-deps", "--target", site, source)
    shutil.rmtree(source)
    start = f"import runpy, sys; sys.path.insert(0, {str(site)!r}); import megatrain; print(megatrain.__file__); "
    for words in JOB:
        arguments = words.format(corpus=corpus, table=table).split()
        assert run(
            "-c", start + "runpy.run_module('megatrain', run_name='__main__')", *arguments, folder=empty
        ).startswith(str(site))
    assert (empty / "tuned/latest").exists()
    assert "image/svg" in (empty / "base.html").read_text()


@pytest.mark.parametrize("compiler", ["g++", None])
def test_the_doctor_says_how_to_mend_what_is_missing(monkeypatch, compiler):
    monkeypatch.setattr(hardware, "find_compiler", lambda: compiler)
    checks = command("doctor", "--no-build")
    assert checks["torch"]["found"].startswith("2.")
    assert "fp32" in checks["precision"]["found"]
    assert ("install g++" in (checks["compiler"]["mend"] or "")) == (compiler is None)
