"""Settles the choices that depend on the hardware: the precision, and whether to compile."""

from collections.abc import Callable
from dataclasses import replace

from megatrain.config.settings import EngineSettings
from megatrain.distributed.ranks import Ranks
from megatrain.utils import hardware

# The work of one rank over which compiling, which takes about half a minute, pays for itself.
_FLOPS_WORTH_COMPILING = {"cpu": 3e13, "cuda": 2e16}


def settle_speed(
    settings: EngineSettings, rank_flops: float, bf16_allowed: bool, ranks: Ranks, say: Callable[[str], None]
) -> EngineSettings:
    """`rank_flops` is 0 for a user's own model, which is compiled only on request."""
    device, precision, compile = ranks.device, settings.precision, settings.compile

    def everywhere(able: bool) -> bool:
        return not ranks.any(not able)

    if precision == "auto":
        precision = "bf16" if bf16_allowed and everywhere(hardware.computes_natively("bf16", device)) else "fp32"
    elif not everywhere(hardware.computes_natively(precision, device)):
        say(
            f"warning: this hardware has no {precision} instructions, so matrix products may be 100 times slower "
            "than with --precision fp32"
        )
    if compile is None:
        compile = rank_flops >= _FLOPS_WORTH_COMPILING[hardware.kind_of(device)] and device.type != "mps"
    if compile and not everywhere(hardware.can_compile_models(device)):
        say("note: there is no compiler for torch.compile, so the model runs eagerly")
        compile = False
    return replace(settings, precision=precision, compile=compile)


def speed_elsewhere(settings: EngineSettings, rank_flops: float, bf16_allowed: bool, device: str) -> EngineSettings:
    """For a kind of device that this machine lacks. A GPU is taken to have bf16, and a CPU not to."""
    usual = "bf16" if device == "cuda" and bf16_allowed else "fp32"
    compile = rank_flops >= _FLOPS_WORTH_COMPILING[device] if settings.compile is None else settings.compile
    return replace(settings, precision=usual if settings.precision == "auto" else settings.precision, compile=compile)
