"""A save that is cut short, and a checkpoint that is damaged afterwards."""

import signal

from tests.helpers import command, records, train

RUN = {"zero_stage": 2, "save_interval": 2, "eval_iters": 0, "log_interval": 100, "save_buffer_mb": 0}


def test_when_one_ranks_disk_fills_both_exit_1_naming_the_path_and_cause(start, run):
    job = start(fault="fill_the_disk 1 3", hidden_size=36, **RUN)
    assert job.exit_codes() == [1, 1]
    assert f"on rank 1: could not write {run}" in job.output
    assert "too large" in job.output
    assert [command("logs", run)["ending"][key] for key in ("kind", "rank")] == ["disk-full", 1]
    assert (run / "latest").read_text() == "global_step2"
    assert not list(run.glob("*step4*"))


def test_after_a_kill_inside_a_save_and_damage_to_the_one_before_the_run_goes_on(start, run, corpus, pair):
    job = start(fault="die_in_the_next_save 0 5", **RUN)
    assert job.exit_codes() == [-signal.SIGKILL, 1]
    assert (run / ".global_step6.tmp").is_dir()
    (damaged := run / "global_step4/rank00001-000.safetensors").write_bytes(b"cut")

    job = start(**RUN | {"log_interval": 1, "task": "lm"})
    assert job.exit_codes() == [0, 0]
    assert f"warning: passing over a damaged checkpoint: {damaged} has 3 bytes" in job.output
    assert (run / "global_step4.damaged").is_dir()
    unbroken = pair(train, corpus, "zero2", micro_batch_size=4)
    assert [entry["loss"] for entry in records(run, "train")][1:] == unbroken.losses[3:]
