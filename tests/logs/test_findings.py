import json
import random
import time

import pytest
from torch.utils.data import default_collate

import megatrain
from megatrain import InputError
from megatrain.distributed.ranks import join
from megatrain.models.calling import summed_loss
from tests.helpers import command, records, train
from tests.logs.test_reading import read
from tests.logs.writers import DIALECTS, falling, log_of

RUN = {"train_iters": 24, "log_interval": 2, "eval_iters": 0}


def kinds(found):
    return [finding["kind"] for finding in found["findings"]]


def pause(name, ms):
    return lambda n: ["(min, max) time across ranks (ms):", f"    {name + ' ':.<48}: ({ms:.2f}, {ms:.2f})"]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_healthy_log_has_no_finding_and_its_warm_up_stands_apart(tmp_path, dialect):
    chance = random.Random(0)
    changes = {
        "loss": lambda n: 2 + 9 / (1 + n) + chance.gauss(0, 0.1),
        "forward": lambda n: chance.uniform(110, 130) + 3000 * (n == 0),
        "scale": lambda n: max(2.0**14, 2.0 ** (32 - 6 * n)),
        "memory": lambda n: 1500 + min(n, 3) * 100,
    }
    found = read(tmp_path, log_of(dialect, falling(200, **changes)))
    assert kinds(found) == []
    assert max(timer["p95"] for timer in found["timers"]) < 380
    assert found["summary"]["wall"]["warm_up"] == pytest.approx(3 if dialect == "deepspeed" else 30, rel=0.01)


@pytest.mark.parametrize(
    ("kind", "changes", "evidence", "flag"),
    [
        ("data", {"data": lambda n: 100}, "batch-generator takes 100.0 ms", "--num-workers"),
        ("communication", {"reduce": lambda n: 200}, "grads-all-reduce takes 198.0 ms", "--global-batch-size"),
        ("optimizer", {"optimizer": lambda n: 500}, "optimizer takes 495.0 ms", "--deepspeed_config"),
        ("saving", {"more": pause("save-checkpoint", 3000)}, "once in 10 iterations", "--save-interval"),
        ("evaluation", {"more": pause("evaluate", 3000)}, "42% of the running time", "--eval-interval"),
        ("slowdown", {"backward": lambda n: 251 + 5 * n}, "grew most, by 300.0 ms", "--exit-interval"),
        ("memory", {"memory": lambda n: 1500 + 10 * n}, "to 2,290 MB", "--exit-interval"),
        ("loss-spike", {"loss": lambda n: 7 if n in (50, 51) else 3}, "to 7 at iteration 510.", "--lr"),
        (
            "loss-spike",
            {"loss": lambda n: float("nan") if n == 71 else 9 - n / 20},
            "not a number at iteration 720",
            "--lr",
        ),
        ("loss-scale", {"scale": lambda n: 2.0 ** min(15, 80 - n)}, "from 32,768 to 2", "--bf16"),
    ],
)
def test_each_fault_is_found_alone_with_its_evidence(tmp_path, kind, changes, evidence, flag):
    (finding,) = read(tmp_path, log_of("megatron-deepspeed", falling(80, **changes)))["findings"]
    assert finding["kind"] == kind
    assert evidence in finding["evidence"]
    assert flag in finding["advice"]


def test_findings_are_ranked_by_the_time_lost(tmp_path):
    changes = {"data": lambda n: 100, "more": pause("save-checkpoint", 2000), "memory": lambda n: 1500 + 50 * n}
    found = read(tmp_path, log_of("megatron-lm-v2", falling(20, **changes)))
    assert [(each["kind"], each["seconds_lost"]) for each in found["findings"]] == [
        ("saving", 40),
        ("data", 20),
        ("memory", 0),
    ]


def test_megatrons_extremes_show_a_slow_rank(tmp_path):
    found = read(tmp_path, log_of("megatron-deepspeed", falling(9)).replace("(119.21,", "(20.00,"))
    assert kinds(found) == ["slow-rank"]


def slow_collate(samples):
    time.sleep(0.06)
    return default_collate(samples)


def slow_on_the_last_rank(model, batch):
    with megatrain.timer("nap"):
        time.sleep(0.05 * join().rank)
    return summed_loss(model, batch) / batch["labels"].numel()


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.slow
def test_a_real_healthy_run_has_no_finding_of_its_own_and_its_timers_cover_it(corpus, tmp_path, on, ranks):
    on(ranks)(train, corpus, "zero2", save=tmp_path, **RUN | {"train_iters": 60, "save_interval": 40})
    found = command("logs", tmp_path)
    assert set(kinds(found)) <= {"slowdown", "slow-rank", "slow-link", "communication"}  # from tests beside it
    assert 0.95 <= found["summary"]["timed_share"] <= 1.02


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.slow
def test_a_real_slow_loader_is_the_first_finding(corpus, tmp_path, on, ranks):
    on(ranks)(train, corpus, save=tmp_path, collate_fn=slow_collate, **RUN | {"train_iters": 16})
    assert kinds(command("logs", tmp_path))[0] == "data"


@pytest.mark.parametrize("config", ["zero0", "zero2", "zero3"])
@pytest.mark.slow
def test_a_real_slow_rank_is_the_first_finding_by_name(corpus, tmp_path, pair, config):
    pair(train, corpus, config, save=tmp_path, forward_step=slow_on_the_last_rank, **RUN)
    for source in (tmp_path, tmp_path / "train.log"):
        first = command("logs", source)["findings"][0]
        assert (first["kind"], first["rank"], first["title"]) == ("slow-rank", 1, "Rank 1 is slow")


def test_real_saves_at_every_iteration_are_the_first_finding(corpus, tmp_path):
    train(corpus, save=tmp_path, save_interval=1, keep_last=1, global_batch_size=2, **RUN | {"train_iters": 60})
    assert kinds(command("logs", tmp_path))[0] == kinds(command("logs", tmp_path / "train.log"))[0] == "saving"


def test_users_timers_are_logged_inside_ours_and_not_in_evaluation(corpus, tmp_path):
    class Timed(megatrain.Callback):
        @megatrain.timer("upload v2")
        def on_iteration_begin(self, trainer):
            with megatrain.timer("step"):
                time.sleep(0.01)

    def forward_step(model, batch):
        with megatrain.timer("scoring" if not model.training else "nap"):
            return slow_on_the_last_rank(model, batch)

    train(corpus, save=tmp_path, forward_step=forward_step, callbacks=[Timed()], eval_interval=2, exit_interval=5)
    train(corpus, save=tmp_path, forward_step=forward_step, callbacks=[Timed()], eval_interval=2)
    found = command("logs", tmp_path)
    parents = {timer["name"]: timer["parent"] for timer in found["timers"] if timer["parent"] is not None}
    assert parents == {
        "nap": "forward",
        "data loader": "batch generator",
        "upload v2": "callbacks",
        "step": "upload v2",
    }
    assert found["timers_ms"]["callbacks"] > found["timers_ms"]["step"] >= 10
    text = command("logs", tmp_path / "train.log")
    assert text["timers_ms"] == pytest.approx(found["timers_ms"], abs=0.01)
    assert text["summary"]["restarts"] == found["summary"]["restarts"] == 1


@pytest.mark.parametrize("name", ["forward", "a | b", ""])
def test_a_timers_name_must_fit_the_log(corpus, name):
    with megatrain.timer(name), pytest.raises(InputError, match="can't name a timer"):
        train(corpus, forward_step=megatrain.timer(name)(slow_on_the_last_rank))


def test_a_trace_holds_the_chosen_iterations_under_the_timers_names(corpus, tmp_path):
    curve = train(corpus, save=tmp_path, forward_step=slow_on_the_last_rank, profile_iterations=["3-4", "10-20"])
    traces = sorted((tmp_path / "profile").iterdir())
    assert [path.name for path in traces] == ["iterations-10-10-rank0.json", "iterations-3-4-rank0.json"]
    names = [event["name"] for event in json.loads(traces[1].read_text())["traceEvents"]]
    assert [names.count(name) for name in ("optimizer", "data loader", "backward", "nap")] == [2, 2, 8, 8]
    assert curve.losses == train(corpus, forward_step=slow_on_the_last_rank).losses


def test_weights_and_biases_gets_the_curves_of_one_run_across_a_resume(corpus, tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    places = {f"WANDB_{name}_DIR": str(tmp_path / "home") for name in ("CONFIG", "CACHE", "DATA")}
    for name, value in {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", **places}.items():
        monkeypatch.setenv(name, value)
    run = tmp_path / "run"
    try:
        for _ in range(2):
            train(corpus, save=run, wandb_project="bard", wandb_exp_name="first try", exit_interval=5)
    finally:
        wandb.teardown()
    files = list(run.glob("wandb/offline-run-*/*.wandb"))
    assert {path.name for path in files} == {f"run-{(run / 'wandb-id.txt').read_text()}.wandb"}
    content = b"".join(path.read_bytes() for path in files)
    assert all(text in content for text in (b"bard", b"first try", b"validation/loss", b"timers_ms/forward"))
    assert sum(repr(record["loss"]).encode() in content for record in records(run, "train")) >= 9  # one may span blocks


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"profile_iterations": "3"}, "add --save or --profile-dir"),
        ({"profile_iterations": "x"}, "--profile-iterations x is no iteration"),
        ({"profile_iterations": "3", "profile_dir": "p", "profile_ranks": 1}, "its last is 0"),
        ({"wandb_exp_name": "x"}, "add --wandb-project"),
    ],
)
def test_flags_with_nothing_to_act_on_are_refused(corpus, keywords, message):
    with pytest.raises(InputError, match=message):
        train(corpus, **keywords)
