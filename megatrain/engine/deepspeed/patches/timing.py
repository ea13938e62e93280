"""Puts a timer around DeepSpeed's collectives."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from megatrain.distributed.ranks import Ranks
from megatrain.engine.deepspeed import deepspeed
from megatrain.engine.deepspeed.patches import patch
from megatrain.monitor.timers import Timers

Timing = Callable[[], AbstractContextManager[None]]

_COLLECTIVES = [
    *("all_reduce", "all_reduce_coalesced", "reduce", "reduce_scatter", "reduce_scatter_tensor", "broadcast"),
    *("all_gather", "all_gather_coalesced", "all_gather_into_tensor", "all_to_all_single", "barrier"),
]


@contextmanager
def timing_collectives(timers: Timers, ranks: Ranks) -> Iterator[None]:
    """Time what this rank spends in collectives, wherever DeepSpeed calls them.

    No timer of a pass can name a slow rank: under ZeRO-3 the others wait for it in every one.
    """

    def timing() -> AbstractContextManager[None]:
        # What a GPU does on another stream overlaps the passes, and costs them only when they wait for it.
        is_aside = ranks.device.type == "cuda" and torch.cuda.current_stream() != torch.cuda.default_stream()
        return nullcontext() if is_aside else timers("communication")

    with ExitStack() as undo:
        if ranks.size > 1:
            backend = deepspeed.comm.comm.cdb
            for name in _COLLECTIVES:
                patch(backend, name, partial(_timed, timing, getattr(backend, name)))
                undo.callback(delattr, backend, name)
        yield


def _timed(timing: Timing, collective: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    with timing():
        work = collective(*arguments, **keywords)
    return _TimedWork(work, timing) if hasattr(work, "wait") else work


class _TimedWork:
    def __init__(self, work: Any, timing: Timing) -> None:
        self._work = work
        self._timing = timing

    def wait(self, *arguments: Any, **keywords: Any) -> Any:
        with self._timing():
            return self._work.wait(*arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._work, name)
