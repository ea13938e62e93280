"""Spares Python's garbage collector the objects of large imports."""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def long_lived(until: ExitStack) -> Iterator[None]:
    """Hide the objects that exist at the end of this block from the collector, `until` that stack closes.

    Importing DeepSpeed and the compiler makes half a million that never die, and it would go through them all several
    times. Build no model in the block, since its memory could not be collected either.
    """
    gc.collect()  # or an earlier run's model would stay for all of this one
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
        gc.freeze()
        until.callback(gc.unfreeze)
    finally:
        if was_collecting:
            gc.enable()
