"""Builds DeepSpeed's Adam, and falls back on torch's where that fails."""

import contextlib
import os
import sysconfig
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from filelock import FileLock

from megatrain.config.settings import OptimizerSettings
from megatrain.distributed.ranks import Ranks
from megatrain.engine.deepspeed import deepspeed
from megatrain.optim.adam import Adam, torchs_adam
from megatrain.utils import hardware, torch_private


def fastest_adam(settings: OptimizerSettings, offloaded: bool, ranks: Ranks, say: Callable[[str], None]) -> Adam:
    device = torch.device("cpu") if offloaded else ranks.device
    if obstacle := next(filter(None, ranks.gather(build_operator(offloaded, say))), None):
        return torchs_adam(settings, device, f" ({obstacle})")
    kind = deepspeed.ops.adam.DeepSpeedCPUAdam if offloaded else deepspeed.ops.adam.FusedAdam
    mode: dict[str, Any] = {"adamw_mode" if offloaded else "adam_w_mode": settings.decoupled_weight_decay}
    return Adam(f"DeepSpeed's {'CPUAdam' if offloaded else 'FusedAdam'}", kind, mode, settings, device)


def build_operator(offloaded: bool, say: Callable[[str], None]) -> str | None:
    """Build DeepSpeed's Adam operator if this is its first use, and return the obstacle if there is one."""
    builders = deepspeed.ops.op_builder
    builder = builders.CPUAdamBuilder() if offloaded else builders.FusedAdamBuilder()
    try:
        if deepspeed.git_version_info.installed_ops.get(builder.name):
            builder.load()
            return None
        if not hardware.find_compiler():
            return "there is no C++ compiler to build DeepSpeed's"
        folder = torch_private.extension_build_folder(builder.name)
        # torch's own lock is a file that outlives a killed build, and then hangs every later one. This lock dies with
        # its holder, so whoever has it knows that the file is stale.
        with FileLock(folder / "megatrain.lock"):
            (folder / "lock").unlink(missing_ok=True)
            with _building(lambda: say(f"building DeepSpeed's {builder.name} operator; this takes about a minute")):
                builder.load()
    except Exception as error:  # a missing header, a CUDA toolkit of another version, a read-only cache...
        return f"DeepSpeed's did not build: {str(error).strip().splitlines()[0][:120] if str(error) else repr(error)}"
    return None


@contextlib.contextmanager
def _building(announce: Callable[[], None]) -> Iterator[None]:
    """Announce the build if it turns out to be needed, and use this environment's ninja, activated or not.

    Another version of ninja would discard the first one's work.
    """
    path = os.environ.get("PATH", os.defpath)
    timer = threading.Timer(5, announce)
    os.environ["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), path])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        os.environ["PATH"] = path
