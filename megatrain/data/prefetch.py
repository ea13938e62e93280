"""Prefetches in the background: an ordered `map` that runs ahead of its consumer, in bounded memory."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any, TypeVar

from megatrain.distributed.launch import STOP_SIGNALS

Item = TypeVar("Item")
Result = TypeVar("Result")

_work: Callable[[Any], Any]  # set in each worker process


def map_ahead(work: Callable[[Item], Result], items: Iterable[Item], processes: int) -> Generator[Result, None, None]:
    """Yield `map(work, items)` from forked processes, or one thread if `processes` is 0. Closing it stops them."""
    pool: Executor
    if processes:
        # Forked workers inherit `work`, so it need not pickle, and a user's script needs no main guard.
        context = multiprocessing.get_context("fork")
        pool = ProcessPoolExecutor(processes, context, _start_worker, (work,))
        work = _do_work
    else:
        pool = ThreadPoolExecutor(1, "megatrain-prefetch")
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > 2 * max(1, processes):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(work: Callable[[Any], Any]) -> None:
    global _work
    _work = work
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the workers have the cores, and its threads do not survive a fork
    # Terminals, launchers and schedulers signal every process of a job. What follows is the parent's to decide.
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    for watch in (_exit_with_parent, _exit_on_parents_signal):
        threading.Thread(target=watch, daemon=True).start()


def _exit_on_parents_signal() -> None:
    """Exit on a signal from the parent, which is how it ends the rest of a pool that has lost a worker."""
    while signal.sigwaitinfo(STOP_SIGNALS).si_pid != os.getppid():
        pass
    os._exit(1)


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _do_work(item: Any) -> Any:
    return _work(item)
