"""Epochs, the end-of-epoch callback and the best checkpoint."""

import json
import math
import time
from datetime import timedelta

import pytest
import torch
from torch.utils.data import default_collate

import megatrain
from megatrain import InputError
from megatrain.distributed.ranks import join
from megatrain.errors import MegatrainError
from tests.engine.test_own_models import Network, examples, mean_step
from tests.helpers import Curve, Recorder, contents, layout, records, stored_tensors
from tests.reference import plain_loop

RUN = {"lr": 0.01, "lr_decay_style": "constant", "precision": "fp32", "global_batch_size": 4, "micro_batch_size": 2}


def tune(config="zero3", count=9, **keywords):
    recorder = Recorder()
    recorder.on_validation_end = lambda trainer, scores: recorder.validations.append(scores)
    parts = {
        "model": Network,
        "forward_step": mean_step,
        "train_data": examples(count),
        "deepspeed_config": layout(config),
    }
    result = megatrain.finetune(**parts | RUN | keywords, callbacks=[recorder])
    return Curve(result, recorder.steps, recorder.validations)


class Scripted:
    """Returns the given scores, on the first rank only."""

    def __init__(self, *scores, name="accuracy"):
        self.scores, self.name = scores, name

    def __call__(self, model, epoch, context):
        assert not model.training
        return {self.name: self.scores[epoch]} if context.rank == 0 and self.scores[epoch] is not None else None


def batches_seen(count):
    seen = []

    def collate(rows):
        seen.append([row["number"] for row in rows])
        return default_collate(rows)

    data = [{**example, "number": number} for number, example in enumerate(examples(count))]
    tune("zero0", train_data=data, collate_fn=collate, micro_batch_size=4)
    return seen


@pytest.mark.parametrize("config", ["zero1", "zero2", "zero3"])
@pytest.mark.parametrize("count", [9, 1])
def test_9_examples_or_1_on_two_ranks_each_count_once_an_epoch(pair, config, count):
    seen = batches_seen(count)
    order = [number for batch in seen for number in batch]
    epochs = [order[start : start + count] for start in range(0, 3 * count, count)]
    assert all(sorted(epoch) == list(range(count)) for epoch in epochs)
    assert count == 1 or (epochs[0] != epochs[1] and [len(batch) for batch in seen] == [4, 4, 1] * 3)

    model, data = Network(), examples(count)
    batches = [default_collate([data[number] for number in batch]) for batch in seen]
    losses, norms = plain_loop(model.parameters(), lambda batch: mean_step(model, batch), batches, [0.01] * len(seen))
    for curve in pair.each(tune, config, count):
        assert (curve.losses, curve.norms) == (pytest.approx(losses, abs=1e-5), pytest.approx(norms, abs=1e-5))


@pytest.mark.parametrize("stop", [4, pytest.param(6, marks=pytest.mark.slow)])
def test_a_resume_inside_or_at_the_end_of_epoch_2_follows_the_unbroken_run(tmp_path, pair, stop):
    run = {"valid_data": examples(5), "test_data": examples(3)}
    whole = pair(tune, save=tmp_path / "whole", **run)
    first, second = (pair(tune, save=tmp_path / "parts", exit_interval=interval, **run) for interval in (stop, None))
    assert (first.steps + second.steps, first.validations + second.validations) == (whole.steps, whole.validations)
    assert second.result == whole.result
    tune("zero0", save=tmp_path / "moved", exit_interval=stop, **run)
    assert pair(tune, save=tmp_path / "moved", **run).losses == pytest.approx(whole.losses[stop:], abs=1e-5)


def test_scores_from_the_first_rank_alone_select_and_keeping_one_keeps_the_best(tmp_path, pair):
    for curve in pair.each(tune, save=tmp_path, end_of_epoch_callback=Scripted(0.9, 0.5, 0.4), keep_last=1):
        assert (curve.result.best_iteration, curve.result.best_scores) == (3, {"accuracy": 0.9})
    assert sorted(path.name for path in tmp_path.glob("*_step*")) == ["best_step3", "global_step9"]
    assert (tmp_path / "best_checkpointed_iteration.txt").read_text() == "3"
    results = json.loads((tmp_path / "results.json").read_text())
    assert results == {"accuracy": 0.9, "type": "validation", "epoch": 0, "iteration": 3}
    assert [(e["iteration"], e["epoch"], e["scores"]["accuracy"]) for e in records(tmp_path, "epoch")] == [
        (3, 0, 0.9),
        (6, 1, 0.5),
        (9, 2, 0.4),
    ]


def fails_on_the_second_rank(model, epoch, context):
    if context.rank == 1:
        raise InputError("the scores are lost")
    return {"loss": context.loss(examples(3))} if epoch else None


def fails_before_predicting(model, epoch, context):
    if context.rank == 1:
        raise InputError("the scores are lost")
    context.predict(examples(3))


@pytest.mark.parametrize("callback", [fails_on_the_second_rank, fails_before_predicting])
def test_a_callback_that_raises_on_one_rank_stops_all_with_that_error(pair, callback):
    assert [str(error) for error in pair.each(tune, end_of_epoch_callback=callback)] == [
        "on rank 1: the scores are lost",
        "the scores are lost",
    ]
    assert pair(tune, epochs=1).result.iteration == 3, "the ranks are still in step"


def scores_on_the_first_rank_only(model, epoch, context):
    return {"loss": context.loss(examples(3))} if context.rank == 0 else None


def test_using_the_context_on_one_rank_is_an_error_and_not_a_hang(pair):
    for error in pair.each(tune, end_of_epoch_callback=scores_on_the_first_rank_only):
        assert "only some ranks called" in str(error)


@pytest.mark.parametrize(("epochs", "ranks"), [(1, 1), (3, 2)])
def test_a_failed_callback_loses_no_training(tmp_path, on, epochs, ranks):
    run = {"save": tmp_path, "epochs": epochs, "end_of_epoch_callback": Scripted(0.9, 0.5, 0.4, name="odd")}
    with pytest.raises(InputError, match="--validation-mode"):
        on(ranks)(tune, **run)
    curve = on(ranks)(tune, **run, validation_mode="max")
    assert (len(curve.steps), curve.result.best_iteration) == (3 * epochs - 3, 3)


def test_the_selecting_name_is_fixed_by_the_first_score(tmp_path):
    scores = [{"accuracy": 0.9}, {"loss": 5, "accuracy": 0.1}, {"f1": 0.1}]
    run = {"save": tmp_path, "end_of_epoch_callback": lambda model, epoch: scores[epoch]}
    assert tune(epochs=2, **run).result.best_iteration == 3
    with pytest.raises(InputError, match="accuracy is not among the scores returned: f1"):
        tune(epochs=3, **run)
    assert tune(epochs=3, **run, validation_metric="f1").result.best_iteration == 9
    assert (tmp_path / "best_step3.superseded").is_dir()


def fail_while_the_other_is_stuck():
    ranks = join()
    with ranks.together(patience=timedelta(seconds=0.2)):
        if ranks.rank == 1:
            raise MegatrainError("alone")
        time.sleep(2)
        raise SystemExit


def test_a_failing_rank_does_not_wait_for_ever_for_one_that_is_stuck(pair):
    pair(int)
    pair._pipes[0].send((fail_while_the_other_is_stuck, (), {}))
    pair._pipes[1].send((fail_while_the_other_is_stuck, (), {}))
    try:
        assert str(pair._pipes[1].recv()) == "alone"
    finally:
        pair.close()


@pytest.mark.parametrize(
    ("scores", "keywords", "best"),
    [
        (Scripted(math.nan, 0.5, 0.5), {}, 6),
        (Scripted(None, None, None), {}, None),
        (Scripted(3, 1, 2, name="val_loss"), {}, 6),
        (Scripted(3, 1, 2, name="odd"), {"validation_mode": "max"}, 3),
        (Scripted(0.9, 0.1, 0.2), {"eval_epoch": 2}, 9),
    ],
)
def test_selection(scores, keywords, best):
    assert tune("zero0", end_of_epoch_callback=scores, **keywords).result.best_iteration == best


def test_a_resume_remembers_the_best_and_save_epoch_spaces_the_saves(tmp_path):
    run = {"save": tmp_path, "end_of_epoch_callback": Scripted(0.1, 0.9, 0.2, 0.3, 0.4), "save_epoch": 2}
    tune(epochs=3, **run)
    assert tune(epochs=5, **run).result.best_iteration == 6
    assert sorted(int(path.name[11:]) for path in tmp_path.glob("global_step*")) == [6, 9, 12, 15]
    assert json.loads((tmp_path / "results.json").read_text())["epoch"] == 1


def test_early_stopping_ends_the_run_and_a_resume_does_not_go_on(tmp_path):
    run = {
        "save": tmp_path,
        "epochs": 6,
        "save_epoch": 5,
        "end_of_epoch_callback": Scripted(0.5, 0.4, 0.6, 0.6, 0.1, 0.9),
    }
    run |= {"test_data": examples(3), "early_stopping_patience": 2}
    first = tune(**run).result
    assert (first.iteration, first.best_iteration, bool(first.test_scores)) == (15, 9, True)
    assert tune(**run).result == first
    assert tune(**run | {"early_stopping_patience": 3}).result.best_iteration == 18


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.slow
def test_the_closing_test_uses_the_best_weights(tmp_path, on, ranks):
    result = on(ranks)(tune, save=tmp_path, end_of_epoch_callback=Scripted(0.9, 0.5, 0.4), test_data=examples(7)).result
    expected = mean_step(megatrain.load_model(tmp_path, into=Network()), default_collate(examples(7))).item()
    stored = json.loads((tmp_path / "test_results.json").read_text())
    assert stored == {"loss": pytest.approx(expected, abs=1e-6), "type": "test", "epoch": 0, "iteration": 3}
    assert result.test_scores == {"loss": stored["loss"]}


def test_the_model_keeps_its_final_weights_after_the_test(tmp_path):
    model = Network()
    tune(model=model, save=tmp_path, end_of_epoch_callback=Scripted(0.9, 0.5, 0.4), test_data=examples(7))
    assert torch.equal(model.layers[0].weight, stored_tensors(tmp_path / "global_step9")["weights/layers.0.weight"])


def checks_predictions(model, epoch, summary_writer=None, context=None):
    batch = default_collate(examples(9))
    logits, labels = context.predict(examples(9))
    torch.testing.assert_close((logits, labels), (model(batch["x"].to(context.device)).cpu(), batch["y"]))
    (inputs,) = context.predict(examples(1), lambda model, batch: [batch["x"]])
    assert torch.equal(inputs, default_collate(examples(1))["x"])
    assert (summary_writer is not None) == (context.rank == 0)
    return {"accuracy": (logits.argmax(-1) == labels).float().mean()}


def test_predict_gives_each_example_once_in_order_on_every_rank_and_does_not_disturb_training(tmp_path, pair):
    curve = pair(tune, save=tmp_path, end_of_epoch_callback=checks_predictions)
    assert len(curve.validations) == 3
    assert curve.steps == pair(tune).steps


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        (
            {"end_of_epoch_callback": Scripted(1), "validation_metric": "f1"},
            "f1 is not among the scores returned: accuracy",
        ),
        ({"end_of_epoch_callback": Scripted(1, name="odd")}, "higher odd is better; give --validation-mode"),
        ({"end_of_epoch_callback": lambda model, epoch: 0.5}, "returned 0.5; return None, or numbers by name"),
        ({"end_of_epoch_callback": lambda model: None}, "can't be called"),
        ({"end_of_epoch_callback": "missing.py:score"}, "missing.py is not a Python file"),
        ({"early_stopping_patience": 1}, "nothing to select the best by"),
        ({"valid_data": examples(2), "validation_metric": "f1"}, "scores returned: loss"),
        ({"split": "9,1"}, "is for pretraining; finetuning takes --valid-data"),
        ({"valid_data": "dev.tsv"}, "mix files with datasets"),
    ],
)
def test_mistakes_are_named(keywords, message):
    with pytest.raises(InputError, match=message):
        tune("zero0", **keywords)


def test_neither_command_resumes_the_others_run_nor_another_global_batch(tmp_path):
    tune(save=tmp_path, epochs=1)
    before = contents(tmp_path)
    with pytest.raises(InputError, match="--global-batch-size was 4, and is now 2"):
        tune(save=tmp_path, global_batch_size=2)
    with pytest.raises(InputError, match="is a finetuning run"):
        megatrain.pretrain(model=Network, forward_step=mean_step, train_data=examples(9), save=tmp_path)
    with pytest.raises(InputError, match="epochs 2 is for finetuning"):
        megatrain.pretrain(epochs=2)
    assert contents(tmp_path) == before
