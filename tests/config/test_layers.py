"""Run files are layered, and a resume keeps what its run was given."""

import json
import shutil

import pytest

import megatrain
from megatrain import InputError
from megatrain.commands.flags import parse_flags
from megatrain.config.resolve import gather
from tests.helpers import ROOT, TINY, Recorder, command, record, records, train, write_documents

TUNED = {"adam_beta2": 0.9, "exp_avg_dtype": "bf16", "clip_grad": 0.3, "hidden_dropout": 0.1, "eod_mask_loss": True}
TUNED |= {"skip_iterations": "5"}


def asked(*words, by_epochs=False):
    flags = parse_flags("finetune" if by_epochs else "pretrain", list(map(str, words)))
    return {name: choice.value for name, choice in gather(flags, by_epochs=by_epochs).choices.items()}


def settings_in(run):
    return json.loads((run / "config.json").read_text())["settings"]


def test_a_later_run_file_overrides_an_earlier_one_and_a_flag_both(tmp_path):
    (first := tmp_path / "a.yaml").write_text("num_layers: 1\nlr: 0.1\nseed: 1\nmin_lr: 0.01\nepochs: 2\n")
    (second := tmp_path / "b.yaml").write_text("lr: 0.2\nseed: 2\nlr_decay_ratio: 0.5\ntrain_iters: 7\n")
    values = asked("--config", first, "--config", second, "--seed", 3, by_epochs=True)
    assert values.pop("config") == (str(first), str(second))
    assert values == {"num_layers": 1, "lr": 0.2, "seed": 3, "lr_decay_ratio": 0.5, "train_iters": 7}


@pytest.mark.parametrize(
    ("text", "problem"), [("config: other.yaml", "would not be read"), ("freeze: [a]\nfreeze: [b]", "a second value")]
)
def test_a_run_file_drops_nothing(text, problem, tmp_path):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(InputError, match=problem):
        asked("--config", tmp_path / "run.yaml")


@pytest.mark.parametrize("flag", ["--data-path", "--valid-data", "--chat-template", "--freeze"])
def test_a_second_flag_drops_no_input(flag):
    with pytest.raises(InputError, match="is given twice"):
        asked(flag, "one", flag, "two")
    assert asked("--lr", 1, "--lr", 2)["lr"] == 2


def test_python_takes_a_list_of_validation_files(corpus, tmp_path):
    files = [write_documents(tmp_path / f"{name}.jsonl", [f"the {name} sat on a mat"] * 3) for name in ("cat", "dog")]
    train(corpus, valid_data=files, train_iters=1, save=tmp_path / "run")
    assert {"cat/loss", "dog/loss"} <= records(tmp_path / "run", "validation")[0].keys()


def test_a_resume_that_names_nothing_stays_on_the_curve(corpus, tmp_path):
    whole = train(corpus, **TUNED)
    first = train(corpus, **TUNED, save=tmp_path, exit_interval=3)
    second = record(save=tmp_path, exit_interval=6)
    losses = first.losses + second.losses + record(save=tmp_path).losses
    assert losses[:4] + losses[5:] == whole.losses[:4] + whole.losses[5:]


def test_what_followed_other_settings_still_does_and_a_kept_flag_may_lose_its_effect(corpus, tmp_path):
    schedule = {"lr_decay_iters": None, "lr_warmup_iters": None, "lr_warmup_fraction": 0.5, "lr_decay_ratio": 0.1}
    train(
        corpus, **schedule, lr_decay_style="wsd", lr_wsd_decay_style="cosine", train_iters=2, keep_last=1, save=tmp_path
    )
    record(save=tmp_path, train_iters=4, lr=0.5, lr_decay_style="linear", unset="keep-last")
    settings = settings_in(tmp_path)
    assert [settings[name] for name in ["lr_decay_iters", "lr_warmup_iters", "min_lr"]] == [4, 2, 0.05]
    assert len(list(tmp_path.glob("global_step*"))) == 2
    with pytest.raises(InputError, match="did you mean keep_last"):
        record(save=tmp_path, unset="keep-lats")
    with pytest.raises(InputError, match="--unset keep-last contradicts"):
        record(save=tmp_path, keep_last=2, unset="keep-last")


def test_a_resume_keeps_the_scheduler_of_a_deepspeed_config(corpus, tmp_path):
    config = {"scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 8}}}
    own = dict.fromkeys(["lr", "lr_warmup_iters", "lr_decay_style", "lr_decay_iters"]) | {"train_iters": 4}
    whole = train(corpus, config, **own)
    train(corpus, config, **own, save=tmp_path, exit_interval=2)
    assert [step.lr for step in record(save=tmp_path).steps] == [step.lr for step in whole.steps[2:]]


def test_code_is_never_kept_and_never_dropped_in_silence(corpus, tmp_path):
    (tmp_path / "score.py").write_text("def score(model, epoch):\n    return {'loss': 1.0}\n")
    run = {"train_data": corpus, "save": tmp_path / "run", "precision": "fp32"}
    sizes = {name: TINY[name] for name in ["num_layers", "hidden_size", "num_attention_heads"]}
    megatrain.finetune(**run, **sizes, epochs=1, end_of_epoch_callback=f"{tmp_path}/score.py:score")
    with pytest.raises(InputError, match="runs no code that a run folder names"):
        megatrain.finetune(**run, epochs=2)
    assert megatrain.finetune(**run, epochs=2, unset="end_of_epoch_callback").iteration == 4


def test_a_run_of_an_earlier_release_keeps_its_optimizer(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored/v3-fp16-moments", tmp_path / "v3", symlinks=True))
    sizes = {"num_layers": 1, "hidden_size": 8, "num_attention_heads": 2, "ffn_hidden_size": 8, "seq_length": 8}
    recorder = Recorder()
    megatrain.pretrain(data_path="counting_text_document", split="8,1,1", **sizes, save="run", callbacks=[recorder])
    assert [step.loss for step in recorder.steps] == pytest.approx([2.421195, 2.405473, 2.422141, 2.397829], abs=1e-5)
    assert [settings_in(tmp_path / "v3/run")[name] for name in ["exp_avg_dtype", "eval_iters"]] == ["fp16", 100]


def test_passes_count_what_earlier_blends_have_read(corpus, tmp_path, capsys):
    books = write_documents(tmp_path / "books.jsonl", ["the cat sat on a mat"] * 10)
    train(corpus, split="1,0,0", save=tmp_path / "run", exit_interval=8)
    blend = ["0", str(corpus), "1", str(books)]
    planned = command("plan", "--data-path", *blend, save=tmp_path / "run")["corpora"]
    record(data_path=blend, save=tmp_path / "run")
    cursors = json.loads((tmp_path / "run/global_step10/manifest.json").read_text())["state"]["data"]["cursors"]
    passes = [cursors[0] / 103, cursors[1] / 13]  # the samples of 15 tokens in each
    assert [each["passes"] for each in planned] == pytest.approx(passes)
    assert f"read {passes[0]:.2f} times; books 100.0%, read {passes[1]:.2f} times" in capsys.readouterr().out


def test_a_kept_path_starts_from_the_folder_in_which_it_was_given(tmp_path, monkeypatch):
    for folder, text in {"first": "the cat sat on a mat", "second": "a cat sat on the mat the"}.items():
        (tmp_path / folder).mkdir()
        write_documents(tmp_path / folder / "held.jsonl", [text] * 30)
    monkeypatch.chdir(tmp_path / "first")
    run = {"data_path": ["1", "web=held.jsonl"], "valid_data": "other=*.jsonl", "train_iters": 2}
    train(None, **run, save=tmp_path / "whole")
    train(None, **run, save=tmp_path / "run", exit_interval=1)
    monkeypatch.chdir(tmp_path / "second")
    record(save=tmp_path / "run")
    whole, resumed = (records(tmp_path / name, "validation")[-1]["other/loss"] for name in ("whole", "run"))
    assert resumed == whole
