import os
import signal
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatrain import InputError
from megatrain.distributed.launch import first_host, from_slurm, tasks_per_node
from tests.helpers import ROOT

TASK = {
    "SLURM_PROCID": "17",
    "SLURM_LOCALID": "1",
    "SLURM_NODEID": "2",
    "SLURM_STEP_NUM_TASKS": "20",
    "SLURM_STEP_TASKS_PER_NODE": "8(x2),4",
    "SLURM_STEP_NODELIST": "gpu[03-04,09]",
    "SLURM_JOB_ID": "1",
    "ENVIRONMENT": "BATCH",
}


def test_a_task_of_srun_is_a_rank_and_nothing_else_is():
    assert list(from_slurm(TASK).values()) == ["17", "20", "1", "4", "gpu03", "20016"]
    assert from_slurm(TASK | {"MASTER_ADDR": "mine"})["MASTER_ADDR"] == "mine"
    assert not from_slurm(TASK | {"WORLD_SIZE": "2"})
    assert not from_slurm({"SLURM_PROCID": "0", "SLURM_NTASKS": "8", "ENVIRONMENT": "BATCH"})
    assert not from_slurm({"SLURM_NTASKS": "8"})
    with pytest.raises(InputError, match="Slurm's variables"):
        from_slurm(TASK | {"SLURM_NODEID": "7"})


NUMBERS = st.lists(st.from_regex(r"[0-9]{1,3}(-[0-9]{1,3})?", fullmatch=True), min_size=1, max_size=3)
HOSTS = st.lists(st.from_regex(r"[a-z][a-z0-9.-]{0,4}", fullmatch=True) | NUMBERS, min_size=1, max_size=4)


@given(st.lists(HOSTS, min_size=1, max_size=3))
def test_the_first_host_of_any_list(groups):
    written = ["".join(part if isinstance(part, str) else f"[{','.join(part)}]" for part in group) for group in groups]
    first = "".join(part if isinstance(part, str) else part[0].split("-")[0] for part in groups[0])
    assert first_host(",".join(written)) == first


@given(st.lists(st.tuples(st.integers(1, 99), st.integers(1, 5)), min_size=1))
def test_tasks_per_node(runs):
    text = ",".join(f"{tasks}(x{nodes})" if nodes > 1 else str(tasks) for tasks, nodes in runs)
    assert tasks_per_node(text) == [tasks for tasks, nodes in runs for _ in range(nodes)]


def submit(folder, step, warn=False):
    """Runs the batch script with stand-ins for Slurm's programs. Gives its exit code, and whether it requeued."""
    for name, body in [("srun", step), ("scontrol", 'echo "$@"')]:
        (folder / name).write_text(f"#!/bin/bash\n{body}\n")
        (folder / name).chmod(0o755)
    variables = os.environ | {"PATH": f"{folder}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    with subprocess.Popen(
        [ROOT / "launch/pretrain.slurm"], cwd=folder, env=variables, stdout=subprocess.PIPE
    ) as script:
        if warn:
            script.stdout.readline()
            script.send_signal(signal.SIGUSR1)
        return script.wait(60), b"requeue 7" in script.stdout.read()


def test_the_script_requeues_at_the_time_limit_and_after_a_few_failures(tmp_path):
    assert submit(tmp_path, "exit 0") == (0, False)
    assert submit(tmp_path, "exit 2") == (2, False)
    until_warned = "trap 'sleep 0.2; exit 0' USR1; sleep 0.2; echo ready; while :; do sleep 0.05; done"
    assert submit(tmp_path, "exit 1") == (1, True)
    assert submit(tmp_path, until_warned, warn=True) == (0, True)
    assert [submit(tmp_path, "exit 1")[1] for _ in range(3)] == [True, True, False]
