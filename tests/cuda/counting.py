"""What the null runtime counts: the host's waits for the card, kernel launches and collectives."""

import ctypes
import sys
import threading
import traceback
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

_RUNTIME = ctypes.CDLL(None)
_REPORT = ctypes.CFUNCTYPE(None, ctypes.c_char_p)
_PLUMBING = ("torch.", "tests.cuda.counting", "tests.cuda.values")


class Call(NamedTuple):
    file: str
    line: int
    name: str


@dataclass(frozen=True)
class Wait:
    what: str  # the device, a stream or an event
    calls: list[Call]  # the innermost first, without torch's and the runtime's own
    is_on_main_thread: bool

    def __repr__(self):
        places = (f"{'/'.join(Path(call.file).parts[-2:])}:{call.line}" for call in self.calls[:3])
        return f"{self.what} at {' < '.join(places)}"


def launches():
    return ctypes.c_long.in_dll(_RUNTIME, "null_launches").value


def collectives():
    return ctypes.c_long.in_dll(_RUNTIME, "null_collectives").value


@contextmanager
def recording_waits():
    """Yield a list that gains each wait of this process, in any thread. An enclosing block does not see them."""
    waits = []

    @_REPORT
    def report(what):
        calls = [
            Call(frame.f_code.co_filename, line, frame.f_code.co_name)
            for frame, line in traceback.walk_stack(sys._getframe())
            if not frame.f_globals.get("__name__", "").startswith(_PLUMBING)
        ]
        waits.append(Wait(what.decode(), calls, threading.get_ident() == threading.main_thread().ident))

    listener = ctypes.c_void_p.in_dll(_RUNTIME, "null_on_wait")
    before, listener.value = listener.value, ctypes.cast(report, ctypes.c_void_p).value
    try:
        yield waits
    finally:
        listener.value = before
