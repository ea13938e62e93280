import math
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import command, train
from tests.logs.writers import write_run

LENGTH = 60
LOSSES = 3 + np.sin(np.arange(LENGTH + 1.0))  # of each iteration


def logged(losses, interval, epoch, says_since, after=0, since=0):
    """Return the records of a run, whose sums are cleared only at a multiple of the interval."""
    lines = []
    for iteration in range(after + 1, LENGTH + 1):
        if iteration % interval == 0 or iteration % epoch == 0 or iteration == LENGTH:
            record = {"iteration": iteration, "loss": losses[since + 1 : iteration + 1].mean()}
            lines.append(record | ({"since": since} if says_since else {}))
        since = iteration if iteration % interval == 0 else since
    return lines


@given(
    st.integers(1, 10), st.integers(1, 10), st.integers(1, 30), st.integers(7, 99), st.booleans(), st.integers(1, 40)
)
def test_a_branch_parts_at_the_first_interval_that_both_log(ours, theirs, fork, epoch, says_since, later):
    changed = LOSSES + (np.arange(LENGTH + 1) >= fork + later)
    resume = {"event": "resume", "iteration": fork, "changed": {"log_interval": [ours, theirs]}}
    with tempfile.TemporaryDirectory() as folder:
        main = write_run(Path(folder, "main"), logged(LOSSES, ours, epoch, says_since), log_interval=ours)
        own = logged(changed, theirs, epoch, says_since, fork, fork - fork % ours)
        branch = write_run(Path(folder, "branch"), [resume, *own], log_interval=theirs)
        (parting,) = command("logs", main, branch)["comparison"]["partings"]
    if fork + later > LENGTH:
        assert (parting["iteration"], parting["compared"] > 0) == (None, True)
        return
    common = math.lcm(ours, theirs)
    assert fork + later <= parting["iteration"] <= min(LENGTH, common * math.ceil((fork + later) / common))
    window = slice(parting["since"] + 1, parting["iteration"] + 1)
    assert parting["losses"] == pytest.approx([LOSSES[window].mean(), changed[window].mean()])


def test_a_real_branch_from_the_middle_of_an_interval(corpus, tmp_path):
    run = {"log_interval": 4, "train_iters": 12, "engine": "ddp", "lr_decay_style": "constant"}
    train(corpus, save=tmp_path / "main", save_interval=5, **run)
    branches = {"same": {"log_interval": 2}, "faster": {"lr": 0.05}}
    for name, own in branches.items():
        train(corpus, save=tmp_path / name, load=tmp_path / "main/global_step5", **run | own)
    for log in ("", "train.log"):
        found = command("logs", *(tmp_path / name / log for name in ["main", *branches]))["comparison"]["partings"]
        assert [(each["compared"], each["since"], each["iteration"]) for each in found] == [(2, None, None), (2, 4, 8)]
    assert command("logs", tmp_path / "same")["summary"]["restarts"] == 0


@pytest.mark.parametrize(
    ("settings", "gap", "is_rounding"),
    [({"precision": "bf16"}, 0.002, True), ({"precision": "bf16"}, 0.5, False), ({"lr": 2}, 0.002, False)],
)
def test_a_small_gap_between_layouts_is_called_rounding(tmp_path, settings, gap, is_rounding):
    usual = {"precision": "fp32", "lr": 1}
    write_run(tmp_path / "a", [3, 2], **usual)
    write_run(tmp_path / "b", [3, 2 + gap], **usual | settings)
    (parting,) = command("logs", tmp_path / "a", tmp_path / "b")["comparison"]["partings"]
    assert (parting["iteration"], parting["is_rounding"], parting["largest"]) == (20, is_rounding, pytest.approx(gap))


def test_the_rounding_of_a_large_loss_is_no_parting(tmp_path):
    runs = [write_run(tmp_path / name, [loss]) for name, loss in {"a": 5000, "b": 5000.002}.items()]
    assert command("logs", *runs)["comparison"]["partings"][0]["iteration"] is None


def test_a_skip_counts_once_though_two_records_cover_it(tmp_path):
    covering = [{"iteration": until, "since": since, "skipped": 1} for since, until in [(0, 7), (0, 10), (10, 20)]]
    assert command("logs", write_run(tmp_path, covering))["summary"]["skipped"] == 2


def test_a_speed_is_the_work_over_the_time(tmp_path):
    uneven = [{"iteration": n, "iteration_ms": ms, "tokens_per_second": 1e5 / ms} for n, ms in [(1, 100), (2, 900)]]
    assert command("logs", write_run(tmp_path, uneven))["summary"]["rates"]["tokens_per_second"] == pytest.approx(200)
