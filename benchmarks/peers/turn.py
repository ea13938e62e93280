"""How a side of a benchmark ends its turn. It needs only torch, so that it runs in a peer's environment too."""

import resource
import sys
from collections.abc import Callable
from typing import Any

import torch

TURN_ENDED = "turn ended, peak MB:"


def end_turn() -> None:
    """Report the end of a step, and sleep until the next is due."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
        peak = torch.cuda.max_memory_allocated()
    else:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"\n{TURN_ENDED} {peak / 2**20}", flush=True)
    sys.stdin.readline()


def trainers_turns(event: str = "on_step_end", end: Callable[[], None] = end_turn) -> Any:
    """Return a callback for the Hugging Face Trainer, which ends a turn at each such event."""
    import transformers

    callback = transformers.TrainerCallback()
    setattr(callback, event, lambda *arguments, **keywords: end())
    return callback
