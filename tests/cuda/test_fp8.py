"""FP8 on the CUDA path, where its products are `_scaled_mm`."""

import json
import subprocess
import sys

import pytest

from megatrain.utils.torch_private import compiler_counts
from tests.comparing import assert_close
from tests.cuda import twins
from tests.cuda.test_jobs import LLAMA
from tests.cuda.waiting import pretraining_waits, within_passes
from tests.helpers import ROOT, finetune, flags, train
from tests.parallel.layouts import TENSOR

pytestmark = pytest.mark.gpu

BF16 = LLAMA | {"precision": "bf16", "global_batch_size": 4, "train_iters": 3}
PRODUCTS = 3 * 4 * 2 * BF16["train_iters"]  # three for each of the four linear layers of two blocks


@pytest.fixture
def products(monkeypatch):
    """Gains an item for each FP8 product that this process computes."""
    calls, multiply = [], twins._TWINS["_scaled_mm"]

    def counting(*arguments, **keywords):
        calls.append(1)
        return multiply(*arguments, **keywords)

    monkeypatch.setitem(twins._TWINS, "_scaled_mm", counting)
    return calls


@pytest.fixture(scope="module")
def in_bf16(corpus):
    return train(corpus, **BF16).losses


@pytest.mark.parametrize(
    ("compile", "recomputation", "format", "recipe"),
    [
        (False, "none", "hybrid", "rowwise"),
        (False, "selective", "e4m3", "tensorwise"),
        (True, "none", "hybrid", "tensorwise"),
        (True, "selective", "e4m3", "rowwise"),
    ],
)
def test_each_product_of_the_blocks_is_one_scaled_mm(corpus, in_bf16, products, compile, recomputation, format, recipe):
    breaks = compiler_counts()[1]
    run = {"compile": compile, "recompute_granularity": recomputation, "fp8_format": format, "fp8_recipe": recipe}
    assert_close(train(corpus, **BF16, **run).losses, in_bf16, 3e-2)
    assert len(products) == PRODUCTS
    assert compiler_counts()[1] == breaks


def test_compiled_ddp_casts_its_fp32_weights(corpus, products):
    run = BF16 | {"config": None, "engine": "ddp"}
    assert_close(train(corpus, fp8_format="hybrid", compile=True, **run).losses, train(corpus, **run).losses, 3e-2)
    assert len(products) == PRODUCTS


def test_tensor_ranks_whose_parts_are_not_aligned(corpus, in_bf16, pair):
    assert_close(pair(train, corpus, "zero3", fp8_format="hybrid", **BF16, **TENSOR).losses, in_bf16, 3e-2)


def test_the_scales_make_the_host_wait_for_nothing(corpus):
    assert not within_passes(pretraining_waits(corpus, precision="bf16", fp8_format="hybrid"))


def test_a_compiled_table_task_with_any_count_of_tokens(base, files, products):
    run = {"task": "classify", "load_pretrained": base, "train_data": files["train_data"], "precision": "bf16"}
    run |= {"lr": 1e-4, "train_iters": 4, "epochs": None}
    assert_close(finetune(fp8_format="hybrid", compile=True, **run), finetune(**run), 3e-2)
    assert products


def test_an_a100_emulates_it_and_says_so(corpus):
    code = f"from tests.helpers import train; train({str(corpus)!r}, None, engine='ddp', fp8_format='hybrid', **{BF16})"
    command = [sys.executable, "-m", "tests.cuda", "--gpu", "a100", "python", "-c", code]
    assert "emulated" in subprocess.run(command, check=True, capture_output=True, text=True).stdout


def test_two_blocks_of_llama_8b_compile_whole_with_every_product_in_fp8():
    run = {
        "config": "recipes/llama-8b.yaml",
        "num_layers": 2,
        "ranks": 2,
        "tensor_model_parallel_size": 2,
        "zero_stage": 1,
        "global_batch_size": 1,
        "micro_batch_size": 1,
        "compile": True,
    }
    words = [sys.executable, "-m", "tests.cuda", "--hollow", "python", "benchmarks/cuda_fp8.py"]
    done = subprocess.run([*words, *flags(**run, fp8_format="hybrid")], cwd=ROOT, stdout=subprocess.PIPE, check=True)
    facts = json.loads(done.stdout.splitlines()[-1])
    weights = 2 * 4096 * (6144 + 4096 + 3 * 14336) // 2  # of two blocks, on one of two tensor ranks
    assert facts["products"]["_scaled_mm"]["flops"] == 6 * weights * 8192
    assert facts["graphs"] and not facts["graph_breaks"]
