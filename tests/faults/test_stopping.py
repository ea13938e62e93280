"""Signals, time limits, dead launchers and kills."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

import megatrain
from megatrain import InputError
from megatrain.distributed.launch import is_alive
from tests.commands.test_pretrain import SCRIPTS
from tests.faults.processes import FAULTY, wait_until
from tests.helpers import ROOT, TINY, command, flags, records, train
from tests.pair import free_port

ENDLESS = {"train_iters": 10**6}


def saved_at(run):
    return int((run / "latest_checkpointed_iteration.txt").read_text())


@pytest.mark.parametrize(
    ("number", "rank"),
    [(signal.SIGTERM, 1), (signal.SIGINT, 0), pytest.param(signal.SIGUSR1, 1, marks=pytest.mark.slow)],
)
def test_a_signal_to_one_rank_makes_all_save_and_exit_0(start, run, corpus, pair, number, rank):
    job = start(zero_stage=2, **ENDLESS)
    job.wait_for("iteration        3/")
    job.send(number, rank)
    assert job.exit_codes() == [0, 0], job.output
    stop = records(run, "train")[-1]["iteration"]
    assert saved_at(run) == stop
    assert f"stopped at iteration {stop} ({number.name})" in job.output
    assert [command("logs", run)["ending"][key] for key in ("kind", "rank")] == ["signal", rank]
    same = {"train_iters": stop + 2, "micro_batch_size": 4}
    assert pair(train, corpus, "zero2", save=run, **same).steps == pair(train, corpus, "zero2", **same).steps[-2:]


def train_with_a_signal_inside_the_vote(corpus):
    class Signalled(megatrain.Callback):
        def on_train_begin(self, trainer):
            passed = trainer.votes.passed

            def late(name):
                agreed = passed(name)
                if trainer.rank == 0 and trainer.progress.iteration == 2:
                    trainer.stop()
                return agreed

            trainer.votes.passed = late

    return train(corpus, callbacks=[Signalled()]).result.iteration


def test_a_signal_that_comes_while_the_ranks_vote_waits_for_the_next_vote(corpus, pair):
    assert pair.each(train_with_a_signal_inside_the_vote, corpus) == [3, 3]


def test_data_workers_leave_the_stopping_to_their_rank(start, run):
    job = start(ranks=1, num_workers=2, **ENDLESS)
    job.wait_for("iteration        3/")
    workers = psutil.Process(job.ranks[0].pid).children()
    for worker in workers:
        worker.terminate()
    job.wait_for(f"iteration {len(records(run, 'train')) + 20:8d}/")
    job.send(signal.SIGTERM)
    assert (len(workers), job.exit_codes()) == (2, [0])


def test_a_second_ctrl_c_stops_at_once_even_inside_a_collective(start, run):
    job = start(fault="dawdle 1 3", **ENDLESS)
    job.wait_for("dawdling")
    job.send(signal.SIGINT)
    job.wait_for("a second SIGINT")
    time.sleep(0.2)
    job.send(signal.SIGINT, 1)
    job.send(signal.SIGINT)
    time.sleep(0.2)
    assert job.exit_code(0) == 130
    job.send(signal.SIGINT, 1)
    assert job.exit_code(1) == 130
    assert not (run / "latest").exists()


def test_the_callers_handlers_come_back(corpus):
    class Interrupt(megatrain.Callback):
        def on_iteration_end(self, trainer, result):
            os.kill(os.getpid(), signal.SIGTERM)

    before = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    assert train(corpus, callbacks=[Interrupt()]).result.iteration == 1
    assert (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)) == before


def test_the_time_limit_leaves_room_for_the_save(corpus, run, monkeypatch):
    monkeypatch.setattr("megatrain.training.callbacks.checkpoint_manager._SLOW_DISK_BYTES_PER_SECOND", 1)
    assert train(corpus, save=run, exit_duration_in_mins=60).result.iteration == saved_at(run) == 1
    assert train(corpus, exit_duration_in_mins=60).result.iteration == 10


def test_the_lock_keeps_a_second_job_out_and_ends_with_a_killed_one(start, corpus, run):
    job = start(ranks=1, fault="slow 0 1", save_interval=2, num_workers=1, **ENDLESS)
    job.wait_for("successfully saved")
    with pytest.raises(InputError, match=f"locked by another job .process {job.ranks[0].pid} on"):
        train(corpus, save=run)
    job.kill()
    assert train(corpus, task="lm", save=run, train_iters=saved_at(run) + 4).steps


def launched(launcher, options, corpus, run, fault, **keywords):
    words = flags(data_path=corpus, save=run, task=FAULTY, **TINY | {"micro_batch_size": 4} | keywords)
    command = [SCRIPTS / launcher, *options, "--master_port", str(free_port()), "launch/pretrain.py", *words]
    variables = os.environ | {"FAULT": fault, "FAULT_MARK": str(run.parent / "died")}
    return subprocess.Popen(
        command, cwd=ROOT, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


@pytest.mark.usefixtures("pair")
@pytest.mark.slow
def test_ranks_whose_launcher_has_died_save_and_leave(corpus, run):
    launcher = launched("deepspeed", ["--num_gpus", "2"], corpus, run, "slow 0 1", **ENDLESS)
    assert any("iteration        2/" in line for line in launcher.stdout)
    orphans = psutil.Process(launcher.pid).children(recursive=True)
    launcher.kill()
    launcher.stdout.close()
    try:
        wait_until(lambda: not any(map(is_alive, orphans)))
    finally:
        for orphan in filter(is_alive, orphans):
            orphan.kill()
        launcher.wait()
    assert "(the launcher has died)" in (run / "train.log").read_text()
    assert saved_at(run) == records(run, "train")[-1]["iteration"]


@pytest.mark.slow
def test_torchrun_restarts_a_killed_run_on_the_same_curve(corpus, run, pair):
    options = ["--nproc-per-node", "2", "--max-restarts", "1"]
    launcher = launched("torchrun", options, corpus, run, "die_once 1 8", save_interval=2)
    output, _ = launcher.communicate(timeout=300)
    assert (launcher.returncode, len(records(run, "resume"))) == (0, 1), output
    losses = {entry["iteration"]: entry["loss"] for entry in records(run, "train")}
    assert list(losses.values()) == pair(train, corpus, micro_batch_size=4).losses


@pytest.mark.usefixtures("pair")
@pytest.mark.slow
def test_kills_inside_saves_leave_every_loss_and_weight_as_it_was(tmp_path):
    (text := tmp_path / "numbers.txt").write_text(" ".join(str(number**2) for number in range(3000)))
    command = [sys.executable, ROOT / "benchmarks/kills.py", text, "--kills", "2"]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert report["largest_loss_difference"] == 0
    assert all(report[fact] for fact in ["every_iteration_logged", "final_tensors_identical", "same_best"])
