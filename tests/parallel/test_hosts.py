"""Two hosts, as network namespaces of the test's own with one link between them."""

import os
import shutil
import subprocess
import sys
import time

import pytest

from megatrain import InputError
from tests.comparing import assert_close
from tests.faults.processes import FAULTY, PATIENCE_SECONDS, wait_until
from tests.helpers import ROOT, TINY, flags, records, train
from tests.parallel.layouts import PIPELINE

ADDRESSES = ["192.0.2.1", "192.0.2.2"]  # reserved for examples, and known only inside the namespaces
TIMEOUT_SECONDS = 12


class Hosts:
    def __init__(self, folder):
        self._folder, self._jobs = folder, []
        waiting = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
        self._holders = [subprocess.Popen(waiting, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in ADDRESSES]
        self.exist = all(holder.stdout.readline() for holder in self._holders)

    def connect(self):
        self.ip(0, f"link add wire type veth peer name wire netns {self._holders[1].pid}")
        for host, address in enumerate(ADDRESSES):
            for words in ["link set lo up", f"address add {address}/24 dev wire", "link set wire up"]:
                self.ip(host, words)

    def ip(self, host, words):
        subprocess.run([*self._on(host), "ip", *words.split()], check=True)

    def start(self, launcher, words):
        """`launcher` gives a host's words up to the script."""
        self._jobs = []
        for host in (0, 1):
            command = [*self._on(host), sys.executable, "-m", *launcher(host), ROOT / "launch/pretrain.py", *words]
            variables = os.environ | {"OMP_NUM_THREADS": "1", "FAULT": "slow 0 0", "CUDA_VISIBLE_DEVICES": ""}
            with (self._folder / f"host{host}.log").open("w") as log:
                self._jobs.append(subprocess.Popen(command, stdout=log, stderr=log, env=variables))

    def output(self, host):
        return (self._folder / f"host{host}.log").read_text()

    def exit_codes(self):
        return [job.wait(PATIENCE_SECONDS) for job in self._jobs]

    def close(self):
        for process in self._jobs + self._holders:
            process.terminate()
            process.wait()

    def _on(self, host):
        return ["nsenter", "--net", f"--target={self._holders[host].pid}"]


@pytest.fixture
def hosts(tmp_path):
    if not all(map(shutil.which, ["unshare", "nsenter", "ip"])):
        pytest.skip("needs unshare, nsenter and ip")
    hosts = Hosts(tmp_path)
    try:
        if not hosts.exist:
            pytest.skip("needs the right to make network namespaces")
        hosts.connect()
        yield hosts
    finally:
        hosts.close()


def torchrun(host):
    return ["torch.distributed.run", "--nnodes=2", f"--node-rank={host}", f"--master-addr={ADDRESSES[0]}"]


@pytest.mark.slow
def test_a_cut_link_ends_both_hosts_in_time_and_the_same_command_resumes_the_curve(hosts, corpus, tmp_path):
    run, settings = tmp_path / "run", TINY | {"train_iters": 30}
    guards = {"save_interval": 3, "distributed_timeout_minutes": TIMEOUT_SECONDS / 60}
    words = flags(data_path=corpus, task=FAULTY, save=run, zero_stage=1, **settings | guards | PIPELINE)
    hosts.start(torchrun, words)
    wait_until(lambda: (run / "latest").exists() or "rror" in hosts.output(0))
    hosts.ip(1, "link set wire down")
    cut = time.monotonic()
    wait_until(lambda: all("megatrain: error" in hosts.output(host) for host in (0, 1)))
    assert time.monotonic() - cut < TIMEOUT_SECONDS + 1
    for host in (0, 1):
        assert f"rank {1 - host} is late, and gave no answer, so look at that host and the network" in hosts.output(
            host
        )
    assert hosts.exit_codes() == [1, 1]

    hosts.ip(1, "link set wire up")
    hosts.start(torchrun, words)
    assert hosts.exit_codes() == [0, 0], hosts.output(0)
    assert 3 <= records(run, "resume")[0]["iteration"] < 30
    losses = {entry["iteration"]: entry["loss"] for entry in records(run, "train")}
    assert_close(list(losses.values()), train(corpus, **settings).losses)


@pytest.mark.slow
def test_a_deepspeed_hostfile_starts_both(hosts, corpus, tmp_path):
    (tmp_path / "hostfile").write_text("".join(f"{address} slots=1\n" for address in ADDRESSES))

    def deepspeed(host):
        places = [f"--hostfile={tmp_path / 'hostfile'}", f"--node_rank={host}", f"--master_addr={ADDRESSES[0]}"]
        return ["deepspeed.launcher.runner", "--no_ssh", *places]

    hosts.start(deepspeed, flags(data_path=corpus, save=tmp_path / "run", zero_stage=3, **TINY))
    assert hosts.exit_codes() == [0, 0], hosts.output(0)
    assert_close([entry["loss"] for entry in records(tmp_path / "run", "train")], train(corpus).losses)


def in_a_folder_of_its_own(corpus, parent, **keywords):
    before = os.getcwd()
    os.chdir(parent / os.environ["RANK"])
    try:
        return train(corpus, **keywords)
    finally:
        os.chdir(before)


@pytest.mark.parametrize("flag", ["save", "load", "load_pretrained"])
def test_a_folder_that_is_not_shared_is_refused_at_start_up_and_left_alone(corpus, tmp_path, pair, flag):
    (tmp_path / "1").mkdir()
    train(corpus, save=tmp_path / "0/run", train_iters=1)
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(InputError, match=f"--{flag.replace('_', '-')} run is not shared: rank 1 .process"):
        pair(in_a_folder_of_its_own, corpus, tmp_path, **{flag: "run"})
    assert sorted(tmp_path.rglob("*")) == before
