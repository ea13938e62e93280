"""Turns signals into a request to stop, and a second Ctrl-C into an end at once."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from megatrain.distributed.launch import STOP_SIGNALS

_ECHO_SECONDS = 0.1  # a wrapper may pass on the Ctrl-C that the terminal has already sent
_UNWINDING_SECONDS = 2


@contextmanager
def stopping_on_signals(stop: Callable[[str], None], is_first_rank: bool) -> Iterator[None]:
    """Call `stop` on a signal. Only the main thread can set handlers. Under nohup, SIGHUP stays ignored."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    listener = _Listener(is_first_rank)

    def handle(number: int, frame: FrameType | None) -> None:
        if listener.is_forced:
            raise KeyboardInterrupt
        stop(signal.Signals(number).name)

    wanted = [each for each in STOP_SIGNALS if each != signal.SIGHUP or signal.getsignal(each) != signal.SIG_IGN]
    earlier = {number: signal.signal(number, handle) for number in wanted}
    earlier_pipe = signal.set_wakeup_fd(listener.pipe)
    try:
        yield
    finally:
        signal.set_wakeup_fd(earlier_pipe)
        for number, handler in earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        listener.close()


class _Listener:
    """Receives signals through a pipe, since no handler runs while the main thread is stuck in a collective."""

    def __init__(self, reports: bool) -> None:
        self.is_forced = False
        self._reports = reports
        self._closed = threading.Event()
        self._reader, self.pipe = os.pipe()
        os.set_blocking(self.pipe, False)
        threading.Thread(target=self._listen, name="megatrain-signals", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        os.write(self.pipe, b"\0")
        os.close(self.pipe)

    def _listen(self) -> None:
        interrupted_at = 0.0
        while number := os.read(self._reader, 1)[0]:  # `close` writes a 0
            if number in STOP_SIGNALS and self._reports:
                self._reports = False
                hint = "; a second SIGINT stops at once, without saving" if number == signal.SIGINT else ""
                with suppress(OSError):
                    os.write(2, f"{signal.Signals(number).name}: stopping after this iteration{hint}\n".encode())
            # torchrun passes on the first Ctrl-C as it is, and the second as SIGTERM.
            is_relayed = interrupted_at and number == signal.SIGTERM and "TORCHELASTIC_RUN_ID" in os.environ
            if number == signal.SIGINT or is_relayed:
                interrupted_at = interrupted_at or time.monotonic()
                if time.monotonic() - interrupted_at > _ECHO_SECONDS and not self.is_forced:
                    self._force_exit()
        os.close(self._reader)

    def _force_exit(self) -> None:
        self.is_forced = True
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
        if not self._closed.wait(_UNWINDING_SECONDS):
            os._exit(130)
