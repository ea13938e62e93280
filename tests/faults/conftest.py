import pytest
import torch

from tests.faults.processes import Job


@pytest.fixture
def start(corpus, tmp_path):
    """Starts the tiny model's pretraining, into the folder `run`."""
    jobs = []

    def start(ranks=2, **keywords):
        if ranks == 2 and torch.cuda.device_count() == 1:
            pytest.skip("two ranks need two GPUs")
        jobs.append(Job(corpus, tmp_path / f"job{len(jobs)}.log", ranks, **{"save": tmp_path / "run"} | keywords))
        return jobs[-1]

    yield start
    for job in jobs:
        job.kill()


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"
