"""Settles the choices that depend on the hardware: the precision, and whether to compile."""

from collections.abc import Callable

import torch

from megatrain.distributed.ranks import Ranks
from megatrain.errors import InputError
from megatrain.training.run_spec import RunSpec
from megatrain.utils import hardware

# The work of one rank over which compiling, which takes about half a minute, pays for itself.
_FLOPS_WORTH_COMPILING = {"cpu": 3e13, "cuda": 2e16}


def settle_speed(run_spec: RunSpec, world_size: int, ranks: Ranks, say: Callable[[str], None]) -> RunSpec:
    """Choose for ranks like these. A user's own model has no known FLOPs, and is compiled only on request."""
    device = ranks.device

    def everywhere(able: bool) -> bool:
        return not ranks.any(not able)

    precision = run_spec.settings.engine.precision
    if precision == "auto":
        has_bf16 = _allows_bf16(run_spec) and everywhere(hardware.computes_natively("bf16", device))
        precision = "bf16" if has_bf16 else "fp32"
    elif not everywhere(hardware.computes_natively(precision, device)):
        say(
            f"warning: this hardware has no {precision} instructions, so matrix products may be 100 times slower "
            "than with --precision fp32"
        )
    compile = _compiles(run_spec, world_size, device.type)
    if compile and not everywhere(hardware.can_compile_models(device)):
        say("note: there is no compiler for torch.compile, so the model runs eagerly")
        compile = False
    return run_spec.with_engine(precision=precision, compile=compile)


def assume_speed(run_spec: RunSpec, world_size: int, device: str) -> RunSpec:
    """Choose for a kind of device that this machine lacks. A GPU is taken to have bf16, and a CPU not to."""
    precision = run_spec.settings.engine.precision
    if precision == "auto":
        precision = "bf16" if device == "cuda" and _allows_bf16(run_spec) else "fp32"
    return run_spec.with_engine(precision=precision, compile=_compiles(run_spec, world_size, device))


def _compiles(run_spec: RunSpec, world_size: int, device: str) -> bool:
    """Return whether to compile. That changes the rounding, so a bitwise run chooses as for one replica."""
    engine = run_spec.settings.engine
    if engine.bitwise and not run_spec.has_fixed_shapes:
        if engine.compile:
            raise InputError(
                "--bitwise can't hold with --compile on batches of several shapes, since each rank's kernels would "
                "follow the first that it sees; use --no-compile"
            )
        return False
    if engine.compile is not None:
        return engine.compile
    ranks = run_spec.settings.parallel.ranks_for_a_sample if engine.bitwise else world_size
    return device != "mps" and run_spec.flops / ranks >= _FLOPS_WORTH_COMPILING[hardware.kind_of(torch.device(device))]


def _allows_bf16(run_spec: RunSpec) -> bool:
    return "bf16" not in run_spec.request.deepspeed.disabled_precisions
