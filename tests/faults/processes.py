"""The `megatrain` program as ranks of their own, forked from a server that has already imported DeepSpeed."""

import gc
import os
import sys
import time
from pathlib import Path

from megatrain.commands.main import main
from tests.helpers import TINY, flags
from tests.pair import FORKS, free_port

FAULTY = f"{Path(__file__).parent / 'tasks.py'}:Faulty"
PATIENCE_SECONDS = 180


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def torch_variables(rank, size, port):
    return {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "MASTER_PORT": port}


def _rank(words, variables, log):
    gc.freeze()
    os.environ.update({name: str(value) for name, value in variables.items()}, MASTER_ADDR="127.0.0.1")
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(output, stream)
    sys.modules["megatrain.commands.main"]._GRACE_SECONDS = 1
    sys.exit(main(words))


class Job:
    def __init__(self, corpus, log, ranks=2, fault=None, variables=torch_variables, **keywords):
        own = {"data_path": corpus, **TINY, "micro_batch_size": 8 // ranks, **({"task": FAULTY} if fault else {})}
        words, port, self._log = ["pretrain", *flags(**own | keywords)], free_port(), log
        shared = {"FAULT": fault, "XDG_CACHE_HOME": os.environ["XDG_CACHE_HOME"]}
        log.touch()
        self.ranks = [
            FORKS.Process(target=_rank, args=(words, shared | variables(rank, ranks, port), log))
            for rank in range(ranks)
        ]
        for rank in self.ranks:
            rank.start()

    @property
    def output(self):
        return self._log.read_text()

    def wait_for(self, text):
        wait_until(lambda: text in self.output or not any(rank.is_alive() for rank in self.ranks))
        assert text in self.output, self.output

    def send(self, number, rank=0):
        os.kill(self.ranks[rank].pid, number)

    def exit_code(self, rank):
        self.ranks[rank].join(PATIENCE_SECONDS)
        return self.ranks[rank].exitcode

    def exit_codes(self):
        return [self.exit_code(rank) for rank in range(len(self.ranks))]

    def kill(self):
        for rank in self.ranks:
            rank.kill()
            rank.join()
