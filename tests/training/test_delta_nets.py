"""A model with gated delta nets, under each feature of training."""

import pytest
import torch

import megatrain
from megatrain.models.compile import tune
from megatrain.utils import torch_private
from tests.comparing import assert_close
from tests.engine.bitwise.runs import differences, outcome, trained
from tests.helpers import evaluate, finetune, record, stored_tensors, train, write_rows
from tests.models.test_delta import random_model
from tests.parallel.layouts import numbers

HYBRID = {"model": "qwen3-next", "linear_attention_freq": 2, "kv_channels": 8, "linear_num_value_heads": 6}
RUN = HYBRID | {"seq_length": 70, "reset_attention_mask": True, "reset_position_ids": True, "train_iters": 4}
RUN |= {"adam_eps": 1e-5, "lr": 0.003, "layernorm_epsilon": 1e-3}


def test_recomputation_and_a_resume_under_zero3_keep_the_curve(corpus, tmp_path):
    whole = train(corpus, **RUN)
    first = train(corpus, **RUN, recompute_granularity="selective", save=tmp_path, exit_interval=2)
    rest = train(corpus, "zero3", **RUN, recompute_granularity="full", save=tmp_path, micro_batch_size=4)
    assert_close(first.losses + rest.losses + first.norms + rest.norms, whole.losses + whole.norms, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("recomputation", ["none", "selective"])
def test_it_compiles_with_no_break(corpus, recomputation):
    torch.compiler.reset()
    graphs, breaks = torch_private.compiler_counts()
    compiled = train(corpus, **RUN, compile=True, recompute_granularity=recomputation, eval_iters=0)
    assert torch_private.compiler_counts() == (graphs + 3, breaks)  # two kinds of block, and the loss
    assert_close(numbers(compiled), numbers(train(corpus, **RUN, eval_iters=0)), 1e-5)


@pytest.mark.slow
def test_one_graph_serves_rows_of_any_length():
    model = random_model(num_layers=1)
    rows = [torch.randint(50, (2, length)) for length in (70, 130, 201)]

    def gradients(tokens):
        documents = (torch.arange(tokens.shape[1]) // 40).repeat(2, 1)
        return torch.autograd.grad(model(tokens, documents=documents).square().mean(), model.parameters())

    expected = [*map(gradients, rows)]
    torch.compiler.reset()
    graphs, breaks = torch_private.compiler_counts()
    tune(model, compile=True, fixed_shapes=False)
    torch.testing.assert_close([*map(gradients, rows)], expected, atol=1e-5, rtol=1e-4)
    assert torch_private.compiler_counts() == (graphs + 1, breaks)


@pytest.mark.slow
@pytest.mark.parametrize(
    "more",
    [{"precision": "bf16"}, {"precision": "fp16", "initial_loss_scale": 1024}, {"fp8_format": "hybrid"}],
    ids=str,
)
def test_narrow_types_stay_near_the_curve(corpus, more, capsys):
    narrow = train(corpus, **RUN | {"precision": "bf16"} | more)
    assert "fp8_format" not in more or "attention.ba" in capsys.readouterr().out
    assert_close(narrow.losses, train(corpus, **RUN).losses, 0.02)


@pytest.mark.slow
def test_muon_takes_only_the_projections(corpus, tmp_path):
    train(corpus, **RUN, optimizer="muon", save=tmp_path)
    names = [name for name in stored_tensors(tmp_path / "global_step4") if "momentum" in name]
    assert {name.split(".")[-2] for name in names if "blocks.0.attention." in name} == {"qkvz", "ba", "out"}


@pytest.mark.slow
def test_a_bitwise_run_has_the_same_bits_on_two_ranks(corpus, pair, tmp_path):
    trained(corpus, "zero0", tmp_path / "one", **RUN)
    pair(trained, corpus, "zero3", tmp_path / "two", **RUN)
    assert not differences(outcome(tmp_path / "one"), outcome(tmp_path / "two"))


@pytest.mark.slow
def test_its_state_remembers_beyond_its_convolution():
    """Each row ends with its first token, which a model of only delta nets can carry only in their states."""
    rows = torch.randint(8, 16, (512, 12), generator=torch.Generator().manual_seed(0))
    rows[:, 0] = torch.arange(512) % 8
    data = [
        {"tokens": row, "labels": torch.full_like(row, -100).index_fill(0, torch.tensor(11), row[0])} for row in rows
    ]
    sizes = {"model": "qwen3-next", "num_layers": 1, "hidden_size": 32, "vocab_size": 16, "seq_length": 12}
    batch = {"global_batch_size": 32, "micro_batch_size": 32, "precision": "fp32"}
    assert record(train_data=data, train_iters=80, lr=0.01, **sizes, **batch).losses[-1] < 0.7  # a guess has 2.08


@pytest.mark.slow
@pytest.mark.parametrize(("task", "more"), [("classify", {}), ("sft", {"lora_rank": 2}), ("dpo", {})], ids=str)
def test_finetuning_packs_rows_as_if_each_ran_alone(task, more, corpus, files, tmp_path):
    train(corpus, **RUN | {"tokenizer": "byte"}, save=tmp_path / "base")
    rows = [{"prompt": f"what is {'the ' * n}sum?", "chosen": "a cat" * n, "rejected": "no"} for n in range(1, 9)]
    if task == "sft":
        rows = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in rows]
    data = files["train_data"] if task == "classify" else write_rows(tmp_path / "rows.jsonl", rows)
    run = {"task": task, "train_data": data, "load_pretrained": tmp_path / "base", "seq_length": 128, **more}
    run |= {"max_position_embeddings": 128, "epochs": None, "train_iters": 3, "adam_eps": 1e-5, "lr": 1e-3}
    alone = finetune(micro_batch_size=1, **run)
    assert_close(finetune(micro_batch_size=8, save=tmp_path / "run", **run), alone, 1e-5)
    assert megatrain.load_model(tmp_path / "run").settings.delta_layers == [0]
    scores = [evaluate(load=tmp_path / "run", data=data, micro_batch_size=size) for size in (1, 8)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-5)
