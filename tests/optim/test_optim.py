import pytest

from megatrain.optim.loss_scale import LossScale
from megatrain.optim.schedule import learning_rate
from tests.helpers import settings_of


@pytest.mark.parametrize(
    ("style", "expected"),
    [
        ("constant", [1, 2, 2, 2, 2, 2, 2]),
        ("linear", [1, 2, 1.75, 1.5, 1.25, 1, 1]),
        ("cosine", [1, 2, 1.85355, 1.5, 1.14645, 1, 1]),
        ("wsd", [1, 2, 2, 2, 1.5, 1, 1]),
    ],
)
def test_schedules_by_hand(style, expected):
    settings = settings_of(
        lr=2, min_lr=1, lr_warmup_iters=2, lr_decay_iters=6, lr_wsd_decay_iters=2, lr_decay_style=style
    )
    assert [learning_rate(settings.schedule, step) for step in range(1, 8)] == pytest.approx(expected, abs=1e-5)


def scales(overflows, **keywords):
    scale = LossScale(settings_of(initial_loss_scale=8, min_loss_scale=2, loss_scale_window=2, **keywords).loss_scale)
    return [scale.update(mark == "x") or scale.value for mark in overflows]


def test_the_loss_scale_waits_halves_stops_at_its_floor_and_doubles():
    assert scales("xxxx..x") == [8, 4, 2, 2, 2, 4, 4]


def test_a_fixed_loss_scale_stays():
    assert scales("xx...", loss_scale=5) == [5] * 5
