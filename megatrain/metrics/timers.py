"""Named timers. On a GPU they record events, and wait for none of them until they are read."""

import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


class Timers:
    """`with timers("forward"): ...` adds to that name's total."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._totals_ms: defaultdict[str, float] = defaultdict(float)
        self._in_flight: deque[tuple[str, Any, Any]] = deque()

    @contextmanager
    def __call__(self, name: str, on_host: bool = False) -> Iterator[None]:
        """`on_host` is for work that the GPU's queue does not see, such as reading and writing files."""
        if self._on_gpu and not on_host:
            start = _record_event()
            yield
            self._in_flight.append((name, start, _record_event()))
            self._collect(wait=False)
        else:
            started = time.perf_counter()
            yield
            self._totals_ms[name] += 1000 * (time.perf_counter() - started)

    def take(self) -> dict[str, float]:
        """Each total in milliseconds since the last call."""
        self._collect(wait=True)
        totals = dict(self._totals_ms)
        self._totals_ms.clear()
        return totals

    def _collect(self, wait: bool) -> None:
        while self._in_flight and (wait or self._in_flight[0][2].query()):
            name, start, stop = self._in_flight.popleft()
            stop.synchronize()
            self._totals_ms[name] += start.elapsed_time(stop)


def _record_event() -> Any:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event
