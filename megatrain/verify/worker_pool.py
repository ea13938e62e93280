"""Ranks on this machine that train one short run after another, so that DeepSpeed starts only once."""

import multiprocessing
import os
import socket
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import cast

import torch

from megatrain.config.resolve import Request
from megatrain.config.settings import EngineSettings
from megatrain.engine.contract import StepResult
from megatrain.errors import MegatrainError
from megatrain.training.trainer import Callback, Trainer

_LEAVING_SECONDS = 5


@dataclass
class Curve(Callback):
    """Records the iterations up to `last`, and stops the run there."""

    last: int
    is_bitwise: bool
    steps: list[StepResult] = field(default_factory=list)
    digests: list[str] = field(default_factory=list)  # of a bitwise run's weights after each step
    is_random: bool = False  # whether the passes draw random numbers, as dropout does

    def on_iteration_end(self, trainer: Trainer, result: StepResult) -> None:
        self.steps.append(result)
        if self.is_bitwise:
            self.digests.append(trainer.digest())
        device = trainer.ranks.device
        generators = [torch.default_generator, *torch.cuda.default_generators[device.index or 0 :][:1]]
        self.is_random |= any(map(_has_drawn, generators))
        if trainer.progress.iteration >= self.last:
            trainer.stop_all("verify has seen enough")


def _has_drawn(generator: torch.Generator) -> bool:
    """Return whether a generator has been used since it was seeded, which happens before each pass."""
    fresh = torch.Generator(generator.device).manual_seed(generator.initial_seed())
    return not torch.equal(generator.get_state(), fresh.get_state())


class WorkerPool:
    """A pool of local ranks. Each calls `train` to carry out a request, and prints to `log`."""

    def __init__(self, size: int, train: Callable[..., object], log: Path) -> None:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        context = multiprocessing.get_context("spawn")
        self._log = log
        self._pipes, self._processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
            meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
            process = context.Process(target=_serve, args=(place | meeting, train, theirs, log))
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def run(self, request: Request, last: int) -> Curve:
        curves = {}
        try:
            for pipe in self._pipes:
                pipe.send((request, last))
            while waiting := [pipe for pipe in self._pipes if pipe not in curves]:
                pipe = cast(Connection, wait(waiting)[0])
                curves[pipe] = pipe.recv()
                if isinstance(curves[pipe], MegatrainError):
                    raise curves[pipe]
        except (EOFError, ConnectionError):
            said = self._log.read_text(errors="replace").splitlines()[-20:]
            raise MegatrainError("\n".join(["a rank has died; the last that was printed:", *said])) from None
        return curves[self._pipes[0]]

    def close(self) -> None:
        for pipe in self._pipes:
            pipe.close()
        for process in self._processes:
            process.join(_LEAVING_SECONDS)
            process.kill()
            process.join()


def _serve(variables: dict[str, object], train: Callable[..., object], pipe: Connection, log: Path) -> None:
    os.environ.update({name: str(value) for name, value in variables.items()})
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for stream in (1, 2):
        os.dup2(output, stream)
    while True:
        try:
            request, last = pipe.recv()
        except EOFError:
            return
        curve = Curve(last, request.section(EngineSettings).bitwise)
        try:
            train(request, time.monotonic(), callbacks=[curve])
            pipe.send(curve)
        except MegatrainError as error:
            pipe.send(error)
        except Exception:
            pipe.send(MegatrainError(f"rank {variables['RANK']} failed:\n{traceback.format_exc()}"))
