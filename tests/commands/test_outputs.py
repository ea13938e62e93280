"""No command replaces its input or an earlier output unasked, and a URL is no path."""

from pathlib import Path

import pytest
import torch

import megatrain
from megatrain import InputError
from megatrain.commands.main import main
from megatrain.contracts import Audio
from tests.helpers import ROOT, flags

STORED = ROOT / "tests/stored"


def check_replacing(words, other_words, output, capsys):
    """The two commands write different content to `output`."""
    assert main(words) == main(words) == 0
    first = output.read_bytes()
    assert main(other_words) == 2
    assert "add --overwrite" in capsys.readouterr().err
    assert output.read_bytes() == first
    assert main([*other_words, "--overwrite"]) == 0
    assert output.read_bytes() != first


@pytest.mark.parametrize("change", [{"vocab_size": 276}, {"max_lines": 20}])
def test_train_tokenizer(corpus, tmp_path, capsys, change):
    given = {"input": corpus, "output": tmp_path / "t.model", "vocab_size": 278}
    words, other_words = (["train-tokenizer", *flags(**each)] for each in (given, given | change))
    check_replacing(words, other_words, given["output"], capsys)
    assert main(["train-tokenizer", *flags(**given | {"input": given["output"], "overwrite": True})]) == 2
    assert "which this command reads" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["csv", "html"])
def test_logs(kind, tmp_path, capsys):
    output = tmp_path / f"report.{kind}"
    words, other_words = (["logs", str(STORED / name / "run"), f"--{kind}", str(output)] for name in ("v1", "v2"))
    check_replacing(words, other_words, output, capsys)


def test_synthesize(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("megatrain.commands.synthesize.load_recipe", lambda *_: ("vqvae", torch.nn.Identity()))
    monkeypatch.setattr("megatrain.recipes.vqvae.task.synthesize", lambda *_: Audio(torch.rand(80), 8000))
    output = tmp_path / "made.wav"
    words = ["synthesize", *flags(load="run", output=output)]
    check_replacing(words, [*words, "--seed", "2"], output, capsys)
    (tmp_path / "same.wav").hardlink_to(output)
    assert main([*words, *flags(input=tmp_path / "same.wav", overwrite=True)]) == 2


def test_a_url_never_becomes_a_folder(corpus, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["logs", str(STORED / "v1/run"), "--html", "s3://bucket/page.html"]) == 2
    assert "--html is a URL" in capsys.readouterr().err
    for url in ("s3://key:a/hunter2@bucket/run", "https://host/run?token=hunter2", Path("gs://bucket/run")):
        for call in (lambda url: megatrain.pretrain(data_path=corpus, save=url), megatrain.load_model):
            with pytest.raises(InputError, match="is a URL") as raised:
                call(url)
            assert "hunter2" not in str(raised.value)
    with pytest.raises(InputError, match="needs fsspec's driver for nowhere"):
        megatrain.pretrain(data_path=corpus, save="nowhere://bucket/run")
    assert not any(tmp_path.iterdir())
