"""Builds DeepSpeed's Adam in another process, while a run takes long to open its data."""

import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

_PATIENCE_SECONDS = 5  # data that opens sooner would gain less than the other process's imports cost
_BUILD = "from megatrain.engine.deepspeed.operators import build_operator; build_operator({offloaded}, print)"


@contextmanager
def building_adam(offloaded: bool) -> Iterator[threading.Timer]:
    """Yield the timer that starts the build, to cancel once the data is open. The run then waits on the build's lock.

    A build that is still going on at the end of the block is stopped.
    """
    started: list[psutil.Popen] = []

    def start() -> None:
        command = [sys.executable, "-P", "-c", _BUILD.format(offloaded=offloaded)]
        nowhere = subprocess.DEVNULL
        started.append(psutil.Popen(command, stdin=nowhere, stdout=nowhere, stderr=nowhere))

    timer = threading.Timer(_PATIENCE_SECONDS, start)
    timer.start()
    try:
        yield timer
    finally:
        timer.cancel()
        timer.join()
        for process in started:
            with suppress(psutil.NoSuchProcess):
                for each in [process, *process.children(recursive=True)]:
                    each.kill()
            process.wait()
