"""Copies a save to host memory, from where a thread writes it while training goes on."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from queue import SimpleQueue

import torch

from megatrain.contracts import Piece
from megatrain.utils.files import file_sized

FILE_BYTES = 2**30

Bundle = list[Piece]


class BackgroundWriter:
    """Writes saves in the order given. It holds no more than `budget` bytes, or else a single file's."""

    def __init__(self, budget: int) -> None:
        self._budget, self._held, self._room = budget, 0, threading.Condition()
        self._last: threading.Thread | None = None

    def submit(self, pieces: Iterable[Piece], write: Callable[[Iterator[Bundle]], None]) -> "Future[None]":
        """Returns once the pieces are copied, which for more than the budget means once the first are written."""
        queue: SimpleQueue[Bundle | Exception | None] = SimpleQueue()
        outcome: Future[None] = Future()
        # A daemon, which an executor's thread is not: a second Ctrl-C must not wait for it.
        self._last = threading.Thread(
            target=self._work, args=(self._last, write, queue, outcome), name="megatrain-save", daemon=True
        )
        self._last.start()
        file_bytes = min(FILE_BYTES, self._budget // 2 or FILE_BYTES)
        try:
            for bundle in file_sized(pieces, lambda piece: piece.values.nbytes, file_bytes):
                size = _size(bundle)
                with self._room:
                    while self._held and self._held + size > self._budget:
                        self._room.wait()
                copies = _copied(bundle)
                self._hold(size)
                queue.put(copies)
        except Exception as error:
            queue.put(error)  # the thread is where the ranks tell each other of a failure
        except BaseException:
            queue.put(InterruptedError(0, "interrupted"))
            raise
        finally:
            queue.put(None)
        return outcome

    def _work(
        self,
        earlier: threading.Thread | None,
        write: Callable[[Iterator[Bundle]], None],
        queue: "SimpleQueue[Bundle | Exception | None]",
        outcome: "Future[None]",
    ) -> None:
        if earlier:
            earlier.join()
        bundles = self._taken_from(queue)
        try:
            write(bundles)
        except Exception as error:
            with suppress(Exception):
                for _ in bundles:  # or `submit` would wait for room for ever
                    pass
            outcome.set_exception(error)
        else:
            outcome.set_result(None)

    def _taken_from(self, queue: "SimpleQueue[Bundle | Exception | None]") -> Iterator[Bundle]:
        while (bundle := queue.get()) is not None:
            if isinstance(bundle, Exception):
                raise bundle
            yield bundle
            size = _size(bundle)
            bundle.clear()
            self._hold(-size)

    def _hold(self, size: int) -> None:
        with self._room:
            self._held += size
            self._room.notify()


def _size(bundle: Bundle) -> int:
    return sum(piece.values.nbytes for piece in bundle)


def _copied(bundle: Bundle) -> Bundle:
    """From a GPU, into pinned memory, all at once."""
    copies = []
    for piece in bundle:
        copy = torch.empty(piece.values.shape, dtype=piece.values.dtype, pin_memory=piece.values.is_cuda)
        copies.append(replace(piece, values=copy.copy_(piece.values, non_blocking=piece.values.is_cuda)))
    if any(piece.values.is_cuda for piece in bundle):
        torch.cuda.synchronize()
    return copies
