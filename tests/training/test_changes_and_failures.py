"""Samples that fail, scores that no longer compare, and loaders with state of their own."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import megatrain
from megatrain import InputError
from tests.helpers import Recorder, command, train

EXAMPLES = [(torch.tensor([n % 2 - 0.5, n / 50]), n % 2) for n in range(48)]


def forward_step(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def steps(**keywords):
    recorder = Recorder()
    run = {"model": lambda: nn.Linear(2, 2), "forward_step": forward_step, "train_data": EXAMPLES, "engine": "ddp"}
    megatrain.finetune(callbacks=[recorder], **run | {"precision": "fp32", "lr": 0.01, "log_interval": 1} | keywords)
    return recorder.steps


def test_a_run_saves_before_it_reports_a_failed_sample(tmp_path, corpus):
    with pytest.raises(InputError, match="Image"):
        steps(save=tmp_path / "own", epochs=3, global_batch_size=24, samples=lambda *_: {"a": torch.zeros(3)})
    assert (tmp_path / "own/latest").read_text().strip() == "global_step2"
    with pytest.raises(InputError, match="no token for the character 'é'"):
        train(corpus, save=tmp_path / "text", sample_prompts=["é"])
    assert not (tmp_path / "text/metrics.jsonl").exists()


def test_a_tasks_samples_must_be_a_method():
    def phases(self, model):
        return [megatrain.Phase("model", model, None, lambda *given: {"loss": forward_step(*given)})]

    task = type("Own", (megatrain.Task,), {"samples": 1000, "phases": phases})()
    with pytest.raises(InputError, match=r"Own\.samples must be a method"):
        steps(task=task, forward_step=None, epochs=1, global_batch_size=24)


def test_a_plateau_forgets_another_metric_and_passes_over_a_closing_validation(tmp_path):
    run = {"lr_decay_style": "plateau", "lr_patience": 0, "global_batch_size": 24, "save": tmp_path}
    run["end_of_epoch_callback"] = lambda model, epoch: {"accuracy": 1 + epoch, "loss": 9 - epoch}
    steps(epochs=2, validation_metric="accuracy", **run)
    assert [step.lr for step in steps(epochs=4, validation_metric="loss", **run)] == [0.01] * 4
    run |= {"end_of_epoch_callback": lambda model, epoch: {"loss": 1}, "save": tmp_path / "short"}
    steps(train_iters=1, **run)
    assert [step.lr for step in steps(train_iters=4, **run)] == [0.01] * 3


def test_the_best_is_set_aside_when_the_set_that_selects_it_changes(tmp_path):
    for epochs, far in [(1, EXAMPLES[:8]), (2, EXAMPLES[:6])]:
        steps(epochs=epochs, valid_data={"near": EXAMPLES, "far": far}, validation_metric="far/loss", save=tmp_path)
    assert list(tmp_path.glob("*.superseded"))


@pytest.mark.parametrize("own", [{"num_workers": 1, "persistent_workers": True}, {"generator": torch.Generator()}])
@pytest.mark.slow
def test_a_loader_sets_the_micro_batch_and_resumes_on_its_curve(tmp_path, own):
    def losses(size=16, **run):
        loader = DataLoader(EXAMPLES, size, shuffle=True, **own)
        return [step.loss for step in steps(train_data=loader, global_batch_size=16, epochs=2, **run)]

    first = losses(save=tmp_path, exit_interval=4)
    with pytest.raises(InputError, match="batches of 8"):
        losses(8, save=tmp_path)
    assert first + losses(save=tmp_path) == losses()
    assert len(first) == 4
    assert command("logs", tmp_path)["summary"]["seconds_left"] == 0


def test_a_rollback_needs_a_stream_that_repeats(tmp_path):
    with pytest.raises(InputError, match="only once"):
        steps(train_data=iter(EXAMPLES), epochs=1, max_rollbacks=1, save_interval=2, save=tmp_path)
