import math
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatrain.errors import MegatrainError
from tests.helpers import command, train
from tests.logs.test_reading import read
from tests.logs.writers import falling, log_of, write_run

KINDS = ("divergence", "no-learning", "overfitting")
BUILT_IN = {"config": {"built_in_model": True}, "task": "lm", "vocab_size": 257, "data_path": ["text"]}
DPO = BUILT_IN | {"task": "dpo"}
FALLING = [2 + 3.5 / (1 + n / 4) for n in range(40)]


def about_learning(run, kinds=KINDS):
    return [(each["kind"], each["evidence"]) for each in command("logs", run)["findings"] if each["kind"] in kinds]


def validations(*losses, every=50):
    return [{"event": "validation", "iteration": every * n, "loss": loss} for n, loss in enumerate(losses, 1)]


def epochs(**scores):
    rows = [dict(zip(scores, row, strict=True)) for row in zip(*scores.values(), strict=True)]
    return [{"event": "epoch", "iteration": 100 * n, "scores": row} for n, row in enumerate(rows, 1)]


@pytest.mark.parametrize(
    ("losses", "run", "kind", "evidence"),
    [
        ([*FALLING, math.nan], {}, "divergence", "since iteration 410"),
        ([*FALLING, *[3.3] * 6], {}, "divergence", "at iteration 410"),
        ([*FALLING, *[3.3] * 400], {}, "divergence", "at iteration 410"),
        ([5.5, 80, 200, 90, 150, 120], {}, "divergence", "at iteration 20"),
        ([300, 500, 200, 350], BUILT_IN, "divergence", "worse than guessing by iteration 10"),
        ([13, 29, 25, 21, 13, 11, 9], BUILT_IN | {"train_iters": 70}, "divergence", "worse than guessing"),
        ([5.55] * 20, BUILT_IN, "no-learning", "guessing gives 5.55"),
        ([0.9] * 20, {}, "no-learning", "up to iteration 200"),
        ([0.6931] * 20, DPO | {"train_iters": 200}, "no-learning", "guessing gives 0.693"),
        (FALLING, {"more": validations(3.5, 3.0, 3.1, 3.2, 3.3)}, "overfitting", "best at iteration 100"),
        (FALLING, {"more": epochs(accuracy=[0.8, 0.79, 0.78], loss=[0.4, 0.5, 0.7])}, "overfitting", "iteration 100"),
        (FALLING, {"more": epochs(accuracy=[0.8, 0.75, 0.7])}, "overfitting", "accuracy was best at iteration 100"),
    ],
)
def test_each_failure_is_found_with_its_iteration(tmp_path, losses, run, kind, evidence):
    ((found, said),) = about_learning(write_run(tmp_path, losses, **run))
    assert (found, evidence in said) == (kind, True), said


BLEND = {"event": "resume", "iteration": 400, "changed": {"data_path": [["a"], ["b"]]}}
HARDER = [{"iteration": 400 + 10 * n, "loss": 4 - n / 100} for n in range(1, 20)]
GAN = [{"iteration": n, "loss": 1 + n // 50, "phases": {"critic": {"loss": 1}}} for n in range(10, 300, 10)]


@pytest.mark.parametrize(
    ("losses", "run"),
    [
        ([*FALLING, BLEND, *HARDER], BUILT_IN),
        (GAN, {}),
        ([0.6931] * 20, DPO | {"train_iters": 2000}),
        ([0.6931] * 5, DPO | {"train_iters": 50}),
        ([{"iteration": n, "loss": 5.55, "lr": n} for n in range(10, 300, 10)], BUILT_IN | {"train_iters": 10**5}),
        ([40, 30, 20, 14], BUILT_IN | {"train_iters": 1000}),
        ([BLEND | {"changed": {}}, *({"iteration": n, "loss": 2} for n in range(410, 900, 10))], BUILT_IN),
        (FALLING, {"more": validations(3.5, 3.0, 3.02, 2.99, 3.03)}),
        (FALLING, {"more": epochs(accuracy=[0.8, 0.83, 0.85], loss=[0.4, 0.43, 0.48])}),
    ],
)
def test_a_healthy_run_has_none(tmp_path, losses, run):
    assert about_learning(write_run(tmp_path, losses, **run), (*KINDS, "loss-spike")) == []


def test_a_spike_that_passed_or_was_rolled_back_is_no_divergence(tmp_path):
    again = [{"iteration": n, "loss": 2.3} for n in (410, 420)]
    undone = [*FALLING, 9, math.nan, 9, 9, {"event": "rollback", "iteration": 400}, *again]
    for name, losses in {"passed": [*FALLING, 9, 6, 4, *[2.3] * 3], "undone": undone}.items():
        assert [kind for kind, _ in about_learning(write_run(tmp_path / name, losses), (*KINDS, "loss-spike"))] == [
            "loss-spike"
        ]


@given(st.integers(2, 600), st.sampled_from([1, 10, 100]), st.floats(0, 0.5), st.floats(0.05, 3), st.integers(0, 99))
def test_noise_on_a_falling_loss_is_no_failure(count, every, noise, floor, seed):
    trend = floor + (5.2 - floor) / (1 + np.arange(count) * every / 20)
    losses = trend * np.random.default_rng(seed).lognormal(0, noise / math.sqrt(every) / max(1, floor), count)
    with tempfile.TemporaryDirectory() as folder:
        assert about_learning(write_run(Path(folder), losses.tolist(), every)) == []


def test_another_trainers_divergence_is_found(tmp_path):
    found = read(tmp_path, log_of("megatron-lm", falling(80, loss=lambda n: 2 + 4 / (1 + n) if n < 60 else 7.5)))
    assert found["findings"][0]["kind"] == "divergence"
    assert "before iteration 610" in found["findings"][0]["advice"]
    from_the_start = read(tmp_path, log_of("megatron-lm", falling(9, loss=lambda n: 500 - 200 * (n % 3))))
    assert "Guessing gives at most" in from_the_start["findings"][0]["evidence"]


def test_a_real_run_that_is_stopped_before_its_first_record_has_diverged(corpus, tmp_path):
    with pytest.raises(MegatrainError, match="were all skipped"):
        train(corpus, save=tmp_path, lr=1e30, train_iters=200, log_interval=100, engine="ddp")
    assert [kind for kind, _ in about_learning(tmp_path)] == ["divergence"]
