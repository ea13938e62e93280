"""One start of a run on this rank, and what it holds until it ends."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

import psutil

from megatrain.checkpoint.lock import RunLock
from megatrain.checkpoint.run_folder import RunFolder
from megatrain.distributed.ranks import Ranks, join
from megatrain.errors import InputError
from megatrain.monitor.run_logger import RunLogger
from megatrain.utils import hardware


@dataclass(frozen=True)
class Job:
    ranks: Ranks
    logger: RunLogger
    lock: RunLock | None  # the first rank's
    started: float
    launchers: Sequence[psutil.Process]

    def claim(self, run: RunFolder) -> None:
        """Make and lock the run folder. The first rank calls this once the run is sure to start."""
        assert self.lock is not None
        if not self.lock.is_held:
            self.lock.take()
            if run.has_saved():
                raise InputError(f"another job has begun {run.path} meanwhile; run this again to resume it")
        self.lock.sign()


@contextmanager
def open_job(save: str | None, engine: str, started: float, launchers: Sequence[psutil.Process]) -> Iterator[Job]:
    ranks = join(any_device=True) if engine == "ddp" else join()
    hardware.share_cores(ranks.local_size)
    with ExitStack() as cleanup:
        logger, lock = RunLogger(ranks.is_first), None
        with ranks.together():
            if save and ranks.is_first:
                run = RunFolder(save)
                lock = cleanup.enter_context(closing(RunLock(run.path)))
                if run.has_begun():
                    lock.take()
        yield Job(ranks, cleanup.enter_context(closing(logger)), lock, started, launchers)
