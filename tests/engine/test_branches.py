"""A model whose ranks use different parameters trains rightly, or is refused."""

import pytest
import torch
from torch import nn

from megatrain import InputError
from tests.comparing import assert_close
from tests.helpers import record


class Fork(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return (self.left if x[0, 0] > 0 else self.right)(x)


class Forked(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.fork = nn.Linear(8, 8), Fork()

    def forward(self, x):
        return self.fork(x + 0.01 * self.first(x))


class Swapping(nn.Module):
    """The data decides which gradient comes first, as in an LSTM over packed sequences."""

    def __init__(self, has_idle):
        super().__init__()
        self.one, self.other = nn.Parameter(torch.randn(8)), nn.Parameter(torch.randn(8))
        self.idle = nn.Parameter(torch.randn(8), requires_grad=has_idle)

    def forward(self, x):
        first, second = (self.one, self.other) if x[0, 0] > 0 else (self.other, self.one)
        return (x * first).tanh() + second


def swapping():
    return nn.Sequential(Swapping(has_idle=False), Swapping(has_idle=True))


def size_of_output(model, batch):
    return model(batch).square().mean()


def numbers(zero, precision="fp32", model=Forked):
    data = list(torch.randn(8, 8, generator=torch.Generator().manual_seed(1)))
    run = {"train_iters": 4, "micro_batch_size": 1, "global_batch_size": 2, "precision": precision, "loss_scale": 64}
    curve = record({"zero_optimization": zero}, model=model, forward_step=size_of_output, train_data=data, **run)
    return curve.losses + curve.norms


@pytest.mark.parametrize(
    ("zero", "precision"),
    [
        *(({"stage": 1}, precision) for precision in ("fp32", "bf16", "fp16")),
        ({"stage": 1, "offload_optimizer": {"device": "cpu"}}, "bf16"),
        ({"stage": 0}, "bf16"),
        ({"stage": 3, "stage3_param_persistence_threshold": 0, "leaf_module": {"classes": ["Fork"]}}, "fp32"),
    ],
    ids=str,
)
def test_ranks_that_take_other_branches_give_the_curve_of_one(pair, zero, precision):
    assert_close(pair(numbers, zero, precision), numbers({"stage": 0}), 1e-5 if precision == "fp32" else 0.02)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_lone_rank_sums_the_branches_of_its_passes_at_stage_2(precision):
    assert_close(numbers({"stage": 2}, precision), numbers({"stage": 0}, precision), 1e-5)


@pytest.mark.parametrize("stage", [2, 3])
def test_the_stages_that_would_mix_the_branches_up_refuse_them(pair, stage):
    for outcome in pair.each(numbers, {"stage": stage}):
        assert isinstance(outcome, InputError)
        assert "use --zero-stage 1" in str(outcome)


@pytest.mark.parametrize(
    "zero", [{"stage": 2}, {"stage": 3, "reduce_scatter": False, "stage3_param_persistence_threshold": 0}], ids=str
)
def test_a_layers_gradients_may_come_in_any_order(pair, zero):
    assert_close(pair(numbers, zero, model=swapping), numbers({"stage": 0}, model=swapping), 1e-5)
