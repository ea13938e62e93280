"""Context parallelism beside the other splits, and over more ranks than heads."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatrain.config.layouts import query_stripes
from megatrain.models.masks import Share, mask_for, plain
from tests import chat_styles
from tests.comparing import assert_close
from tests.engine.bitwise.runs import differences, outcome, trained
from tests.helpers import finetune, settings_of, train, write_rows
from tests.parallel.layouts import CONTEXT, EXPERT, GPT, LLAMA, MIXTURE, PIPELINE, TENSOR, numbers
from tests.parallel.test_curves import MODELS, alone
from tests.tasks.test_dpo import PAIRS, RUN, as_chats

FOUR = {"context_parallel_size": 4}
PACKED = {"reset_attention_mask": True, "reset_position_ids": True}
TWO_HEADS = LLAMA | PACKED | {"num_attention_heads": 2, "num_key_value_heads": 1}
BALANCED = TWO_HEADS | MIXTURE | {"moe_loss_coeff": 0.1}
GENTLE = {"lr": 0.002}  # at the usual rate, even another micro-batch size moves these curves by over 1e-5
LATENT = (
    GPT
    | GENTLE
    | {
        "model": "llama",
        "multi_latent_attention": True,
        "qk_head_dim": 3,
        "qk_pos_emb_head_dim": 4,
        "v_head_dim": 9,
    }
)
HYBRID = GPT | PACKED | {"model": "qwen3-next", "hidden_size": 24, "kv_channels": 8, "linear_attention_freq": 3}
HYBRID |= {"num_key_value_heads": 1, "linear_num_key_heads": 3, "linear_num_value_heads": 6} | GENTLE
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("ranks", "config", "split", "model"),
    [
        pytest.param(4, "zero1", FOUR, TWO_HEADS, id="four on two heads"),
        pytest.param(4, "zero3", TENSOR | CONTEXT, HYBRID, id="delta net", marks=slow),
        pytest.param(4, "zero1", FOUR, HYBRID | {"recompute_granularity": "full"}, id="delta net on four", marks=slow),
        pytest.param(4, "zero1", CONTEXT | PIPELINE | EXPERT, HYBRID | MIXTURE, id="delta mixture", marks=slow),
        pytest.param(4, "zero1", TENSOR, HYBRID | {"optimizer": "muon"}, id="delta net with muon", marks=slow),
        pytest.param(2, "zero2", CONTEXT | EXPERT, BALANCED, id="expert", marks=slow),
        pytest.param(8, "zero1", TENSOR | CONTEXT | PIPELINE, LLAMA | PACKED, id="tensor and pipeline", marks=slow),
        pytest.param(8, "zero0", TENSOR | CONTEXT | PIPELINE | EXPERT, BALANCED, id="all four", marks=slow),
        pytest.param(4, "zero1", CONTEXT | EXPERT, BALANCED, id="expert and data", marks=slow),
        pytest.param(4, "zero1", FOUR | EXPERT, BALANCED, id="experts within a sample", marks=slow),
        pytest.param(4, "zero2", CONTEXT | {"expert_parallel_size": 4}, BALANCED, id="across samples", marks=slow),
        pytest.param(4, "zero3", TENSOR | CONTEXT, MODELS["modern"], id="value residual", marks=slow),
        pytest.param(4, "zero0", TENSOR | CONTEXT | {"sequence_parallel": False}, GPT, id="whole tokens", marks=slow),
        pytest.param(4, "zero0", FOUR, LLAMA | {"window_size": 4, "num_key_value_heads": 3}, id="window", marks=slow),
        pytest.param(4, "zero0", TENSOR | CONTEXT, LATENT | PACKED, id="latent", marks=slow),
        pytest.param(4, "zero0", FOUR, MODELS["glm"], id="glm", marks=slow),
        pytest.param(
            4,
            "zero1",
            CONTEXT | PIPELINE | {"num_layers_per_virtual_pipeline_stage": 1},
            TWO_HEADS | {"num_layers": 4},
            id="interleaved",
            marks=slow,
        ),
    ],
)
def test_the_curve_is_one_ranks(corpus, on, ranks, config, split, model):
    assert_close(numbers(on(ranks)(train, corpus, config, **model, **split)), alone(corpus, model), 1e-5)


@slow
def test_a_run_resumes_from_each_layout_to_each_other(corpus, tmp_path, on):
    layouts = [(8, TENSOR | CONTEXT | PIPELINE), (4, CONTEXT | EXPERT), (4, FOUR)]
    model = BALANCED | {"train_iters": 14, "eval_iters": 0}
    legs = [layouts[number] for number in (0, 1, 2, 0, 2, 1, 0)]
    curves = [
        on(ranks)(train, corpus, "zero1", save=tmp_path, exit_interval=2, **model, **each) for ranks, each in legs
    ]
    joined = [value for part in ("losses", "norms") for curve in curves for value in getattr(curve, part)]
    assert_close(joined, alone(corpus, model), 1e-5)


@slow
@pytest.mark.parametrize(
    ("ranks", "split"),
    [(4, FOUR), (4, TENSOR | CONTEXT), (4, CONTEXT | PIPELINE), (2, CONTEXT | EXPERT)],
    ids=["four on two heads", "tensor", "pipeline", "expert"],
)
def test_more_replicas_reach_the_same_bits(corpus, tmp_path, on, ranks, split):
    run = BALANCED | split | {"train_iters": 3}
    on(ranks)(trained, corpus, "zero0", tmp_path / "fewer", **run)
    on(2 * ranks)(trained, corpus, "zero1", tmp_path / "more", **run)
    assert not differences(outcome(tmp_path / "fewer"), outcome(tmp_path / "more"))


@slow
def test_three_splits_resume_to_the_same_bits_at_another_stage(corpus, tmp_path, on):
    run = TWO_HEADS | TENSOR | CONTEXT | PIPELINE | {"train_iters": 4, "eval_interval": 2}
    on(8)(trained, corpus, "zero0", tmp_path / "whole", **run)
    for stage in ("zero1", "zero0"):
        on(8)(trained, corpus, stage, tmp_path / "halves", exit_interval=2, **run)
    assert not differences(outcome(tmp_path / "whole"), outcome(tmp_path / "halves"))


@pytest.mark.parametrize(
    ("task", "split"),
    [("dpo", TENSOR | CONTEXT), ("sft", FOUR), ("dpo", CONTEXT | PIPELINE)],
    ids=["dpo", "sft", "dpo in a pipeline"],
)
@slow
def test_chats_tune_as_on_one_rank(tmp_path, four, task, split):
    chat_styles.saved_model(tmp_path / "model")
    rows = [as_chats(*pair) for pair in PAIRS]
    run = RUN if task == "dpo" else {"task": task, "lr": 1e-3}
    rows = rows if task == "dpo" else [{"messages": row["prompt"] + row["chosen"]} for row in rows]
    data = write_rows(tmp_path / "rows.jsonl", rows)
    run = run | {"load_pretrained": tmp_path / "model", "train_data": data, "valid_data": data, "epochs": 2}
    assert_close(four(finetune, **run, **split), finetune(**run), 1e-5)


@given(st.integers(1, 4), st.integers(1, 6), st.none() | st.integers(1, 9), st.randoms(use_true_random=False))
def test_the_stripes_masks_are_the_rows_of_the_whole_one(stripes, rows, window, chance):
    length = stripes * rows
    documents = torch.tensor([sorted(chance.choices(range(3), k=length)) for _ in range(2)])
    whole = mask_for(documents, 0, documents, None, window, plain)
    for stripe in range(stripes):
        own = mask_for(documents, 0, documents, None, window, plain, Share(0, 1, stripe, stripes))
        assert torch.equal(own, whole[:, :, stripe::stripes])


@pytest.mark.parametrize(("heads", "context"), [(2, 4), (12, 8), (28, 8), (25, 4), (32, 128)])
def test_ranks_have_the_same_causal_work(heads, context):
    model = settings_of(hidden_size=2 * heads, num_attention_heads=heads).model
    stripes = query_stripes(model, 1, context)
    assert heads % (context // stripes) == 0
    tokens = torch.zeros(1, 1024, dtype=torch.long)
    seen = [mask_for(tokens, 0, tokens, None, None, plain, Share(0, 1, each, stripes)).sum() for each in range(stripes)]
    assert max(seen) < 1.01 * min(seen)
