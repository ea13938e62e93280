"""The sums, the norm and the digest do not depend on how their numbers are ordered or divided."""

import math
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatrain.contracts import Piece
from megatrain.distributed.ranks import Ranks
from megatrain.engine.bitwise.buckets import Bucket
from megatrain.engine.bitwise.digest import digest_of
from megatrain.engine.bitwise.grids import Grids
from megatrain.engine.bitwise.norm import convert_, grid_of_squares, norm_over
from megatrain.engine.exact_sums import next_number, summed_digits

NUMBERS = st.floats(width=32, allow_nan=False, allow_infinity=False)
TYPES = st.sampled_from([torch.int32, torch.int64])


def runs_of(length, cuts):
    return list(pairwise(sorted({0, length, *(cut % length for cut in cuts)})))


@given(st.lists(st.lists(NUMBERS, max_size=5), min_size=1, max_size=4))
def test_losses_are_summed_exactly(by_rank):
    digits = sum(map(summed_digits, by_rank))
    assert next_number(iter(digits.tolist())) == math.fsum(number for own in by_rank for number in own)


def test_an_infinite_loss_and_nan_stay_so():
    assert next_number(iter(summed_digits([1.0, math.inf]).tolist())) == math.inf
    assert math.isnan(next_number(iter(summed_digits([1.0, math.nan]).tolist())))


@given(NUMBERS.filter(lambda peak: abs(peak) > 1e-15), st.integers(1, 2**20), TYPES)
def test_the_largest_sum_fits_and_fills_its_type(peak, summands, dtype):
    grids = Grids()
    assert grids.widen_for({"w": abs(peak)})
    largest = summands * abs(round(peak * grids.scale("w", dtype, summands)))
    assert torch.iinfo(dtype).max / 8 < largest <= torch.iinfo(dtype).max


def test_one_outlier_leaves_the_next_grid_nearly_as_fine():
    grids = Grids()
    grids.learn({"w": 1.0})
    before = grids.scale("w", torch.int32, 8)
    assert not grids.widen_for({"w": 16.0}) and grids.widen_for({"w": 1e4})
    grids.learn({"w": 1e4})
    assert grids.scale("w", torch.int32, 8) == before / 4


@given(st.integers(1, 200_000), st.integers(1, 9), st.sampled_from([torch.float32, torch.bfloat16]))
def test_each_rank_gets_its_run_of_a_gradient(length, ranks, dtype):
    parameters = [torch.zeros(3), torch.zeros(length)]
    gradient = (torch.arange(length) % 251 - 200).to(dtype)
    bucket = Bucket(parameters, torch.int32, Ranks(size=ranks), stage=1)
    assert bucket.add(parameters[1], gradient.clone(), 4.0) == 200
    runs = bucket.table()[:, math.ceil(3 / ranks) :].flatten()
    assert torch.equal(runs[:length], 4 * gradient.int()) and not runs[length:].any()


@given(st.integers(1, 150_000), st.lists(st.integers(0, 2**20), max_size=4), TYPES)
def test_the_norm_is_right_and_the_same_over_any_shards(length, cuts, dtype):
    largest = torch.iinfo(dtype).max // 4
    sums = (torch.randn(length, generator=torch.Generator().manual_seed(length)) * largest / 100).to(dtype)
    grid = grid_of_squares(largest)

    def measured(runs):
        shards = [sums[start:stop].clone() for start, stop in runs]
        gradients = [shard.view(torch.float32)[: len(shard)] for shard in shards]
        halves = sum(convert_(shard, own, 0.5, grid) for shard, own in zip(shards, gradients, strict=True))
        assert torch.equal(torch.cat(gradients), sums.float() / 2)
        return norm_over(Ranks(), ["w"], {"w": halves}, {"w": grid})

    assert (
        measured(runs_of(length, cuts))
        == measured([(0, length)])
        == pytest.approx(sums.double().norm().item(), rel=1e-5)
    )


@given(st.lists(st.integers(0, 99), max_size=4), st.lists(st.integers(0, 99), max_size=2), st.integers(0, 34))
def test_the_digest_follows_the_weights_and_not_their_pieces(cuts, column_cuts, changed):
    weights = torch.arange(35.0).view(5, 7)
    whole = digest_of([Piece("w", (5, 7), 0, weights.flatten())], Ranks())
    pieces = [
        Piece("w", (5, 7), start, weights[:, left:right].flatten()[start:stop], range(left, right))
        for left, right in runs_of(7, column_cuts)
        for start, stop in runs_of(5 * (right - left), cuts)
    ]
    assert digest_of(reversed(pieces), Ranks()) == whole == "b9400dfdaacfa0dc"  # as logs have it
    other = weights.flatten().clone()
    other.view(torch.int32)[changed] ^= 1
    for values in (other, weights.flatten().roll(1)):
        assert digest_of([Piece("w", (5, 7), 0, values)], Ranks()) != whole
