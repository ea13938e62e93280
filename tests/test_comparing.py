"""The comparisons that other tests and `verify` rely on can fail."""

from math import inf, nan

import pytest

from megatrain.engine.contract import StepResult
from megatrain.verify.trials import compare
from tests.comparing import assert_close

BAD = [([1, nan, 1], [1, 1, 1]), ([1, 1], [1, nan]), ([1, nan], [1, nan]), ([1, inf], [1, inf]), ([], []), ([1], [2])]


def steps(losses, skipped=False):
    return [StepResult(loss, 1.0, 0.1, 1.0, skipped) for loss in losses]


@pytest.mark.parametrize(("ours", "theirs"), BAD)
def test_curves_that_differ_or_are_not_numbers_fail(ours, theirs):
    with pytest.raises(AssertionError):
        assert_close(ours, theirs)
    assert not compare("", steps(ours), steps(theirs), 1e-4).passed


def test_verify_passes_over_an_iteration_only_if_both_skipped_it():
    curve = steps([nan], skipped=True) + steps([1.0])
    assert compare("", curve, curve, 0).passed
    assert not compare("", curve, steps([1.0, 1.0]), 1e-4).passed
    assert not compare("", curve[:1], curve[:1], 1e-4).passed
