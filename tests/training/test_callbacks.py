import json
import math
import re
import shutil

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import megatrain
from megatrain import InputError
from tests.helpers import record, records, train


def test_the_log_is_megatrons_and_the_records_and_curves_agree_with_it(corpus, tmp_path, capsys):
    curve = train(corpus, "zero1", save=tmp_path, log_interval=4, eval_interval=4, save_interval=4)
    said, errors = capsys.readouterr()
    assert (tmp_path / "train.log").read_text() == said
    assert errors == "", "no progress bar off a terminal"

    mean = sum(curve.losses[4:8]) / 4
    number = r"[\d.]+"
    line = (
        r" iteration        8/      10 \| consumed samples:           64 \| consumed tokens:          960 \| "
        rf"elapsed time per iteration \(ms\): {number} \| learning rate: 8.013E-03 \| global batch size:     8 \| "
        rf"lm loss: {re.escape(f'{mean:.6E}')} \| loss scale: 1.0 \| grad norm: {curve.norms[7]:.3f} \| "
        r"number of skipped iterations:   0 \| number of nan iterations:   0 \| "
        rf"samples per second: {number} \| tokens per second: {number} \| TFLOPs: {number} \|\ntime \(ms\) \| forward: "
    )
    assert re.search(line, said)
    assert f" validation loss at iteration 4 | lm loss value: {curve.validations[0]:.6E} | lm loss PPL: " in said
    assert " validation loss at iteration 10 on test set | " in said
    assert "[Rank 0] (after 4 iterations) memory (MB) | allocated: " in said

    entry = records(tmp_path, "train")[1]
    names = ["forward", "backward", "all-reduce", "optimizer", "batch generator", "data loader"]
    names += ["callbacks", "evaluation", "saving"]
    assert (list(entry["timers_ms"]), entry["loss"]) == (names, mean)
    assert entry["tokens_per_second"] == pytest.approx(120 / entry["iteration_ms"] * 1000, rel=1e-3)
    assert [len(records(tmp_path, event)) for event in ["train", "memory", "validation", "test"]] == [3, 3, 3, 1]
    points = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("validation/loss")
    assert [(point.step, point.value) for point in points] == list(
        zip([4, 8, 10], map(pytest.approx, curve.validations), strict=True)
    )
    assert json.loads((tmp_path / "test_results.json").read_text())["loss"] == curve.result.test_scores["loss"]


def test_two_ranks_log_once_with_the_least_and_most_of_each_timer(corpus, tmp_path, pair):
    pair(train, corpus, save=tmp_path, log_interval=10)
    (entry,) = records(tmp_path, "train")
    assert all(
        entry["timers_min_ms"][name] <= mean <= entry["timers_max_ms"][name]
        for name, mean in entry["timers_ms"].items()
    )
    assert re.search(
        r"across ranks \(ms\):\n    forward \.{40}: \([\d.]+, [\d.]+\)", (tmp_path / "train.log").read_text()
    )


class Scripted(megatrain.Task):
    """Its validation losses are given."""

    def __init__(self, scores):
        self.scores = iter(scores)

    def phases(self, model):
        return [megatrain.Phase("model", model, None, self.losses)]

    def losses(self, model, batch):
        return {"lm": model(batch).square().mean() if model.training else torch.tensor(next(self.scores))}


def scripted(run, scores, **keywords):
    data = {
        "train_data": torch.ones(1, 1),
        "valid_data": torch.ones(1, 1),
        "precision": "fp32",
        "train_iters": len(scores),
    }
    return record(
        model=torch.nn.Linear(1, 1), task=Scripted(scores), save=run, eval_interval=1, **data | keywords
    ).result


def names(run):
    return sorted(path.name for path in run.glob("*_step*"))


def test_keeping_one_checkpoint_keeps_the_best_beside_the_newest(tmp_path):
    result = scripted(tmp_path, [0.25, 0.5, 0.75], save_interval=1, keep_last=1)
    assert (result.best_iteration, result.best_scores) == (1, {"loss": 0.25})
    assert names(tmp_path) == ["best_step1", "global_step3"]
    assert (tmp_path / "best").readlink().name == "best_step1"
    pointers = ["latest", "latest_checkpointed_iteration.txt", "best_checkpointed_iteration.txt"]
    assert [(tmp_path / name).read_text() for name in pointers] == ["global_step3", "3", "1"]
    assert json.loads((tmp_path / "results.json").read_text()) == {"loss": 0.25, "type": "validation", "iteration": 1}


def test_nan_never_wins_a_tie_keeps_the_earlier_and_a_resume_remembers(tmp_path):
    assert scripted(tmp_path, [math.nan, 1.0, 0.5, 0.5]).best_iteration == 3
    assert records(tmp_path, "validation")[0]["loss"] is None
    assert scripted(tmp_path, [0.75], train_iters=5).best_iteration == 3
    assert scripted(tmp_path, [0.25], train_iters=6).best_iteration == 6


def test_a_best_from_after_the_last_save_survives_a_kill(tmp_path):
    scripted(tmp_path, [1.0, 0.5], save_interval=1)
    shutil.rmtree(tmp_path / "global_step2")
    assert scripted(tmp_path, [0.5, 0.75], train_iters=3).best_iteration == 2


def test_a_best_from_an_attempt_that_never_saved_is_set_aside(tmp_path):
    scripted(tmp_path, [0.25])
    shutil.rmtree(tmp_path / "global_step1")
    (tmp_path / "latest").unlink()
    assert scripted(tmp_path, [1.0]).best_scores == {"loss": 1.0}
    assert names(tmp_path) == ["best_step1", "best_step1.superseded", "global_step1"]


def test_scores_over_other_samples_are_not_compared(tmp_path):
    scripted(tmp_path, [0.25])
    assert scripted(tmp_path, [0.5], train_iters=2, eval_iters=7).best_iteration == 1, "still the whole set"
    assert scripted(tmp_path, [1.0], train_iters=3, valid_data=torch.ones(2, 1)).best_iteration == 3
    assert (tmp_path / "best_step1.superseded").is_dir()


@pytest.mark.parametrize("symlinks", [True, False])
def test_a_copied_run_keeps_its_best_and_a_damaged_best_is_set_aside(tmp_path, symlinks):
    scripted(tmp_path / "a", [0.25])
    whole, damaged = (shutil.copytree(tmp_path / "a", tmp_path / name, symlinks) for name in "bc")
    assert scripted(whole, [1.0], train_iters=2).best_iteration == 1
    assert (whole / "best").is_symlink()
    for name in ["best", "best_step1"]:
        (damaged / name / "manifest.json").write_text("{")
    with pytest.warns(match="is cut .*; using .*global_step1"):
        megatrain.load_model(damaged, into=torch.nn.Linear(1, 1))
    assert scripted(damaged, [1.0], train_iters=2).best_iteration == 2
    assert len(list(damaged.glob("best*.damaged"))) == (1 if symlinks else 2)


class StopsAtThree(megatrain.Callback):
    seen = 0

    def on_iteration_end(self, trainer, result):
        self.seen += 1
        if self.seen % 3 == 0 and trainer.rank == 1:
            trainer.stop()

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


def test_one_rank_can_stop_all_and_a_callbacks_state_is_resumed(corpus, tmp_path, pair):
    reached = [
        pair(train, corpus, save=tmp_path, exit_interval=stop, callbacks=[StopsAtThree()]).result for stop in (2, 9)
    ]
    assert [(result.iteration, result.test_scores) for result in reached] == [(2, None), (3, None)]
    assert (tmp_path / "latest").read_text() == "global_step3"


def test_a_state_that_cannot_be_saved_is_refused_before_training(corpus, tmp_path):
    unsavable = StopsAtThree()
    unsavable.seen = torch.zeros(1)
    with pytest.raises(InputError, match="state can't be saved"):
        train(corpus, save=tmp_path, callbacks=[unsavable])


def test_a_time_limit_saves_and_stops(corpus, tmp_path):
    assert train(corpus, save=tmp_path, exit_duration_in_mins=1e-9).result.iteration == 1
    assert (tmp_path / "global_step1").is_dir()
