"""The promise, when the model is split: the curve is one rank's."""

import functools
import json

import pytest
import torch

from megatrain.utils import torch_private
from tests.comparing import assert_close
from tests.helpers import records, stored_tensors, train
from tests.parallel.layouts import CONTEXT, EXPERT, GPT, KINDS, LLAMA, MIXTURE, PIPELINE, TENSOR, numbers

MODERN = LLAMA | {"value_residual": True, "embedding_lr_scale": 2, "output_lr_scale": 0.5, "lr_base_width": 12}
MODELS = {
    "modern": MODERN,
    "modern with one key head": MODERN | {"num_key_value_heads": 1, "checkpoint_activations": True},
    "gpt": GPT,
    "llama": LLAMA,
    "one key head": LLAMA | {"num_key_value_heads": 1, "qk_layernorm": True, "z_loss": 0.01, "add_qkv_bias": True},
    "three key heads": LLAMA | {"num_key_value_heads": 3, "reset_attention_mask": True, "reset_position_ids": True},
    "glm": {"num_layers": 3, "model": "glm"},
    "glm with a memory": {"num_layers": 3, "model": "glm", "mem_length": 6},
    "experts": MIXTURE,
}


@functools.cache
def _alone(corpus, keywords):
    return numbers(train(corpus, **json.loads(keywords)))


def alone(corpus, keywords):
    return _alone(corpus, json.dumps(keywords))


@pytest.mark.parametrize("model", ["gpt", "llama"])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_on_two_ranks(corpus, pair, kind, model):
    assert_close(numbers(pair(train, corpus, **MODELS[model], **kind)), alone(corpus, MODELS[model]))


@pytest.mark.parametrize("model", [name for name in MODELS if name not in ("gpt", "llama")])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_each_kind_splits_the_other_models(corpus, pair, kind, model):
    assert_close(numbers(pair(train, corpus, **MODELS[model], **kind)), alone(corpus, MODELS[model]))


@pytest.mark.parametrize(
    ("ranks", "config", "split", "model"),
    [
        (4, "zero1", TENSOR | PIPELINE, GPT | {"value_residual": True}),
        (4, "zero3", TENSOR, MODERN),
        (2, "zero2", EXPERT, MIXTURE),
    ],
    ids=["tensor-pipeline", "tensor-zero3", "expert-zero2"],
)
def test_the_usual_combinations(corpus, on, ranks, config, split, model):
    assert_close(numbers(on(ranks)(train, corpus, config, **model, **split)), alone(corpus, model))


@pytest.mark.parametrize(
    ("ranks", "config", "split", "model"),
    [
        *((4, config, TENSOR, LLAMA) for config in ["zero0", "zero1", "zero2", "zero3_offload"]),
        *((4, config, PIPELINE, GPT) for config in ["zero0", "zero1"]),
        (4, "zero1", {"pipeline_model_parallel_size": 4}, GPT | {"num_layers": 5, "optimizer": "muon"}),
        (4, "zero2", {"tensor_model_parallel_size": 4}, LLAMA),
        (4, "zero2", CONTEXT, GPT),
        (2, "zero3", CONTEXT, LLAMA | {"optimizer": "muon"}),
        *((2, config, EXPERT, MIXTURE) for config in ["zero0", "zero1", "zero2_offload"]),
        (2, "zero2", EXPERT, MIXTURE | {"topk": 1, "expert_interval": 2}),
        (4, "zero2", EXPERT, MIXTURE | {"optimizer": "muon"}),
        (4, "zero1", EXPERT | TENSOR, MIXTURE),
        (2, "zero3", {}, MIXTURE),
    ],
    ids=lambda value: "-".join(name[:6] for name in value if name not in GPT) if isinstance(value, dict) else None,
)
@pytest.mark.slow
def test_kinds_combine_with_each_other_and_with_zero(corpus, on, ranks, config, split, model):
    assert_close(numbers(on(ranks)(train, corpus, config, **model, **split)), alone(corpus, model))


@pytest.mark.parametrize("kind", [*KINDS, EXPERT])
@pytest.mark.parametrize(("precision", "config"), [("bf16", "zero0"), ("bf16", "zero1"), ("fp16", "zero1")])
@pytest.mark.crossing
def test_low_precision_stays_near(corpus, pair, kind, precision, config):
    model = MIXTURE | {"train_iters": 3, "num_experts": 2} if kind == EXPERT else GPT | {"train_iters": 3}
    curve = pair(train, corpus, config, precision=precision, initial_loss_scale=1024, **model, **kind)
    assert_close(numbers(curve), alone(corpus, model), 0.05 if precision == "bf16" else 0.005)


@pytest.mark.parametrize("kind", [*KINDS, EXPERT])
@pytest.mark.parametrize("recomputation", ["full", "selective"])
@pytest.mark.slow
def test_recomputation_repeats_the_collectives(corpus, pair, kind, recomputation):
    curve = pair(train, corpus, recompute_granularity=recomputation, **MIXTURE, **kind)
    assert_close(numbers(curve), alone(corpus, MIXTURE))


def _compiled(corpus, **keywords):
    before = torch_private.compiler_counts()
    curve = train(corpus, compile=True, **keywords)
    return curve, *(now - then for now, then in zip(torch_private.compiler_counts(), before, strict=True))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "kind", "recomputation"),
    [
        (GPT | {"num_layers": 10}, TENSOR, None),
        (MODELS["one key head"], TENSOR, "selective"),
        (LLAMA, CONTEXT, "selective"),
        (MIXTURE | {"moe_loss_coeff": 0.5}, EXPERT, "selective"),
        (MIXTURE | {"moe_loss_coeff": 0.5, "moe_train_capacity_factor": 1.0}, TENSOR, "full"),
    ],
    ids=["tensor", "tensor-selective", "sequence-selective", "expert-selective", "mixture-full"],
)
def test_split_blocks_share_one_graph_with_no_break(corpus, pair, model, kind, recomputation):
    curve, graphs, breaks = pair(_compiled, corpus, recompute_granularity=recomputation, **model, **kind)
    assert (graphs, breaks) == (2, 0)  # the block's, and the loss's
    assert_close(numbers(curve), alone(corpus, model))


@pytest.mark.parametrize("kind", [TENSOR, PIPELINE, EXPERT])
@pytest.mark.slow
def test_the_balancing_loss_follows_only_the_micro_batches(corpus, pair, kind):
    balanced = MIXTURE | {"moe_loss_coeff": 0.5, "moe_train_capacity_factor": 1.0}
    assert_close(numbers(pair(train, corpus, **balanced, **kind)), alone(corpus, balanced))
    assert abs(alone(corpus, balanced)[10] - alone(corpus, MIXTURE)[10]) > 1e-3


@pytest.mark.parametrize(
    ("model", "legs"),
    [
        (
            LLAMA | {"untie_embeddings_and_output_weights": False},
            [(1, "zero0", {}), (2, "zero1", TENSOR), (2, "zero1", PIPELINE), (2, "zero2", CONTEXT), (2, "zero3", {})],
        ),
        (GPT, [(4, "zero3", TENSOR), (4, "zero0", {"tensor_model_parallel_size": 2} | PIPELINE), (1, "zero2", {})]),
        (
            MIXTURE,
            [(1, "zero0", {}), (2, "zero2", EXPERT), (4, "zero1", {"expert_parallel_size": 4}), (2, "zero3", {})],
        ),
    ],
    ids=["llama", "gpt", "experts"],
)
def test_a_run_changes_its_layout_by_resuming(corpus, tmp_path, on, model, legs):
    model = model | {"train_iters": 3 * len(legs), "eval_iters": 0}
    curves = [
        on(ranks)(train, corpus, zero, save=tmp_path, exit_interval=3, **model, **split) for ranks, zero, split in legs
    ]
    joined = [value for part in ("losses", "norms") for curve in curves for value in getattr(curve, part)]
    assert_close(joined, alone(corpus, model))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_with_dropout_a_resume_on_the_same_layout_is_exact(corpus, tmp_path, pair, kind):
    run = GPT | kind | {"hidden_dropout": 0.2, "attention_dropout": 0.2, "train_iters": 6}
    pair(train, corpus, "zero1", save=tmp_path / "whole", **run)
    for _ in range(2):
        pair(train, corpus, "zero1", save=tmp_path / "halves", exit_interval=3, **run)
    whole, halves = (stored_tensors(tmp_path / name / "global_step6") for name in ("whole", "halves"))
    assert all(torch.equal(whole[name], halves[name]) for name in whole)


def test_the_log_shows_the_bubble_and_each_experts_load(corpus, tmp_path, pair):
    pair(train, corpus, save=tmp_path, train_iters=2, **MIXTURE | PIPELINE | {"moe_train_capacity_factor": 0.5})
    record = records(tmp_path, "train")[-1]
    assert record["timers_min_ms"]["pipeline bubble"] > 0
    assert torch.tensor(record["expert_load"]).sum(1).tolist() == pytest.approx([1, 1, 1], abs=1e-4)
    assert 0.45 < record["dropped_share"] < 0.7
    assert 0.9 < record["balancing_loss"] < 2
    assert (tmp_path / "train.log").read_text().count("expert load (%) in mixture") == 6


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [{}, *KINDS, EXPERT])
def test_the_tuned_gpu_path_stays_near_one_rank(corpus, on, kind):
    model = MIXTURE | LLAMA | {"num_experts": 2}
    curve = on(2 if kind else 1)(train, corpus, "zero1", precision="bf16", compile=True, **model, **kind)
    assert_close(curve.losses, alone(corpus, model)[:10], 0.05)
