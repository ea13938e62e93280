"""Skips, streaks of them, and rollbacks."""

import json
import math
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import megatrain
from megatrain import InputError
from megatrain.config.values import parse_ranges
from megatrain.errors import MegatrainError
from megatrain.monitor.spikes import Spike
from megatrain.training.trainer import Skipping
from tests.helpers import command, record, records, stored_tensors, train


@pytest.mark.slow
def test_a_streak_of_nan_on_one_rank_stops_both_with_the_weights_intact(start, run):
    job = start(fault="not_a_number 1 3", zero_stage=3, train_iters=100, save_interval=2, max_skipped_in_a_row=5)
    assert job.exit_codes() == [1, 1]
    assert "megatrain: error: iterations 3 to 7 were all skipped" in job.output
    assert [entry["reason"] for entry in records(run, "skip")] == ["not finite"] * 5
    torch.testing.assert_close(*(stored_tensors(run / f"global_step{n}") for n in (2, 7)), rtol=0, atol=0)


def test_a_falling_loss_scale_is_no_streak(corpus):
    curve = train(corpus, precision="fp16", initial_loss_scale=2.0**30, max_skipped_in_a_row=4, train_iters=25)
    assert 4 < curve.result.skipped_iterations < 25


@pytest.mark.parametrize(("config", "precision"), [("zero0", "fp16"), ("zero1", "bf16"), ("zero3", "fp32")])
@pytest.mark.slow
def test_a_large_norm_is_skipped_as_if_its_data_had_been_left_out(corpus, run, pair, config, precision):
    same = {"precision": precision, "loss_scale": 8, "train_iters": 6}
    limit = 0.999 * pair(train, corpus, config, **same).norms[0]
    guarded = pair(train, corpus, config, ignore_grad_norm=limit, save=run, **same)
    skipped = [number for number, norm in enumerate(guarded.norms, 1) if norm > limit]
    assert 0 < len(skipped) < 6
    assert [(each["iteration"], each["reason"]) for each in records(run, "skip")] == [
        (n, "large gradient") for n in skipped
    ]
    without = pair(train, corpus, config, skip_iterations=skipped, **same)
    assert [step for step in guarded.steps if not step.skipped] == [step for step in without.steps if not step.skipped]


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_gradient_of_nan_under_a_finite_loss_is_skipped_at_stage_2(precision):
    def step(model, batch):
        output = model(batch)
        output.register_hook(lambda gradient: gradient * (math.nan if batch.any() else 1))
        return output.mean()

    run = {"train_iters": 4, "micro_batch_size": 1, "global_batch_size": 1, "precision": precision, "loss_scale": 8}
    data = [torch.ones(2), torch.zeros(2)]
    curve = record(
        {"zero_optimization": {"stage": 2}}, model=nn.Linear(2, 2), forward_step=step, train_data=data, **run
    )
    assert curve.result.skipped_iterations == 2 and all(map(math.isfinite, curve.losses))


def test_a_skipped_iteration_leaves_batch_norm_as_it_was():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    data = [torch.full([2], math.nan)] * 8
    record(model=model, forward_step=lambda model, batch: model(batch).mean(), train_data=data, train_iters=2)
    assert model[1].running_mean.tolist() == [0, 0]


def regression(bad, run, config="zero0", wild=30, callbacks=(), **keywords):
    """A straight line, with wild targets in the iterations `bad`."""

    class Clock(megatrain.Callback):
        def on_iteration_begin(self, trainer):
            self.trainer = trainer

    clock = Clock()

    def step(model, x):
        is_bad = model.training and clock.trainer.progress.iteration + 1 in bad
        return (model(x) - x.sum(-1, keepdim=True) - x[:, :1].mul(50).sin() - (wild if is_bad else 0)).square().mean()

    torch.manual_seed(0)
    data, model = list(torch.randn(512, 3)), nn.Sequential(nn.Dropout(0.1), nn.Linear(3, 1))
    settings = {"train_iters": 70, "lr": 0.05, "global_batch_size": 64, "micro_batch_size": 32, "log_interval": 1}
    settings |= {"precision": "fp32", "save": run, "save_interval": 7, "keep_last": 1, "eval_interval": 5}
    return record(
        config,
        [clock, *callbacks],
        model=model,
        forward_step=step,
        train_data=data,
        valid_data=data,
        **settings | keywords,
    )


GUARDED = {"max_rollbacks": 2, "spike_patience": 6}
BAD = range(41, 47)


def final_tensors(run):
    return stored_tensors(run / (run / "latest").read_text())


@pytest.mark.parametrize(
    ("ranks", "config"),
    [(1, "zero0"), pytest.param(2, "zero3", marks=pytest.mark.slow), pytest.param(1, "zero2", marks=pytest.mark.gpu)],
)
def test_a_rollback_ends_where_a_run_that_left_the_data_out_does(tmp_path, run, on, ranks, config):
    on(ranks)(regression, BAD, run, config, **GUARDED)
    (event,) = records(run, "rollback")
    assert (event["iteration"], event["from_iteration"], event["skipped_range"]) == (35, 46, [36, 46])
    on(ranks)(regression, BAD, tmp_path / "told", config, skip_iterations="36-46")
    torch.testing.assert_close(final_tensors(run), final_tensors(tmp_path / "told"), rtol=0, atol=0)
    assert json.loads((run / "global_step70/manifest.json").read_text())["state"]["data"]["skipped_ranges"] == [
        [36, 46]
    ]
    assert command("checkpoints", run)["set_aside"][-1] == "global_step42.rolled-back"
    assert command("samples", run, iteration=41)["left_out"]
    curves = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [point.step for point in curves.Scalars("train/lr")] == list(range(1, 71))


@pytest.mark.slow
def test_stops_before_inside_and_after_a_rollback_change_nothing(tmp_path, run):
    regression(BAD, tmp_path / "unbroken", **GUARDED)
    for stop in [40, 43, 46, 38, 70]:
        regression(BAD, run, exit_interval=stop, **GUARDED)
    torch.testing.assert_close(final_tensors(run), final_tensors(tmp_path / "unbroken"), rtol=0, atol=0)


class Crash(megatrain.Callback):
    def on_rollback(self, trainer, repeated_to):
        raise ZeroDivisionError


@pytest.mark.slow
def test_a_rollback_over_a_change_of_batch_size_keeps_it_through_a_crash(tmp_path, run):
    changed = {"bad": range(40, 46), "wild": math.inf, "global_batch_size": 96, **GUARDED}
    for folder in (run, tmp_path / "unbroken"):
        regression([], folder, exit_interval=38, **GUARDED)
    regression(run=tmp_path / "unbroken", **changed)
    with pytest.raises(ZeroDivisionError):
        regression(run=run, callbacks=[Crash()], **changed)
    assert (run / "latest").read_text() == "global_step30"  # the last validation before the spike
    with pytest.raises(InputError, match="--global-batch-size can't change before iteration 45"):
        regression(run=run, **changed | {"global_batch_size": 32})
    regression(run=run, **changed)
    assert records(run, "train")[-1]["consumed_samples"] == 38 * 64 + 32 * 96
    torch.testing.assert_close(final_tensors(run), final_tensors(tmp_path / "unbroken"), rtol=0, atol=0)


def test_a_range_that_the_user_asked_for_can_be_taken_back_until_it_is_reached(corpus, run):
    train(corpus, save=run, skip_iterations="3-3000", exit_interval=4)
    assert [step.left_out for step in train(corpus, save=run, unset="skip_iterations").steps] == [False] * 6
    assert [command("samples", run, iteration=number)["left_out"] for number in (4, 5)] == [True, False]


def test_a_streak_of_large_norms_is_a_spike_too(run):
    assert regression(BAD, run, wild=3, ignore_grad_norm=5, spike_threshold=1e6, **GUARDED).result.iteration == 70
    assert records(run, "rollback")[0]["skipped_range"] == [36, 46]


def test_a_loss_that_rises_with_a_change_of_course_is_no_spike(run):
    regression([], run, exit_interval=40, **GUARDED)
    regression(range(41, 71), run, global_batch_size=32, **GUARDED)
    assert not records(run, "rollback")


def test_a_best_from_the_undone_iterations_is_set_aside(run):
    curve = regression(BAD, run, eval_interval=38, **GUARDED)
    assert (run / "best_step38.rolled-back").is_dir()
    assert (run / "best").resolve().name == f"best_step{curve.result.best_iteration}"


def test_rollbacks_are_limited_and_reach_further_each_time(run):
    with pytest.raises(MegatrainError, match="--max-rollbacks 2 is used up"):
        regression(range(21, 200), run, train_iters=200, **GUARDED)
    assert [event["skipped_range"] for event in records(run, "rollback")] == [[16, 26], [22, 43]]
    assert (run / "latest").read_text() == "global_step35"  # the newest from before the third spike


@pytest.mark.slow
def test_on_clean_data_and_a_spike_that_recovers_the_guards_do_nothing(tmp_path):
    for name, bad in [("clean", []), ("blip", [41, 42])]:
        guarded = regression(bad, tmp_path / name, ignore_grad_norm=1000, **GUARDED)
        assert guarded.steps == regression(bad, None).steps


@given(st.integers(0, 999), st.floats(0.001, 0.2), st.floats(-5, 10))
def test_noise_on_a_falling_loss_is_no_spike_and_a_jump_is(seed, noise, level):
    chance, spike = random.Random(seed), Spike()
    for iteration in range(1, 200):
        spike.observe(iteration, level + 8 / iteration + chance.gauss(0, noise), 6)
        assert spike.length < 10
    for iteration in range(200, 210):
        spike.observe(iteration, chance.choice([level + 5, math.nan]), 6)
    assert spike.length >= 10


@given(st.lists(st.tuples(st.integers(1, 30), st.integers(0, 5))))
def test_ranges_are_read_and_merged(spans):
    skipping = Skipping()
    for first, last in parse_ranges([f"{start}-{start + more}" if more else f"{start}," for start, more in spans]):
        skipping.add(first, last)
    wanted = {start + step for start, more in spans for step in range(more + 1)}
    assert set(filter(skipping.record_if_skipped, range(40))) == wanted
    assert [first for first, _ in skipping.ranges] == sorted(number for number in wanted if number - 1 not in wanted)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"skip_iterations": "9-3"}, "9-3 is no iteration or range"),
        ({"max_rollbacks": 1}, "needs checkpoints"),
        ({"spike_patience": 3}, "add --max-rollbacks"),
    ],
)
def test_mistakes_are_named(corpus, keywords, message):
    with pytest.raises(InputError, match=message):
        train(corpus, **keywords)
