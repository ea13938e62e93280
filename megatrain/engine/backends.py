"""What differs between DeepSpeed and DDP. DeepSpeed is imported only if it is asked for."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

import torch
from torch import nn

from megatrain.config.compat.deepspeed_json import DeepSpeedJson
from megatrain.config.settings import OptimizerSettings, ScheduleSettings, Settings
from megatrain.distributed.ranks import Ranks
from megatrain.engine.ddp import DdpBackend
from megatrain.engine.stepper import PhaseSpec, Stepper
from megatrain.errors import InputError
from megatrain.monitor.timers import Timers
from megatrain.optim.adam import Adam
from megatrain.optim.schedule import Schedule
from megatrain.parallel.mesh import Mesh
from megatrain.parallel.placement import Placement


class Backend(Protocol):
    mesh: Mesh
    dtype: torch.dtype  # of the weights that the passes use

    def sharding(self) -> AbstractContextManager[Callable[[nn.Parameter], object]]:
        """Gives a function to call on each parameter as soon as it has memory."""

    def schedule(self, settings: ScheduleSettings) -> Schedule: ...

    def adam(self, settings: OptimizerSettings) -> Adam: ...

    def stepper(self, spec: PhaseSpec, placement: Placement, timers: Timers) -> Stepper: ...

    def timing_collectives(self, timers: Timers) -> AbstractContextManager[None]: ...


def start_backend(settings: Settings, users: DeepSpeedJson, ranks: Ranks, say: Callable[[str], None]) -> Backend:
    if settings.engine.engine == "ddp":
        return DdpBackend(settings, ranks)
    try:
        from megatrain.engine.deepspeed.engine import DeepSpeedBackend
    except (ImportError, OSError) as error:
        raise InputError(f"DeepSpeed can't be imported ({error}); install it, or use --engine ddp") from None
    return DeepSpeedBackend(settings, users, ranks, say)
