"""DeepSpeed's Adam is built once for each environment, and then loaded with no lock."""

import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch

from megatrain.distributed.ranks import join
from megatrain.engine import early_build
from megatrain.engine.deepspeed import deepspeed, operators
from megatrain.engine.deepspeed.operators import build_operator, fastest_adam
from tests.helpers import settings_of

BUILDER = type(deepspeed.ops.op_builder.FusedAdamBuilder())


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """The folders that were built in, under an empty cache. A build copies the real one, which takes a minute."""
    assert build_operator(False, print) is None
    library = BUILDER().load().__file__
    folders = []

    def jit_load(builder, verbose):
        folders.append(Path(os.environ["TORCH_EXTENSIONS_DIR"], builder.name))
        shutil.copy(library, folders[-1])

    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    monkeypatch.setattr(BUILDER, "jit_load", jit_load)
    monkeypatch.delitem(BUILDER._loaded_ops, "fused_adam")
    return folders


def test_ranks_that_start_together_build_once_and_load_at_the_same_time(builds, tmp_path, monkeypatch):
    # Unlike ranks, these threads would see each other's change of TORCH_EXTENSIONS_DIR.
    monkeypatch.setattr(operators.torch_private, "extension_build_folder", lambda name: tmp_path)
    all_are_loading = threading.Barrier(4, timeout=60)
    imported = operators._imported

    def meeting(library):
        all_are_loading.wait()
        return imported(library)

    monkeypatch.setattr(operators, "_imported", meeting)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: build_operator(False, print), range(4))) == [None] * 4
    assert len(builds) == 1


def test_a_finished_build_is_loaded_with_no_lock_and_a_killed_one_is_made_again(builds, monkeypatch):
    assert build_operator(False, print) is None
    del BUILDER._loaded_ops["fused_adam"]
    with monkeypatch.context() as patch:
        patch.setattr(operators, "FileLock", None)
        assert build_operator(False, print) is None
    assert BUILDER().load().multi_tensor_adam and len(builds) == 1
    (builds[0] / "finished").rename(builds[0] / "lock")
    assert build_operator(False, print) is None
    assert len(builds) == 2 and not (builds[0] / "lock").exists()


def test_each_environment_keeps_its_own_build(builds, tmp_path, monkeypatch):
    for _ in range(2):
        for place in ("one", "other"):
            monkeypatch.setattr(torch, "__file__", f"/{place}/torch/__init__.py")
            assert build_operator(False, print) is None
    assert len(builds) == len(set(builds)) == 2
    assert all(folder.is_relative_to(tmp_path) for folder in builds)
    assert os.environ["TORCH_EXTENSIONS_DIR"] == str(tmp_path)


def attempts_at_a_failing_build(cache):
    attempts = []

    def fail(builder, verbose):
        attempts.append(1)
        raise RuntimeError("no header")

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_EXTENSIONS_DIR", str(cache))
        patch.setattr(BUILDER, "jit_load", fail)
        return fastest_adam(settings_of().optimizer, False, join(), print).name, len(attempts)


def test_a_build_that_fails_is_tried_by_one_rank(pair, tmp_path):
    name = "torch's fused AdamW (DeepSpeed's did not build: no header)"
    assert pair.each(attempts_at_a_failing_build, tmp_path) == [(name, 1), (name, 0)]


@pytest.mark.gpu
def test_a_failed_cuda_build_shows_nvccs_error(tmp_path, monkeypatch):
    (source := tmp_path / "broken.cu").write_text("__global__ void step() { undeclared = 1; }")
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    monkeypatch.setattr(BUILDER, "sources", lambda builder: [str(source)])
    monkeypatch.setattr(BUILDER, "_loaded_ops", {})
    cause = 'broken.cu(1): error: identifier "undeclared" is undefined'
    assert build_operator(False, print) == f"DeepSpeed's did not build: {cause}"


@pytest.mark.gpu
def test_the_cuda_build_is_loaded_again_without_deepspeeds_loader(monkeypatch):
    assert build_operator(False, print) is None
    monkeypatch.delitem(BUILDER._loaded_ops, "fused_adam")
    monkeypatch.setattr(BUILDER, "jit_load", None)
    assert fastest_adam(settings_of().optimizer, False, join(), print).name == "DeepSpeed's FusedAdam"


def test_slow_data_starts_the_build_and_the_runs_end_stops_it(tmp_path, monkeypatch):
    slow = f"import os, time; os.mkdir(f'{tmp_path}/{{{{os.getpid()}}}}'); time.sleep(600)"
    monkeypatch.setattr(early_build, "_BUILD", slow)
    with early_build.building_adam(offloaded=False):
        pass
    monkeypatch.setattr(early_build, "_PATIENCE_SECONDS", 0)
    with early_build.building_adam(offloaded=False):
        deadline = time.monotonic() + 30
        while not any(tmp_path.iterdir()) and time.monotonic() < deadline:
            time.sleep(0.01)
    [started] = tmp_path.iterdir()
    assert not psutil.pid_exists(int(started.name))
