"""Reads Slurm's rank variables, and finds the launcher that this process should not outlive."""

import os
import re
import signal
import socket
from collections.abc import Mapping
from contextlib import suppress
from pathlib import PurePath

import psutil

from megatrain.errors import InputError

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)
_PROGRAMS = {"slurmstepd", "mpirun", "orted", "prted"}
_SCRIPTS = {"deepspeed", "ds", "torchrun", "deepspeed.launcher.launch", "torch.distributed.run"}


def from_slurm(environment: Mapping[str, str]) -> dict[str, str]:
    """Return torch's rank variables for an `srun` task, or none under a launcher or in a batch script."""
    size = environment.get("SLURM_STEP_NUM_TASKS")
    if size is None and environment.get("ENVIRONMENT") != "BATCH":
        size = environment.get("SLURM_NTASKS")
    if "WORLD_SIZE" in environment or "SLURM_PROCID" not in environment or size is None or size == "1":
        return {}
    slurm = {name.removeprefix("SLURM_"): value for name, value in environment.items() if name.startswith("SLURM_")}
    try:
        counts = tasks_per_node(slurm.get("STEP_TASKS_PER_NODE") or slurm.get("TASKS_PER_NODE") or size)
        hosts = slurm.get("STEP_NODELIST") or slurm.get("JOB_NODELIST") or slurm.get("NODELIST") or "127.0.0.1"
        # Below the range from which Linux picks ports, and different for jobs and steps that share a node.
        port = 20000 + (int(slurm.get("JOB_ID", 0)) * 16 + int(slurm.get("STEP_ID", 0))) % 10000
        return {
            "RANK": str(int(slurm["PROCID"])),
            "WORLD_SIZE": str(int(size)),
            "LOCAL_RANK": str(int(slurm.get("LOCALID", slurm["PROCID"]))),
            "LOCAL_WORLD_SIZE": str(counts[int(slurm.get("NODEID", 0))]),
            "MASTER_ADDR": environment.get("MASTER_ADDR") or first_host(hosts),
            "MASTER_PORT": environment.get("MASTER_PORT") or str(port),
        }
    except (ValueError, IndexError) as error:
        raise InputError(f"Slurm's variables can't be read ({error}); start the ranks with torchrun") from None


def first_host(hosts: str) -> str:
    """Return the first host of a Slurm list such as `gpu[03-05,09],login1`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).split(",")[0]


def tasks_per_node(text: str) -> list[int]:
    """Expand a Slurm list such as `8(x3),4` into a count for each node."""
    parts = (part.removesuffix(")").partition("(x") for part in text.split(","))
    return [int(tasks) for tasks, _, nodes in parts for _ in range(int(nodes or 1))]


def find_launchers() -> list[psutil.Process]:
    """Return the launchers among this process's ancestors. Shells do not count, since a run may outlive its shell."""
    launchers = []
    for process in psutil.Process().parents():
        with suppress(psutil.Error):
            program, *words = [PurePath(word).name for word in process.cmdline()] or [""]
            script = next((word for word in words if not word.startswith("-")), None)
            if process.name() in _PROGRAMS or (program.startswith("python") and script in _SCRIPTS):
                launchers.append(process)
    return launchers


def this_process() -> str:
    """Return this process's id and host, for error messages."""
    return f"process {os.getpid()} on {socket.gethostname()}"


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
