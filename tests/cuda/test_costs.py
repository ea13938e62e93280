"""What a rank takes and sends on a card, against `plan`; and the counts by which `benchmarks/cuda_cost.py` races."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.cuda.costs import recording_costs
from tests.helpers import command, flags

pytestmark = pytest.mark.gpu

SIZES = {"num_layers": 8, "hidden_size": 2048, "num_attention_heads": 16, "seq_length": 2048, "vocab_size": 50_257}
RUN = SIZES | {"micro_batch_size": 4, "global_batch_size": 32, "precision": "bf16", "train_iters": 100}


@pytest.mark.parametrize(
    "layout",
    [
        {"model": "llama", "ranks": 4, "zero_stage": 3, "compile": True},
        {"ranks": 4, "zero_stage": 2, "tensor_model_parallel_size": 2, "recompute_granularity": "selective"},
        {"ranks": 4, "zero_stage": 0, "pipeline_model_parallel_size": 2},
    ],
    ids=str,
)
def test_plan_knows_what_the_allocator_reserves_and_what_a_rank_sends(layout):
    run = RUN | layout
    script = Path(__file__).parents[2] / "benchmarks" / "cuda_plan.py"
    hollow = os.environ | {"NULL_CUDA_HOLLOW": "1"}
    said = subprocess.check_output([sys.executable, script, "--side", *flags(**run)], env=hollow, text=True)
    reserved, sent, *_ = map(int, said.partition("measured:")[2].split())
    plan = command("plan", gpu="h100", memory_budget="1MB", **run)
    assert plan["peak_memory_bytes"] == pytest.approx(reserved, rel=0.05)
    assert plan["sent_bytes"] == pytest.approx(sent, rel=0.01)


def test_each_kernel_is_charged_what_it_moves_or_multiplies():
    x, weight = torch.ones(32, 64, device="cuda"), torch.ones(64, 16, device="cuda")
    row, ids = torch.ones(64, device="cuda"), torch.zeros(4, dtype=torch.long, device="cuda")
    heads = torch.ones(1, 2, 32, 64, device="cuda", dtype=torch.bfloat16)
    with recording_costs() as bill:
        x @ weight
        x.add_(row.expand_as(x))
        x.zero_()
        x.index_select(0, ids)
        x.view(-1)
        torch.nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
    (attention,) = (name for name in bill if "attention" in name)
    assert bill.pop(attention) == {"launches": 1, "flops": 2 * (2 * heads.numel() * 32) // 2}
    assert bill == {
        "mm": {"launches": 1, "flops": 2 * 32 * 64 * 16},
        "add_": {"launches": 1, "moved": 2 * x.nbytes + row.nbytes},
        "zero_": {"launches": 1, "moved": x.nbytes},
        "index_select": {"launches": 1, "moved": ids.nbytes + 2 * 4 * row.nbytes},
    }
