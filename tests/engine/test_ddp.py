"""The DDP engine on language models, with and without DeepSpeed."""

import subprocess
import sys

import pytest
import torch

import megatrain
from megatrain.distributed.ranks import pick_device
from tests.comparing import assert_close, largest_gap
from tests.helpers import TINY, flags, records, train
from tests.parallel.layouts import numbers

DDP = {"config": None, "engine": "ddp"}


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("model", [{}, {"model": "llama", "optimizer": "muon", "checkpoint_activations": True}])
def test_it_gives_deepspeeds_curve(corpus, on, ranks, model):
    assert_close(numbers(on(ranks)(train, corpus, **DDP, **model)), numbers(train(corpus, **model)), 1e-5)


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 0.05), ("fp16", 0.005)])
def test_autocast_stays_near(corpus, pair, precision, tolerance):
    low, exact = pair(train, corpus, **DDP, precision=precision, initial_loss_scale=1024), train(corpus)
    assert_close(numbers(low), numbers(exact), tolerance)
    assert largest_gap(low.losses, exact.losses) > 2e-6


@pytest.mark.parametrize("widening", ["value_residual", "qk_layernorm"])
def test_autocast_gives_attention_over_documents_one_type(corpus, widening):
    run = DDP | {widening: True, "reset_attention_mask": True, "train_iters": 2}
    assert_close(train(corpus, **run, precision="bf16").losses, train(corpus, **run).losses, 0.05)


@pytest.mark.slow
def test_a_run_moves_from_ddp_to_zero3_and_back(corpus, tmp_path, pair):
    run = {"train_iters": 12, "ema_decay": 0.9, "eval_interval": 4}
    legs = [
        pair(train, corpus, save=tmp_path, exit_interval=4, **run, **engine)
        for engine in (DDP, {"config": "zero3"}, DDP)
    ]
    joined = [value for part in ("losses", "norms", "validations") for leg in legs for value in getattr(leg, part)]
    assert_close(joined, numbers(train(corpus, **run)), 1e-5)


def reductions(corpus):
    calls = []

    class Count(megatrain.Callback):
        def on_train_begin(self, trainer):
            def hook(state, bucket):
                calls.append(trainer.progress.iteration)
                return (
                    torch.distributed.all_reduce(bucket.buffer(), async_op=True)
                    .get_future()
                    .then(lambda done: done.value()[0])
                )

            trainer.engine._steppers[0]._ddp.register_comm_hook(None, hook)

    train(corpus, **DDP, train_iters=3, micro_batch_size=1, callbacks=[Count()])
    return calls


def test_gradients_are_reduced_once_in_an_iteration_of_four_passes(corpus, pair):
    assert pair(reductions, corpus) == [0, 1, 2]


@pytest.mark.slow
def test_it_runs_where_deepspeed_cannot_be_imported(corpus, tmp_path):
    script = """
import sys
sys.modules["deepspeed"] = None
from megatrain.commands.main import main
print("exit codes", main(sys.argv[1:]), main([*sys.argv[1:], "--engine", "ddp"]))
"""
    words = ["pretrain", *flags(data_path=corpus, save=tmp_path, **TINY)]
    done = subprocess.run([sys.executable, "-c", script, *words], capture_output=True, text=True)
    assert "exit codes 2 0" in done.stdout, done.stderr
    assert "DeepSpeed can't be imported" in done.stderr
    assert_close([entry["loss"] for entry in records(tmp_path, "train")], train(corpus).losses, 1e-5)


@pytest.mark.parametrize(
    ("present", "ranks", "any_device", "expected"),
    [
        ("cuda xpu mps", 2, True, "cuda:0"),
        ("xpu mps", 2, True, "xpu:0"),
        ("mps", 1, True, "mps"),
        ("mps", 2, True, "cpu"),
        ("xpu mps", 1, False, "cpu"),
    ],
)
def test_the_device_is_the_first_that_can_be_used(monkeypatch, present, ranks, any_device, expected):
    for kind in ("cuda", "xpu", "mps"):
        monkeypatch.setattr(getattr(torch, kind), "is_available", lambda kind=kind: kind in present)
    assert str(pick_device(0, ranks, any_device)) == expected


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_autocast_with_compiled_blocks_on_a_gpu(corpus, precision):
    curve = train(corpus, **DDP, precision=precision, initial_loss_scale=1024, compile=True)
    assert_close(curve.losses, train(corpus).losses, 0.05)
