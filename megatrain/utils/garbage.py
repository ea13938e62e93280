"""Spares Python's garbage collector the objects of large imports."""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count

_earlier_uses = count()


@contextmanager
def long_lived(until: ExitStack) -> Iterator[None]:
    """Hide the objects that exist at the end of this block from the collector, `until` that stack closes.

    Importing DeepSpeed and the compiler makes half a million that never die, and it would go through them all several
    times. Build no model in the block, since its memory could not be collected either. A process's later runs have
    nothing left to import, so this does nothing for them.
    """
    if next(_earlier_uses):
        yield
        return
    gc.collect()  # or a model that the user has dropped would stay for all of the run
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
        gc.freeze()
        until.callback(gc.unfreeze)
    finally:
        if was_collecting:
            gc.enable()
