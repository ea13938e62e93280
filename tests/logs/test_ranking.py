import json
import math
import shutil

import pytest
import torch

import megatrain
from megatrain.commands.main import main
from megatrain.models.calling import summed_loss
from tests.helpers import command, records, train
from tests.logs.writers import falling, log_of, write_run

WHOLE = {"eval_iters": 1000, "train_iters": 2, "micro_batch_size": 8, "engine": "ddp"}
TEXT = {"task": "lm", "count": 900, "tokens": "t", "text": "x", "context": 32}
ROWS = {"task": "classify", "count": 90, "tokens": "t", "text": "x"}


def compared(*runs):
    comparison = command("logs", *runs)["comparison"]
    ranking = comparison["ranking"]
    return ranking and (ranking["score"], [each["run"] for each in ranking["places"]]), " ".join(comparison["notes"])


def without_scored(run, copy):
    """Return a copy of a run's log, as a release wrote it that did not say what it scored."""
    copy.mkdir()
    shutil.copy(run / "config.json", copy)
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    (copy / "metrics.jsonl").write_text("".join(json.dumps(each | {"scored": None}) + "\n" for each in lines))
    return copy


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranked")
    for name, words in {"web": "naïve café 東京 talk ", "books": "one two "}.items():
        (folder / f"{name}.txt").write_text(words * 43)
    (folder / "held.txt").write_text("talk of café 東京 and two naïve ones\n" * 4)
    shutil.copy(folder / "held.txt", folder / "copy.txt")
    web, books, held, copy = (str(folder / f"{name}.txt") for name in ("web", "books", "held", "copy"))
    changes = {
        "web": {},
        "books": {"data_path": books, "valid_data": copy},
        "characters": {"tokenizer": "char", "seq_length": 7},
        "longer": {"seq_length": 23, "micro_batch_size": 1},
        "fewer": {"eval_iters": 1, "global_batch_size": 2, "micro_batch_size": 2},
        "slower": {"lr": 1e-4},
    }
    for name, own in changes.items():
        train(web, save=folder / name, **WHOLE | {"tokenizer": "byte", "valid_data": held} | own)
    return folder


@pytest.mark.parametrize(
    ("other", "score", "note"),
    [
        ("slower", "loss", ""),
        ("books", "held/loss", "the text is not the same"),
        ("characters", "held/bits_per_byte", "different contexts"),
        ("longer", "loss", "15 in A, 23 in B"),
        ("fewer", None, "the text is not the same"),
    ],
)
def test_real_runs_are_ranked_only_on_what_both_scored(runs, other, score, note):
    ranking, notes = compared(runs / "web", runs / other)
    assert note in notes
    if score is None:
        assert ranking is None
        return
    ours, theirs = (records(runs / name, "validation")[-1] for name in ("web", other))
    is_better = ours[score] < theirs[score.replace("held", "copy") if other == "books" else score]
    assert ranking == (score, [0, 1] if is_better else [1, 0])


def test_a_users_loss_is_not_compared_with_the_built_in_one_or_with_guessing(runs, tmp_path):
    def summed(model, batch):
        return summed_loss(model, batch)

    train(runs / "web.txt", save=tmp_path, forward_step=summed, **WHOLE | {"tokenizer": "byte", "train_iters": 20})
    ranking, notes = compared(runs / "web", tmp_path)
    assert (ranking, "computed by megatrain and by summed" in notes) == (None, True)
    assert "divergence" not in [each["kind"] for each in command("logs", tmp_path)["findings"]]


def test_a_stored_run_that_has_not_yet_scored_its_new_data_is_not_ranked(runs, tmp_path):
    old = without_scored(runs / "web", tmp_path / "old")
    changed = {"split": ["90,10,0", "80,10,10"], "valid_data": [["other.txt"], ["held.txt"]]}
    with (old / "metrics.jsonl").open("a") as file:
        print(json.dumps({"event": "resume", "iteration": 2, "changed": changed}), file=file)
    assert compared(old, runs / "slower")[0] is None


def test_a_test_says_what_it_scored(runs):
    web, slower, books = (records(runs / name, "test")[-1]["scored"] for name in ("web", "slower", "books"))
    assert web == slower
    assert web["test"]["tokens"] != books["test"]["tokens"]


@pytest.mark.slow
def test_what_was_scored_is_the_same_on_two_ranks(corpus, tmp_path, pair):
    train(corpus, save=tmp_path / "one")
    pair(train, corpus, save=tmp_path / "two")
    one, two = (records(tmp_path / name, "validation")[-1]["scored"] for name in ("one", "two"))
    assert one == two
    assert one["validation"].keys() >= {"tokens", "text"}


@pytest.mark.parametrize(
    ("other", "score", "note"),
    [("slower", "loss", ""), ("books", None, "not the same"), ("longer", None, "--seq-length is 15 and 23")],
)
def test_a_stored_run_is_judged_by_its_config(runs, tmp_path, other, score, note):
    ranking, notes = compared(without_scored(runs / "web", tmp_path / "old"), runs / other)
    assert (ranking and ranking[0], note in notes) == (score, True)


def test_the_text_and_the_page_name_no_winner_either(runs, tmp_path, capsys):
    pair = [str(runs / "web"), str(runs / "fewer")]
    (note, *_) = command("logs", *pair)["comparison"]["notes"]
    assert main(["logs", *pair, "--html", str(tmp_path / "page.html")]) == 0
    for shown in (capsys.readouterr().out, (tmp_path / "page.html").read_text()):
        assert note in " ".join(shown.split())
        assert ("not ranked" in shown, "best first" in shown, "Validation loss" in shown) == (True, False, False)


def test_other_trainers_logs_are_not_known_to_be_comparable(tmp_path):
    for name, loss in {"a": 3, "b": 2}.items():
        (tmp_path / name).write_text(log_of("megatron-lm", falling(4, validation=lambda n, loss=loss: loss)))
    comparison = command("logs", tmp_path / "a", tmp_path / "b")["comparison"]
    assert [each["value"] for each in comparison["ranking"]["places"]] == [2, 3]
    assert "not known" in comparison["notes"][0]


DPO = ROWS | {"task": "dpo", "settings": {"dpo_beta": 0.1, "reference": "r"}}
COPA = {"task": "benchmark", "text": "copa", "settings": {"num_fewshot": 0}}


@pytest.mark.parametrize(
    ("scored", "change", "names", "ranked_by"),
    [
        (ROWS, {"tokens": "other"}, ["loss", "accuracy"], "loss"),
        (ROWS, {"tokens": "other", "text": "other"}, ["accuracy"], None),
        (ROWS | {"task": "sft"}, {"tokens": "other"}, ["loss", "rougeL"], "rougeL"),
        (ROWS, {"task": "sft"}, ["loss"], None),
        (DPO, {"settings": {"dpo_beta": 0.5, "reference": "r"}}, ["loss", "reward_accuracy"], "reward_accuracy"),
        (DPO, {"settings": {"dpo_beta": 0.1, "reference": "s"}}, ["loss", "reward_accuracy"], None),
        (COPA, {}, ["copa/acc"], "copa/acc"),
        (COPA, {"settings": {"num_fewshot": 5}}, ["copa/acc"], None),
        ({"task": "lm"}, {}, ["loss"], "loss"),  # which is not known, and has a note
    ],
)
def test_each_score_needs_what_it_depends_on(tmp_path, scored, change, names, ranked_by):
    for run, own in {"a": scored, "b": scored | change}.items():
        epoch = {"event": "epoch", "iteration": 10, "scores": dict.fromkeys(names, 0.5), "scored": {"copa": own}}
        write_run(tmp_path / run, [1.0], more=[epoch])
    ranking, _ = compared(tmp_path / "a", tmp_path / "b")
    assert (ranking and ranking[0]) == ranked_by


def test_a_users_examples_are_known_by_content_within_rounding(tmp_path):
    inputs = torch.randn(12, 3, generator=torch.Generator().manual_seed(0))
    for name, held in {"a": inputs, "rounded": inputs * (1 + 2e-7), "other": inputs + 0.1}.items():
        megatrain.finetune(
            model=torch.nn.Linear(3, 1),
            forward_step=lambda model, batch: model(batch["x"]).square().mean(),
            train_data=[{"x": x} for x in inputs],
            valid_data=[{"x": x} for x in held],
            save=tmp_path / name,
            **{"epochs": 1, "global_batch_size": 4, "precision": "fp32", "engine": "ddp"},
        )
    assert compared(tmp_path / "a", tmp_path / "rounded")[0][0] == "loss"
    assert compared(tmp_path / "a", tmp_path / "other")[0] is None


def validation(iteration, loss, scored=None):
    return {"event": "validation", "iteration": iteration, "loss": loss, "scored": scored and {"validation": scored}}


OTHER_TEXT = TEXT | {"tokens": "u", "text": "y"}


@pytest.mark.parametrize(
    ("before", "start", "after", "best"),
    [
        (TEXT, {}, OTHER_TEXT, [40, 3]),
        (TEXT, {"changed": {"global_batch_size": [8, 16]}}, TEXT, [20, 1]),
        (None, {"changed": {"data_path": [["a"], ["b"]]}}, None, [40, 3]),
        (None, {"changed": {"eval_iters": [1, 2]}}, TEXT, [40, 3]),
        (None, {"changed": {"lr": [1, 2]}}, TEXT, [20, 1]),
        (TEXT, {"event": "rollback", "iteration": 10}, TEXT, [40, 3]),
    ],
)
def test_a_best_is_of_the_latest_data_and_was_not_undone(tmp_path, before, start, after, best):
    start = {"event": "resume", "iteration": 20} | start
    write_run(tmp_path, [2.0], more=[validation(20, 1, before), start, validation(40, 3, after)])
    assert command("logs", tmp_path)["summary"]["best_validation"] == best


def test_a_run_with_no_score_is_named_and_a_training_loss_ranks_nothing(tmp_path):
    for name, loss in {"a": 3, "b": math.nan, "c": 2}.items():
        write_run(tmp_path / name, [1.0], more=[validation(10, loss, TEXT)])
    write_run(tmp_path / "d", [0.1])
    ranking, notes = compared(*(tmp_path / name for name in "abcd"))
    assert (ranking, "B has no" in notes, "D has no" in notes) == (("loss", [2, 0]), True, True)
    assert compared(tmp_path / "a", tmp_path / "d")[0] is None
