"""The main jobs on the CUDA path, against the same jobs on a CPU in fp32."""

import json
import os
import subprocess
import sys

import pytest
import torch

from megatrain.models import loss
from tests import chat_styles
from tests.comparing import assert_close
from tests.convert.test_own_classes_get_the_same import MIXTURES
from tests.helpers import TINY, command, finetune, flags, records, train, write_rows
from tests.parallel.layouts import CONTEXT, EXPERT, PIPELINE, TENSOR

pytestmark = pytest.mark.gpu

# Its sizes are aligned, so that it takes the fast kernels. Its norms lie on both sides of the clipping.
LLAMA = {
    "model": "llama",
    "hidden_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "ffn_hidden_size": 48,
    "seq_length": 16,
    "micro_batch_size": 4,
    "train_iters": 4,
    "initial_loss_scale": 1024,
}
MIXTURE = LLAMA | {"num_experts": 4, "topk": 2}
TOLERANCES = {"fp32": 1e-4, "fp16": 5e-3, "bf16": 3e-2}


def on_a_cpu(corpus, folder, model):
    """The losses and the norms of a process that sees no card."""
    words = flags(**TINY | model, data_path=corpus, save=folder, engine="ddp")
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, "-m", "megatrain", "pretrain", *words], env=hidden, check=True)
    return [record[name] for name in ("loss", "grad_norm") for record in records(folder, "train")]


@pytest.fixture(scope="module")
def dense(corpus, tmp_path_factory):
    return on_a_cpu(corpus, tmp_path_factory.mktemp("dense"), LLAMA)


@pytest.fixture(scope="module")
def sparse(corpus, tmp_path_factory):
    return on_a_cpu(corpus, tmp_path_factory.mktemp("sparse"), MIXTURE)


def assert_follows(curve, reference, precision):
    assert_close(curve.losses + curve.norms, reference, TOLERANCES[precision])


@pytest.mark.parametrize("config", ["zero0", "zero1", "zero2", "zero3"])
@pytest.mark.parametrize(("ranks", "precision"), [(1, "bf16"), (1, "fp16"), (2, "bf16"), (2, "fp16"), (2, "fp32")])
def test_eager_pretraining(corpus, dense, on, ranks, precision, config):
    assert_follows(on(ranks)(train, corpus, config, precision=precision, **LLAMA), dense, precision)


@pytest.mark.parametrize(
    ("ranks", "precision", "config"),
    [(1, "bf16", "zero0"), (1, "fp16", "zero3"), (2, "bf16", "zero3"), (2, "fp16", "zero1")],
)
def test_compiled_pretraining(corpus, dense, on, ranks, precision, config):
    assert_follows(on(ranks)(train, corpus, config, precision=precision, compile=True, **LLAMA), dense, precision)


@pytest.mark.parametrize(
    ("config", "split"),
    [("zero0", TENSOR), ("zero3", TENSOR), ("zero1", PIPELINE), ("zero2", CONTEXT), ("zero2_offload", TENSOR)],
    ids=str,
)
def test_a_split_model(corpus, dense, pair, config, split):
    assert_follows(pair(train, corpus, config, **LLAMA, **split), dense, "fp32")


@pytest.mark.parametrize("recomputation", ["none", "selective"])
def test_a_compiled_block_divides_its_tokens(corpus, dense, pair, recomputation):
    run = LLAMA | TENSOR | {"precision": "bf16", "compile": True, "recompute_granularity": recomputation}
    assert_follows(pair(train, corpus, "zero1", **run), dense, "bf16")


@pytest.mark.parametrize("compile", [False, True])
def test_context_ranks_share_a_head_of_packed_documents(corpus, pair, compile):
    model = LLAMA | {"num_attention_heads": 1, "num_key_value_heads": 1, "reset_attention_mask": True, "seq_length": 15}
    curve = pair(train, corpus, "zero1", precision="bf16", compile=compile, **model | CONTEXT)
    whole = train(corpus, **model)
    assert_follows(curve, whole.losses + whole.norms, "bf16")


def overlapping(corpus, **keywords):
    """The curve, and the fused operators that the compiler has put in. With no card, torch stands in for those."""
    from torch._inductor.fx_passes import micro_pipeline_tp, post_grad
    from torch.distributed import _symmetric_memory

    fused = []

    def fuse(graph):
        micro_pipeline_tp.micro_pipeline_tp_pass(graph)
        fused.extend(node.target.__name__ for node in graph.nodes if "symm_mem" in str(node.target))

    with pytest.MonkeyPatch.context() as patch, torch.compiler.config.patch(force_disable_caches=True):
        patch.setattr(post_grad, "micro_pipeline_tp_pass", fuse)
        patch.setattr(_symmetric_memory, "_is_test_mode", "NULL_CUDA_CARDS" in os.environ)
        return train(corpus, "zero1", tp_comm_overlap=True, **keywords), fused


def test_the_exchanges_of_tensor_ranks_overlap_their_products(corpus, dense, pair):
    curve, fused = pair(overlapping, corpus, precision="bf16", compile=True, **LLAMA | TENSOR)
    assert_follows(curve, dense, "bf16")
    # Each sublayer has one of either kind in the forward pass, and again in the backward pass.
    assert fused.count("fused_all_gather_matmul.default") == fused.count("fused_matmul_reduce_scatter.default") == 4


@pytest.mark.parametrize(("precision", "split"), [("fp32", {}), ("fp32", EXPERT), ("fp16", EXPERT)], ids=str)
def test_a_mixture(corpus, sparse, pair, precision, split):
    assert_follows(pair(train, corpus, "zero2", precision=precision, **MIXTURE, **split), sparse, precision)


@pytest.mark.parametrize("config", ["zero0", "zero1", "zero2", "zero3"])
def test_an_overflow_in_fp16_is_skipped_and_leaves_no_trace(corpus, pair, config):
    run = LLAMA | {"precision": "fp16", "initial_loss_scale": 2**40, "min_loss_scale": 1, "hysteresis": 1}
    steps = pair(overflowing_once, corpus, config, **run).steps
    assert [step.skipped for step in steps] == [True, False, False, False]
    told = pair(train, corpus, config, **run | {"initial_loss_scale": 1024}, skip_iterations="1-1").steps
    assert [(step.loss, step.grad_norm) for step in steps[1:]] == [(step.loss, step.grad_norm) for step in told[1:]]


def overflowing_once(*arguments, **keywords):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "megatrain.optim.loss_scale.LossScale.update", lambda scale, overflowed: vars(scale).update(value=1024)
        )
        return train(*arguments, **keywords)


def test_a_run_resumes_on_other_ranks_and_then_generates(corpus, dense, pair, tmp_path):
    first = pair(train, corpus, "zero3", save=tmp_path, exit_interval=2, **LLAMA)
    second = train(corpus, "zero1", save=tmp_path, **LLAMA)
    assert_close(first.losses + second.losses + first.norms + second.norms, dense)
    assert "the cat" in json.dumps(command("generate", load=tmp_path, prompt="the cat", max_new_tokens=4))


@pytest.mark.parametrize("task", ["dpo", "sft"])
def test_lora_on_a_mixture_learns(corpus, tmp_path, task):
    train(corpus, save=tmp_path / "base", **MIXTURE | {"train_iters": 1})
    replies = {"chosen": " sat", "rejected": " ran"} if task == "dpo" else {"response": " sat"}
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "a cat", **replies}] * 8)
    run = {"load_pretrained": tmp_path / "base", "train_data": data, "lora_rank": 8, "precision": "bf16", "epochs": 4}
    first, *_, last = finetune("zero2", task=task, **run)
    assert last < first


def test_lora_on_the_stacked_experts_of_transformers_learns(tmp_path):
    chat_styles.saved_model(tmp_path / "base", "glm4_moe", **MIXTURES["glm4_moe"])
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "a cat", "response": " sat"}] * 8)
    run = {"load_pretrained": tmp_path / "base", "lora_rank": 8, "precision": "bf16", "epochs": 4}
    first, *_, last = finetune("zero2", task="sft", train_data=data, **run)
    assert last < first


def test_a_planted_cpu_tensor_in_the_loss_is_found(corpus, monkeypatch):
    def softmax(*arguments, original=loss._softmax):
        losses, *others = original(*arguments)
        return losses + torch.zeros(losses.shape), *others

    monkeypatch.setattr(loss, "_softmax", softmax)
    with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
        train(corpus, precision="bf16", **LLAMA)
