"""`replay`, and `verify` on a bitwise run."""

import json
import shutil

import pytest

from megatrain.commands.main import main
from tests.engine.bitwise.runs import RUN, Planting, trained, tuned
from tests.helpers import TINY, command, contents, flags, records, write_rows


def replayed(capsys, run, *words):
    capsys.readouterr()
    code = main(["replay", str(run), "--json", *map(str, words)])
    said = capsys.readouterr()
    return code, json.loads(said.out or "null"), said.err


@pytest.mark.slow
def test_one_rank_confirms_a_run_of_four_and_changes_nothing(four, corpus, tmp_path, capsys):
    four(trained, corpus, "zero3", run := tmp_path / "run", save_interval=2, skip_iterations="4", precision="bf16")
    before = contents(run)
    digests = [record["digest"] for record in records(run, "train")]
    assert len(set(digests)) == 5 and digests[2] == digests[3]
    for words, first, last in [
        ([], 4, 6),
        (["--iteration", 3, "--engine", "ddp"], 2, 3),
        (["--from-iteration", 0], 0, 6),
    ]:
        code, facts, _ = replayed(capsys, run, *words)
        assert (code, facts["from_iteration"], facts["digest"]) == (0, first, digests[last - 1])
    assert contents(run) == before


def test_it_names_the_iteration_at_which_one_rank_computed_wrongly(four, corpus, tmp_path, capsys):
    four(trained, corpus, "zero2", run := tmp_path / "run", callbacks=[Planting(4, 1.001, rank=2)])
    shutil.rmtree(run / "global_step3", ignore_errors=True)
    code, facts, said = replayed(capsys, run)
    assert (code, facts["agrees_up_to"], facts["departs_at"]) == (1, 3, 4)
    assert "departs at iteration 4" in said and "computed wrongly" in said


def test_it_follows_the_settings_of_each_start(corpus, tmp_path, capsys):
    trained(corpus, "zero0", run := tmp_path / "run", exit_interval=3, save_interval=3)
    trained(corpus, "zero1", run, lr=0.002, reset_lr_schedule=True, save_interval=1)
    assert [replayed(capsys, run, "--iteration", iteration)[0] for iteration in (3, 4, 6)] == [0, 0, 0]
    code, _, said = replayed(capsys, run, "--from-iteration", 0)
    assert code == 2 and "changed --lr" in said and "use --from-iteration 3" in said
    trained(corpus, "zero0", run, lr=0.002, train_iters=7, keep_last=1, bitwise=False)
    assert replayed(capsys, run, "--iteration", 2)[0] == 0


def test_it_follows_a_branch_and_what_was_left_out_after_the_last_checkpoint(corpus, tmp_path, capsys):
    trained(corpus, "zero0", tmp_path / "trunk", exit_interval=2, bitwise=False)
    trained(corpus, "zero0", run := tmp_path / "run", load=tmp_path / "trunk", skip_iterations="4", eval_iters=0)
    shutil.rmtree(run / "global_step6")
    code, facts, _ = replayed(capsys, run)
    assert (code, facts["from_iteration"], facts["iteration"]) == (0, 2, 6)


def test_it_replays_finetuning(corpus, tmp_path, capsys):
    trained(corpus, "zero0", tmp_path / "base", train_iters=1)
    rows = write_rows(tmp_path / "rows.jsonl", [{"text": "the" + " e" * (n % 4), "label": n % 2} for n in range(11)])
    data = dict.fromkeys(["train-data", "valid-data", "test-data"], rows) | {"load-pretrained": tmp_path / "base"}
    run = flags(**data, task="classify", bitwise=True, epochs=2, save=tmp_path / "run")
    assert main(["finetune", *run, "--lora-rank", "2", "--global-batch-size", "4"]) == 0
    capsys.readouterr()
    assert [replayed(capsys, tmp_path / "run", *words)[0] for words in ([], ["--from-iteration", 0])] == [0, 0]
    trained(corpus, "zero0", tmp_path / "base", train_iters=3)
    assert replayed(capsys, tmp_path / "run", "--from-iteration", 0)[0] == 0
    shutil.rmtree(tmp_path / "run/base_weights")
    assert "--load-pretrained has changed" in replayed(capsys, tmp_path / "run", "--from-iteration", 0)[2]


def test_what_cannot_be_replayed_gets_a_reason(corpus, tmp_path, capsys):
    trained(corpus, "zero0", tmp_path / "plain", train_iters=1, bitwise=False)
    trained(corpus, "zero0", run := tmp_path / "run", train_iters=4, log_interval=2, eval_iters=0)
    tuned("zero0", tmp_path / "own")
    assert "only a run with --bitwise" in replayed(capsys, tmp_path / "plain")[2]
    assert "no digest at iteration 3; try 2 or 4" in replayed(capsys, run, "--iteration", 3)[2]
    assert "as Python objects" in replayed(capsys, tmp_path / "own")[2]
    shutil.rmtree(run / "global_step4")
    config = json.loads((run / "config.json").read_text())
    config["stretches"][0]["request"]["model"] = "planted.py:build"
    (run / "config.json").write_text(json.dumps(config))
    assert "runs no code that a run folder names" in replayed(capsys, run)[2]


@pytest.mark.slow
def test_verify_checks_the_bits(corpus):
    run = {name.replace("_", "-"): value for name, value in (TINY | RUN).items()}
    facts = command("verify", "--ranks", 1, 3, "--zero-stages", 0, 3, "--iterations", 4, "--data-path", corpus, **run)
    notes = [each["note"] for each in facts["comparisons"]]
    assert facts["passed"] and notes.count("the same bits") == 5
