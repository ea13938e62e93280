"""Pretraining, finetuning and `evaluate` score on one path, so each has what the others have."""

import json
import math

import pytest

import megatrain
from megatrain import InputError
from megatrain.commands.main import main
from tests.helpers import TINY, evaluate, records, train, write_documents


def scripted(*scores):
    """A scorer that gives these scores in turn."""
    remaining = list(scores)
    return lambda model, epoch: {"accuracy": remaining.pop(0)}


def test_pretraining_stops_early_on_the_users_score_whether_or_not_it_is_interrupted(corpus, tmp_path, capsys):
    run = {"train_iters": 40, "eval_interval": 2, "early_stopping_patience": 2}
    whole = train(corpus, end_of_epoch_callback=scripted(0.1, 0.5, 0.4, 0.5, 0.9), **run)
    assert (whole.result.iteration, whole.result.best_iteration, whole.result.best_scores["accuracy"]) == (8, 4, 0.5)

    run |= {"save": tmp_path}
    first = train(corpus, end_of_epoch_callback=scripted(0.1, 0.5, 0.4), exit_interval=7, **run)
    second = train(corpus, end_of_epoch_callback=scripted(0.5, 0.9), **run)
    assert first.losses + second.losses == whole.losses
    assert [(each["accuracy"], each["loss"]) for each in records(tmp_path, "validation")] == list(
        zip([0.1, 0.5, 0.4, 0.5], whole.validations, strict=True)
    )
    assert [each["iteration"] for each in records(tmp_path, "test")] == [4]
    assert main(["logs", str(tmp_path)]) == 0
    assert "best accuracy 0.5000 at iteration 4" in capsys.readouterr().out


def test_a_pretraining_scorer_gets_the_scored_samples_and_loses_no_work_by_failing(corpus, tmp_path):
    def score(model, epoch, context):
        return {"own_loss": context.loss(context.valid_data), "has_no_epoch": epoch is None}

    run = {"train_iters": 4, "eval_interval": 2, "save": tmp_path}
    with pytest.raises(ZeroDivisionError):
        train(corpus, end_of_epoch_callback=lambda model, epoch: 1 / 0, **run)
    assert len(train(corpus, end_of_epoch_callback=score, **run).losses) == 2
    scored = records(tmp_path, "validation")
    assert [(each["iteration"], each["has_no_epoch"]) for each in scored] == [(2, 1), (4, 1)]
    assert [each["own_loss"] for each in scored] == pytest.approx([each["loss"] for each in scored])


def test_a_scorer_that_only_looks_leaves_the_choice_to_the_loss_and_the_last_iterations_are_logged(corpus, tmp_path):
    run = {"lr": 0, "eval_interval": 2, "log_interval": 3, "early_stopping_patience": 1, "save": tmp_path}
    result = train(corpus, end_of_epoch_callback=lambda model, epoch: None, **run).result
    assert (result.iteration, result.best_iteration) == (4, 2)
    assert [each["iteration"] for each in records(tmp_path, "train")] == [3, 4]


def test_early_stopping_needs_a_score(corpus):
    with pytest.raises(InputError, match="nothing to select the best by"):
        train(corpus, split="1,0,0", early_stopping_patience=2)


def test_finetuning_on_text_gives_the_bits_per_byte_of_pretraining_and_of_evaluate(corpus, tmp_path):
    texts = [f"{number} \u00d7 2 = {2 * number}" for number in range(40)]
    valid = write_documents(tmp_path / "sums.jsonl", texts)
    run = TINY | {"tokenizer": "byte", "valid_data": valid, "train_iters": 2, "save": tmp_path / "tuned"}
    for name in ["split", "eval_iters"]:
        run.pop(name, None)
    result = megatrain.finetune(train_data=corpus, validation_metric="bits_per_byte", **run)
    [record] = records(tmp_path / "tuned", "epoch")
    scores = evaluate(load=tmp_path / "tuned", data=valid, task="lm")
    expected = scores["loss"] * scores["total"] / (len("".join(texts).encode()) - 1) / math.log(2)
    found = [record["scores"], result.best_scores, scores, json.loads((tmp_path / "tuned/results.json").read_text())]
    assert [each["bits_per_byte"] for each in found] == pytest.approx([expected] * 4, rel=1e-5)

    run |= {"save": tmp_path / "pretrained", "load_pretrained": tmp_path / "tuned"}
    megatrain.pretrain(data_path=corpus, split="1,0,0", **run)
    before_training = records(tmp_path / "pretrained", "validation")[0]
    assert before_training["bits_per_byte"] == pytest.approx(expected, rel=1e-5)
    assert list(before_training["scored"].values()) == list(record["scored"].values())


def test_a_callback_is_shut_down_after_an_error(corpus):
    class Failing(megatrain.Callback):
        is_shut_down = False

        def on_iteration_end(self, trainer, result):
            raise KeyError("planted")

        def on_shutdown(self):
            self.is_shut_down = True

    with pytest.raises(KeyError, match="planted"):
        train(corpus, callbacks=[callback := Failing()])
    assert callback.is_shut_down
