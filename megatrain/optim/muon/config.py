"""Muon's flags."""

from dataclasses import dataclass

from megatrain.config.options import option
from megatrain.optim.kind import Optimizer


@dataclass(frozen=True)
class MuonSettings:
    """Muon"""

    muon_momentum: float = option(0.95, "Decay of Muon's momentum.", least=0, below=1)
    muon_num_ns_steps: int = option(5, "Newton-Schulz steps that orthogonalise an update.", least=1)
    muon_scale_mode: str | None = option(
        None,
        "Scales an orthogonal update by the root of: the longer side (spectral), rows over columns (unit_rms_norm), "
        "or that and at least 1 (shape_scaling). match_rms_adamw is 0.2 x spectral, as large as Adam's updates. "
        "Default: that, or spectral if the next flag is given.",
        choices=["match_rms_adamw", "spectral", "unit_rms_norm", "shape_scaling"],
    )
    muon_extra_scale_factor: float = option(1.0, "Multiplies that scale; 0.2 gives spectral Adam's size.", above=0)


def _width_power(settings: MuonSettings) -> float:
    """Return the power that keeps an update's spectral norm from growing with the width, as two scales let it."""
    return 0.0 if settings.muon_scale_mode in ("unit_rms_norm", "shape_scaling") else 0.5


OPTIMIZER = Optimizer(
    MuonSettings, "megatrain.optim.muon.rule:Muon", moments=1, takes_whole_matrices=True, width_power=_width_power
)
