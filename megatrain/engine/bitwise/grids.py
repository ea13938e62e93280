"""Chooses the power of two to whose multiples each tensor's gradients are rounded, from the sizes of its earlier ones.

Only the largest element over all micro-batches and ranks decides, and a maximum does not depend on the layout.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch

_HEADROOM = 16  # how far a gradient may exceed the usual peak, before its iteration must be computed again
_SLOWEST_FALL, _FASTEST_RISE = 0.9, 4.0  # of the usual peak in an iteration, so that one outlier moves it little
_LARGEST_EXPONENT = 126  # of a scale, which fp32 must hold


class Grids:
    """A tensor's peak is its largest element's size, in any one micro-batch's gradient."""

    def __init__(self) -> None:
        self._usual: dict[str, float] = {}
        self._outliers: dict[str, float] = {}  # this iteration's

    def scale(self, name: str, dtype: torch.dtype, summands: int) -> float:
        """Return the largest power of two by which so many gradients can be multiplied, and still sum in `dtype`."""
        _, exponent = math.frexp(self._bound(name) * summands)
        spare = torch.iinfo(dtype).bits - 2  # one for the sign, and one for rounding up
        return 2.0 ** max(-_LARGEST_EXPONENT, min(_LARGEST_EXPONENT, spare - exponent))

    def widen_for(self, peaks: Mapping[str, float]) -> bool:
        """Make room for this iteration's finite peaks. Return whether any needed it, so that the sums are void."""
        outliers = {name: peak for name, peak in peaks.items() if peak > self._bound(name)}
        self._outliers |= outliers
        return bool(outliers)

    def learn(self, peaks: Mapping[str, float]) -> None:
        """End an iteration with these finite peaks. A tensor that had no gradient keeps its grid."""
        self._outliers = {}
        for name, peak in peaks.items():
            if peak:
                usual = self._usual.get(name, peak)
                self._usual[name] = min(max(peak, _SLOWEST_FALL * usual), _FASTEST_RISE * usual)

    def state_dict(self) -> dict[str, Any]:
        return {"gradient_peaks": dict(self._usual)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._usual = dict(state.get("gradient_peaks", {}))

    def _bound(self, name: str) -> float:
        return max(_HEADROOM * self._usual.get(name, 0.0), self._outliers.get(name, 0.0))
