"""What attention, experts and pipelines do only on a card."""

import subprocess
import sys
from importlib import import_module

import pytest
import torch

import megatrain
from megatrain.models.masks import Visibility, attend_densely
from megatrain.models.strips import attend_by_rows
from tests.comparing import assert_close
from tests.cuda.counting import recording_waits
from tests.cuda.waiting import RUN, pretraining_waits, within_passes
from tests.helpers import train
from tests.models.test_experts import random_mixture
from tests.parallel.layouts import EXPERT, PIPELINE

pytestmark = pytest.mark.gpu


def test_selective_recomputation_runs_flex_attention_once(corpus, monkeypatch):
    flex, calls = import_module("torch._higher_order_ops.flex_attention"), []

    def attend(*arguments, original=flex.math_attention):
        calls.append(1)
        return original(*arguments)

    monkeypatch.setattr(flex, "math_attention", attend)  # which gives the compiled kernel its values
    one_pass = RUN | {"num_layers": 1, "global_batch_size": 2, "train_iters": 1, "precision": "bf16"}
    train(corpus, compile=True, recompute_granularity="selective", reset_attention_mask=True, **one_pass)
    assert len(calls) == 1


@pytest.mark.parametrize("compile", [False, True])
def test_expert_parallelism_waits_once_in_a_layer(corpus, pair, compile):
    run = {"num_experts": 4, "topk": 2, "num_layers": 3, "global_batch_size": 4, "precision": "bf16"}
    waits = pair(pretraining_waits, corpus, "zero1", compile=compile, **run, **EXPERT)
    assert len(within_passes(waits)) == 3, waits


def waits_of_a_mixture(dtype, width=64):
    mixture = random_mixture(num_experts=8, topk=2, hidden_size=width).to("cuda", dtype)
    x = torch.randn(100, width, device="cuda", dtype=dtype, requires_grad=True)
    with recording_waits() as waits:
        mixture(x)[0].sum().backward()
    return waits


@pytest.mark.parametrize(
    ("dtype", "width", "count"),
    [(torch.bfloat16, 64, 0), (torch.bfloat16, 36, 1), (torch.float16, 64, 1), (torch.float32, 64, 1)],
    ids=str,
)
def test_experts_with_no_grouped_kernel_wait_once(dtype, width, count):
    assert len(waits := waits_of_a_mixture(dtype, width)) == count, waits


def test_experts_wait_once_on_an_a100():
    code = f"import torch, {__name__} as tests; assert len(tests.waits_of_a_mixture(torch.bfloat16)) == 1"
    subprocess.run([sys.executable, "-m", "tests.cuda", "--gpu", "a100", "python", "-c", code], check=True)


def test_compiled_experts_in_fp16_wait_once_in_a_layer(corpus):
    run = {"num_experts": 4, "topk": 2, "global_batch_size": 2, "precision": "fp16", "compile": True}
    waits = within_passes(pretraining_waits(corpus, **run))
    # The compiler follows its copy with a wait for an event, when the queue is already empty.
    assert [wait.what for wait in waits] == ["stream", "event"] * RUN["num_layers"], waits


class WaitingForTheCard(megatrain.Callback):
    """Waits for the whole card before and after the model, as a user's timing might."""

    def on_train_begin(self, trainer):
        def wait(*unused):
            torch.cuda.synchronize()

        trainer.model.register_forward_pre_hook(wait)
        trainer.model.register_forward_hook(wait)


@pytest.mark.parametrize("chunk", [None, 1])
def test_a_pipeline_runs_although_every_stage_waits_for_its_whole_card(corpus, pair, monkeypatch, chunk):
    monkeypatch.setattr("tests.pair.TIMEOUT_SECONDS", 120)
    run = {"num_layers": 4, "train_iters": 2, "global_batch_size": 10}
    split = PIPELINE | {"num_layers_per_virtual_pipeline_stage": chunk}
    curve, alone = pair(train, corpus, callbacks=[WaitingForTheCard()], **run, **split), train(corpus, **run)
    assert_close(curve.losses + curve.validations, alone.losses + alone.validations)


def test_a_stripe_of_a_long_sample_attends_by_rows():
    torch.manual_seed(0)
    inputs = [torch.randn(1, heads, length, 16) for heads, length in [(2, 600), (1, 1200), (1, 1200)]]
    rule = Visibility(1, 2**30, torch.arange(1200)[None] // 500, None, 2)
    mask = rule.dense(1, range(600), range(1200), torch.device("cpu"))
    ours, dense = ([each.to(device).requires_grad_() for each in inputs] for device in ("cuda", "cpu"))
    attend_by_rows(*ours, *rule._replace(documents=rule.documents.cuda()), 0.0, None).square().sum().backward()
    attend_densely(*dense, mask, 0.0).square().sum().backward()
    torch.testing.assert_close([each.grad.cpu() for each in ours], [each.grad for each in dense], atol=1e-4, rtol=0)
