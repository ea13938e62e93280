"""Long-lived ranks, usually two, that run the tests' functions, since starting DeepSpeed costs seconds."""

import gc
import multiprocessing
import os
import socket
import traceback
from multiprocessing.connection import wait

import torch

from megatrain.errors import MegatrainError

TIMEOUT_SECONDS = 300

# Ranks are forked from a server that has made the slow imports. On a GPU, DeepSpeed's would start CUDA there.
FORKS = multiprocessing.get_context("forkserver")
_IMPORTS = ["megatrain.training.run", "torch.utils.tensorboard", "torch._dynamo", "tests.helpers"]
_DEEPSPEED = ["megatrain.engine.deepspeed.engine", "deepspeed.runtime.zero.muon.muon_optimizer"]
FORKS.set_forkserver_preload(_IMPORTS + ([] if torch.cuda.is_available() else _DEEPSPEED))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _serve(rank, size, port, pipe):
    gc.freeze()
    layout = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in layout.items()}, MASTER_ADDR="127.0.0.1")
    while (call := pipe.recv()) is not None:
        function, arguments, keywords = call
        try:
            pipe.send(function(*arguments, **keywords))
        except MegatrainError as error:
            pipe.send(error)
        except Exception:
            pipe.send(RuntimeError(traceback.format_exc()))


class Pair:
    def __init__(self, size=2):
        self._size = size
        self._processes, self._pipes = [], []

    def each(self, function, *arguments, **keywords):
        """What a module-level function returned, or raised, on each rank."""
        if not self._processes:
            self._start()
        for pipe in self._pipes:
            pipe.send((function, arguments, keywords))
        outcomes = {}
        while waiting := [pipe for pipe in self._pipes if pipe not in outcomes]:
            ready = wait(waiting, TIMEOUT_SECONDS)
            outcome = ready[0].recv() if ready else RuntimeError("a rank hangs")
            if type(outcome) is RuntimeError:  # the other rank may be waiting for this one for ever
                self.close()
                raise outcome
            outcomes[ready[0]] = outcome
        return [outcomes[pipe] for pipe in self._pipes]

    def __call__(self, function, *arguments, **keywords):
        """The first rank's result."""
        outcomes = self.each(function, *arguments, **keywords)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes[0]

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._processes, self._pipes = [], []

    def _start(self):
        port = free_port()
        for rank in range(self._size):
            ours, theirs = FORKS.Pipe()
            self._processes.append(FORKS.Process(target=_serve, args=(rank, self._size, port, theirs)))
            self._processes[-1].start()
            self._pipes.append(ours)
