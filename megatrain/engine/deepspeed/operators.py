"""Builds DeepSpeed's Adam once for each environment, and falls back on torch's where that fails."""

import contextlib
import importlib.util
import os
import re
import sys
import sysconfig
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from megatrain.config.settings import OptimizerSettings
from megatrain.distributed.ranks import Ranks
from megatrain.engine.deepspeed import deepspeed
from megatrain.optim.adam import Adam, torchs_adam
from megatrain.utils import hardware, torch_private
from megatrain.utils.seeds import derive_seed

_BUILD_VARIABLES = ["CXX", "CUDA_HOME", "TORCH_CUDA_ARCH_LIST"]
_COMPLAINT = re.compile(
    r"\b(error|fatal)( #[\w-]+)?\s*:|: not found|: cannot find "
)  # of a compiler, a shell or a linker


def fastest_adam(settings: OptimizerSettings, offloaded: bool, ranks: Ranks, say: Callable[[str], None]) -> Adam:
    device = torch.device("cpu") if offloaded else ranks.device
    # The first rank goes ahead, or a build that fails would be tried by each rank in turn.
    obstacle = ranks.share(build_operator(offloaded, say) if ranks.is_first else None)
    if obstacle := obstacle or next(filter(None, ranks.gather(build_operator(offloaded, say))), None):
        return torchs_adam(settings, device, f" ({obstacle})")
    kind = deepspeed.ops.adam.DeepSpeedCPUAdam if offloaded else deepspeed.ops.adam.FusedAdam
    mode: dict[str, Any] = {"adamw_mode" if offloaded else "adam_w_mode": settings.decoupled_weight_decay}
    return Adam(f"DeepSpeed's {'CPUAdam' if offloaded else 'FusedAdam'}", kind, mode, settings, device)


def build_operator(offloaded: bool, say: Callable[[str], None]) -> str | None:
    """Load DeepSpeed's Adam operator, which is built at its first use, and return the obstacle if there is one."""
    builders = deepspeed.ops.op_builder
    builder = builders.CPUAdamBuilder() if offloaded else builders.FusedAdamBuilder()
    try:
        if deepspeed.git_version_info.installed_ops.get(builder.name):
            builder.load()
            return None
        if not hardware.find_compiler():
            return "there is no C++ compiler to build DeepSpeed's"
        folder = torch_private.extension_build_folder(f"megatrain-{_environment():016x}") / builder.name
        library = folder / f"{builder.name}.so"
        finished = folder / "finished"  # the library also exists while it is being linked

        def is_built() -> bool:
            return finished.exists() and library.exists()

        if not is_built():
            say(f"building DeepSpeed's {builder.name} operator; this takes about a minute")
            folder.mkdir(exist_ok=True)
            # torch's own lock is a file that outlives a killed build, and then hangs every later one. This lock dies
            # with its holder, so whoever has it knows that the file is stale.
            with FileLock(folder / "megatrain.lock"):
                if not is_built():
                    for stale in (finished, folder / "lock"):
                        stale.unlink(missing_ok=True)
                    with _building(folder.parent):
                        builder.jit_load(False)
                    finished.touch()
        if builder.name not in builder._loaded_ops:  # where DeepSpeed's optimizers look first
            builder._loaded_ops[builder.name] = _imported(library)
    except Exception as error:  # a missing header, a CUDA toolkit of another version, a read-only cache...
        return f"DeepSpeed's did not build: {_cause_of(error)}"
    return None


def _cause_of(error: Exception) -> str:
    """Return the line that says why a build failed, without folders. torch's message begins with the command."""
    lines = str(error).strip().splitlines() or [repr(error)]
    if complaint := next(filter(_COMPLAINT.search, lines), None):
        return re.sub(r"^/\S*/", "", complaint)[:200]
    return lines[0][:200]


def _environment() -> int:
    """Return a digest of all that a build depends on. It is made for this host's processor and GPU."""
    packages = [(package.__file__, package.__version__) for package in (torch, deepspeed)]
    return derive_seed(repr([sys.version, packages, hardware.fingerprint(), *map(os.environ.get, _BUILD_VARIABLES)]))


def _imported(library: Path) -> Any:
    """Import a finished build. DeepSpeed's way would take a lock, and a second to find that nothing has changed."""
    spec = importlib.util.spec_from_file_location(library.stem, library)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextlib.contextmanager
def _building(root: Path) -> Iterator[None]:
    """Have torch build under `root`, with this environment's ninja, activated or not."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])
    changes = {"PATH": path, "TORCH_EXTENSIONS_DIR": str(root)}
    before = {variable: os.environ[variable] for variable in changes if variable in os.environ}
    os.environ.update(changes)
    try:
        yield
    finally:
        for variable in changes:
            del os.environ[variable]
        os.environ.update(before)
