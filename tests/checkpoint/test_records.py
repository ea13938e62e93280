"""A run's records describe what was done, and a resume keeps the weights that the run began with."""

import json
import shutil
import uuid

import pytest
import torch

import megatrain
from megatrain import InputError
from megatrain.checkpoint.reader import HeldWeights
from megatrain.contracts import Piece
from megatrain.distributed.ranks import Ranks
from tests.checkpoint.test_keeping import DDP
from tests.helpers import command, contents, finetune, layout, train

SMALL = {"task": "classify", "num_layers": 1, "hidden_size": 8}


def settings(run):
    return json.loads((run / "config.json").read_text())["settings"]


@pytest.fixture(scope="module")
def bases(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    for name, rate in [("a", 0.01), ("b", 0.02)]:
        train(corpus, save=folder / name, lr=rate, train_iters=2, save_interval=1, **DDP)
    return folder


@pytest.mark.parametrize("setting", ["load_pretrained", "load"])
def test_other_starting_weights_are_refused_and_the_same_are_not(setting, bases, corpus, tmp_path):
    base, run = shutil.copytree(bases / "a", tmp_path / "a", symlinks=True), tmp_path / "run"

    def resume(path):
        return len(train(corpus, save=run, exit_interval=1, **{setting: path}, **DDP).steps)

    resume(base)
    before = contents(run)
    for other in (bases / "b", base / "global_step1", tmp_path / "nothing"):
        with pytest.raises(InputError, match="would not be used"):
            resume(other)
    assert contents(run) == before
    assert resume(shutil.copytree(base / "global_step2", tmp_path / "copy")) == resume(None) == 1
    train(corpus, save=base, train_iters=4, keep_last=1, **DDP)
    assert resume(base) == resume(base.rename(tmp_path / "moved")) == resume(base) == 1
    shutil.copytree(bases / "b", base)
    with pytest.raises(InputError, match="would not be used"):
        resume(base)


@pytest.mark.parametrize("setting", ["load_pretrained", "load"])
def test_a_run_that_began_afresh_takes_no_weights_later(setting, bases, corpus):
    with pytest.raises(InputError, match="began without it"):
        train(corpus, save=bases / "a", **{setting: bases / "b"}, **DDP)


def test_an_earlier_checkpoint_of_the_run_itself_is_not_passed_over(bases, corpus):
    with pytest.raises(InputError, match="would not be used"):
        train(corpus, save=bases / "a", load=bases / "a/global_step1", **DDP)


def test_the_records_are_those_of_the_last_training_and_the_last_test(files, tmp_path):
    run, unlabelled = tmp_path / "run", tmp_path / "new.tsv"
    unlabelled.write_text("text\na cat\nthe dog\n")
    finetune(save=run, **SMALL, **files)
    first = (run / "test_results.json").read_text()
    finetune(save=run, lr=0.5, **SMALL, **files)
    finetune(load=run, save=tmp_path / "copy", lr=0.5, **SMALL, **files)
    assert settings(run)["lr"] == settings(tmp_path / "copy")["lr"] == 0.01
    finetune(save=run, **SMALL, **files | {"valid_data": files["test_data"]})
    assert not list(run.glob("*.superseded"))

    finetune(save=run, lr=0.5, **SMALL, **files | {"test_data": unlabelled})
    assert (settings(run)["lr"], settings(run)["test_data"]) == (0.01, str(unlabelled))
    assert len((run / "test_predictions.jsonl").read_text().splitlines()) == 2
    assert not (run / "test_results.json").exists()
    assert (run / "test_results.json.superseded").read_text() == first

    finetune(save=run, lr=0.5, epochs=2, unset="test_data", **SMALL, **files | {"test_data": None})
    assert settings(run)["lr"] == 0.5
    assert not (run / "test_predictions.jsonl").exists()


def scores_of_the_test(files, config, **keywords):
    def first_is_best(model, epoch):
        return {"loss": epoch}

    run = {"epochs": 2, "lr": 0.01, "precision": "fp32", "global_batch_size": 16, "ema_decay": 0.5} | SMALL | files
    result = megatrain.finetune(deepspeed_config=layout(config), end_of_epoch_callback=first_is_best, **run | keywords)
    return result.test_scores


@pytest.mark.parametrize(("config", "ranks"), [("zero0", 1), ("zero3", 2)])
def test_the_best_weights_are_tested_without_a_run_folder_too(files, tmp_path, on, config, ranks):
    expected = on(ranks)(scores_of_the_test, files, config, save=tmp_path)
    assert on(ranks)(scores_of_the_test, files, config) == expected


def test_held_weights_join_rows_and_columns():
    whole = torch.arange(12.0).view(3, 4)
    left, right = whole[:, :1].flatten(), whole[:, 1:].flatten()
    pieces = [Piece("a", (3, 4), 0, left, range(1)), Piece("a", (3, 4), 4, right[4:], range(1, 4))]
    pieces += [Piece("a", (3, 4), 0, right[:4], range(1, 4))]
    assert HeldWeights(pieces, {"tied": "a"}, Ranks()).read("tied", 2, 11).tolist() == list(range(2, 11))


def test_a_run_never_changes_its_own_inputs(corpus, files, tmp_path):
    run = tmp_path / "run"
    finetune(save=run, **SMALL, **files)
    before = contents(run)
    for inputs in [{"test_data": run / "test_predictions.jsonl"}, {"load_pretrained": run / "best"}]:
        with pytest.raises(InputError, match="would be changed or removed by a run in --save"):
            finetune(save=run, **SMALL, **files | inputs)
    assert contents(run) == before
    shutil.copy(corpus, tmp_path)
    with pytest.raises(InputError, match="would be read as data"):
        train(tmp_path, save=tmp_path / "inside", **DDP)
    assert train(tmp_path / corpus.name, save=tmp_path, train_iters=1, **DDP).result.iteration == 1
    assert command("checkpoints", tmp_path)["resumes_from"] == "global_step1"


class Noisy:
    """Its noise is not from a generator that a run seeds."""

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return torch.rand(2, generator=torch.Generator().manual_seed(uuid.uuid4().int % 2**63))


def test_a_resume_notices_other_examples_of_the_same_number_but_not_rounding_or_noise(tmp_path):
    def start(name, data, stop):
        run = {"model": torch.nn.Linear(2, 1), "forward_step": lambda model, batch: model(batch).mean()}
        return megatrain.pretrain(**run, train_data=data, engine="ddp", exit_interval=stop, save=tmp_path / name)

    examples = torch.arange(32.0).view(16, 2)
    start("plain", list(examples), 1)
    with pytest.raises(InputError, match="its data has changed"):
        start("plain", list(examples.flip(0)), 2)
    assert start("plain", list(examples * (1 + 1e-6)), 2).iteration == 2
    assert [start("noisy", Noisy(), stop).iteration for stop in (1, 2)] == [1, 2]
