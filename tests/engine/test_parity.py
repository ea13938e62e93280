"""The promise: the curve is a plain torch loop's, on every layout."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import default_collate

from tests.comparing import assert_close, largest_gap
from tests.helpers import LAYOUTS, stored_tensors, train
from tests.reference import gpt_logits, plain_loop

MASKED = {"eod_mask_loss": True}  # gives each sample its own number of labels


@pytest.fixture(scope="module")
def reference(corpus, tmp_path_factory):
    """The plain loop, from the initial weights and the samples of a run that does not move."""
    run, samples = tmp_path_factory.mktemp("still"), []

    def spy(batch):
        samples.extend(batch)
        return default_collate(batch)

    train(corpus, lr=0, save=run, collate_fn=spy, eval_iters=0, **MASKED)
    stored = stored_tensors(run / "global_step10")
    weights = {name.removeprefix("weights/"): w.requires_grad_() for name, w in stored.items() if "weights/" in name}
    batches = [default_collate(samples[start : start + 8]) for start in range(0, 80, 8)]
    assert len({int((batch["labels"][:2] >= 0).sum()) for batch in batches}) > 1

    def mean_loss(batch):
        return F.cross_entropy(gpt_logits(weights, batch["tokens"], 2, 3).flatten(0, 1), batch["labels"].flatten())

    rates = [0.01 * (n / 3 if n <= 3 else (1 + math.cos(math.pi * (n - 3) / 17)) / 2) for n in range(1, 11)]
    losses, norms = plain_loop(weights.values(), mean_loss, batches, rates, weight_decay=0.1)
    assert min(norms) < 1 < max(norms), "both sides of the clipping are exercised"
    return losses, norms


def assert_follows(curve, reference, tolerance=1e-5):
    assert_close(curve.losses, reference[0], tolerance)
    assert_close(curve.norms, reference[1], tolerance)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("config", LAYOUTS)
def test_fp32_follows_a_plain_loop(corpus, reference, on, config, ranks):
    assert_follows(on(ranks)(train, corpus, config, **MASKED), reference)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("config", LAYOUTS)
@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 0.05), ("fp16", 0.005)])
@pytest.mark.crossing
def test_low_precision_stays_near_a_plain_loop(corpus, reference, on, config, ranks, precision, tolerance):
    curve = on(ranks)(train, corpus, config, precision=precision, initial_loss_scale=1024, **MASKED)
    assert_follows(curve, reference, tolerance)
    assert curve.losses != reference[0]


@pytest.mark.parametrize("config", ["zero0", "zero1", "zero2", "zero3", "zero3_offload"])
def test_no_accumulation_gives_the_same_curve(corpus, reference, config):
    assert_follows(train(corpus, config, micro_batch_size=8, **MASKED), reference)


@pytest.mark.parametrize(("config", "ranks"), [("zero2", 1), ("zero3", 2)])
@pytest.mark.parametrize("recomputation", [None, "selective", "full"])
@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.crossing
def test_tuning_leaves_the_curve_alone(corpus, reference, on, config, ranks, compile, recomputation):
    tuning = {"compile": compile, "recompute_granularity": recomputation}
    assert_follows(on(ranks)(train, corpus, config, **tuning, **MASKED), reference)


@pytest.mark.parametrize("config", ["zero0", "zero2", "zero3_offload"])
def test_with_no_compiler_torch_steps_in_and_says_so(corpus, reference, config, monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    curve = train(corpus, config, compile=True, **MASKED)
    said = capsys.readouterr().out
    assert "torch's fused AdamW (there is no C++ compiler" in said
    assert said.count("runs eagerly") == 1
    assert_follows(curve, reference)


@pytest.mark.parametrize(("config", "name"), [("zero2", "FusedAdam"), ("zero2_offload", "CPUAdam")])
def test_the_summary_names_the_adam(corpus, config, name, capsys):
    train(corpus, config, train_iters=1)
    assert f"DeepSpeed's {name}" in capsys.readouterr().out


def test_prefetching_processes_give_the_same_curve(corpus, reference):
    assert_follows(train(corpus, num_workers=2, **MASKED), reference)


def test_dropout_follows_the_micro_batch_and_not_the_rank(corpus, pair):
    if torch.cuda.is_available():
        pytest.skip("shown on the CPU's generator")
    one, two = train(corpus, hidden_dropout=0.3), pair(train, corpus, "zero2", hidden_dropout=0.3)
    assert largest_gap(one.losses, two.losses) < 1e-5 < largest_gap(one.losses, train(corpus).losses)


@pytest.mark.gpu
@pytest.mark.parametrize("config", LAYOUTS)
def test_the_tuned_gpu_path_stays_near_a_plain_loop(corpus, reference, config):
    assert_follows(train(corpus, config, precision="bf16", compile=True, **MASKED), reference, 0.05)
