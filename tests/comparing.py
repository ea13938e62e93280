"""Compares curves so that a NaN, an infinity or an empty curve fails."""

import math

from megatrain.verify.trials import largest


def largest_gap(ours, theirs):
    gap = largest(abs(one - other) for one, other in zip(ours, theirs, strict=True))
    assert math.isfinite(gap), f"a curve is empty or not finite: {ours} and {theirs}"
    return gap


def assert_close(ours, theirs, tolerance=1e-4):
    gap = largest_gap(ours, theirs)
    print(f"largest gap: {gap:.1e}")
    assert gap < tolerance, gap
