"""Makes a GPU's streams wait for one another, where ZeRO has the host wait for them.

The order of the GPU's work is the same, but its queue does not run empty after each pass. This does not hold with
offloading, where the host reads what the GPU has written.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from megatrain.engine.deepspeed import deepspeed
from megatrain.engine.deepspeed.patches import patched
from megatrain.engine.deepspeed.zero import Stage3Optimizer


@contextmanager
def without_host_waits(optimizer: Any) -> Iterator[None]:
    """Run the passes or the step of a ZeRO optimizer in this block."""
    accelerator = deepspeed.accelerator.get_accelerator()
    with ExitStack() as patches:
        if isinstance(optimizer, Stage3Optimizer):
            reducing = optimizer.reduce_and_partition_stream
            streams = [reducing, optimizer.parameter_offload._DeepSpeedZeRoOffload__allgather_stream]
            patches.enter_context(patched(reducing, "synchronize", partial(_follow, reducing)))
            gathering = deepspeed.runtime.zero.partition_parameters
            for handle in (gathering.NoGatherHandle, gathering.NoGatherCoalescedHandle):
                patches.enter_context(patched(handle, "wait", _without_synchronizing(handle.wait)))
        else:
            streams = [optimizer.reduction_stream]
        join = partial(_join, [torch.cuda.default_stream(), *streams])
        patches.enter_context(patched(accelerator, "synchronize", join))
        yield
        join()


def _follow(stream: torch.cuda.Stream) -> None:
    torch.cuda.current_stream().wait_stream(stream)


def _join(streams: Sequence[torch.cuda.Stream]) -> None:
    """Have the later work of each stream wait for all that the others have been given so far."""
    for stream in streams:
        _follow(stream)
    for stream in streams:
        stream.wait_stream(torch.cuda.current_stream())


def _without_synchronizing(wait: Callable[..., None]) -> Callable[..., None]:
    """Wrap the wait for a lone rank's weights. They are a view of its partition, so nothing is under way."""

    def mark_as_gathered(handle: Any, **keywords: Any) -> None:
        with patched(deepspeed.accelerator.get_accelerator(), "resolves_data_dependency", lambda: True):
            wait(handle, **keywords)

    return mark_as_gathered
