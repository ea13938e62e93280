import pytest
import torch

from megatrain.monitor.timers import Timers
from megatrain.utils.hardware import memory_mb


def test_timers_add_up_and_start_again(monkeypatch):
    clock = iter([0, 1, 2, 4, 5, 5.5])
    monkeypatch.setattr("megatrain.monitor.timers.time", type("Clock", (), {"perf_counter": lambda: next(clock)}))
    timers = Timers(torch.device("cpu"))
    with timers("outer"), timers("inner"):
        pass
    with timers("inner"):
        pass
    assert (timers.take(), timers.take()) == ({"outer": 4000, "inner": 1500}, {})


@pytest.mark.gpu
@pytest.mark.real_card(reason="its kernel must take time")
def test_a_gpu_timer_does_not_wait_for_its_work():
    timers = Timers(torch.device("cuda"))
    with timers("work"):
        torch.cuda._sleep(2 * 10**9)
    assert not torch.cuda.current_stream().query()
    assert timers.take()["work"] > 0


@pytest.mark.gpu
def test_gpu_memory_is_reported_beside_the_hosts():
    held = torch.empty(2**22, device="cuda")
    readings = memory_mb(held.device)
    assert readings["max_reserved"] >= readings["allocated"] >= 16
    assert readings["host_resident"] > 0
