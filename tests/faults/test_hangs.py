"""One rank hangs or fails, and the others wait for it."""

import threading
import time

import pytest

from megatrain.distributed.ranks import join
from megatrain.training.watchdog.watchdog import StatusStore, Watchdog
from tests.helpers import records, train

SHORT = {"distributed_timeout_minutes": 0.1}


@pytest.mark.parametrize(("late", "stage"), [(1, 3), (0, 2)])
def test_the_watchdog_names_the_late_rank_and_prints_every_stack(start, run, late, stage):
    job = start(fault=f"dawdle {late} 3", zero_stage=stage, **SHORT)
    assert job.exit_codes() == [1, 1]
    for text in (job.output, (run / "train.log").read_text()):
        assert text.count(f"no progress for 0.1 minutes: rank {late} is late (process {job.ranks[late].pid} ") == 1
        assert all(part in text for part in ["stack of rank 0", "stack of rank 1", "in dawdle"])


@pytest.mark.parametrize("late", [0, 1])
def test_a_frozen_rank_is_named_too(start, late):
    job = start(fault=f"freeze {late} 3", **SHORT)
    assert job.exit_code(1 - late) == 1
    assert f"rank {late} is late, and gave no answer" in job.output


@pytest.mark.parametrize("failing", [0, 1])
def test_an_error_in_one_ranks_pass_stops_both_with_that_error_and_the_last_save_stands(start, run, failing):
    job = start(fault=f"fail {failing} 3", zero_stage=2, save_interval=2)
    assert job.exit_codes() == [1, 1]
    assert f"on rank {failing}: ZeroDivisionError('my own mistake')" in job.output
    assert job.output.count("Traceback") == 1
    assert (run / "latest").read_text() == "global_step2"


def slurm_variables(rank, size, port):
    return {"SLURM_PROCID": rank, "SLURM_LOCALID": rank, "SLURM_NTASKS": size, "MASTER_PORT": port}


def test_ranks_find_each_other_by_slurms_variables(start, run, corpus, pair):
    job = start(variables=slurm_variables)
    assert job.exit_codes() == [0, 0], job.output
    assert [entry["loss"] for entry in records(run, "train")] == pair(train, corpus, micro_batch_size=4).losses


def test_the_watchdog_leaves_no_thread_inside_torch(monkeypatch):
    is_reading = threading.Event()

    def slow_read(self, key):
        is_reading.set()
        time.sleep(0.3)

    monkeypatch.setattr(StatusStore, "read", slow_read)
    with Watchdog(join(), minutes=1, note=print):
        assert is_reading.wait(30)
    assert "megatrain-watchdog" not in [thread.name for thread in threading.enumerate()]
