"""Muon keeps the promise."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import default_collate

from megatrain import InputError
from megatrain.optim.muon.rule import orthogonalised
from tests.comparing import assert_close
from tests.engine.test_parity import assert_follows
from tests.helpers import LAYOUTS, finetune, layout, stored_tensors, train
from tests.parallel.layouts import EXPERT, GPT, LLAMA, MIXTURE, PIPELINE, TENSOR, numbers
from tests.reference import gpt_logits

MUON = {"optimizer": "muon", "eod_mask_loss": True}
MODERN = MUON | {"qk_layernorm": True, "squared_relu": True, "zero_init_projections": True, "z_loss": 1e-3}


def by_singular_values(matrix):
    """What Newton-Schulz does, by another road."""
    left, values, right = torch.linalg.svd(matrix.double() / matrix.norm(), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return (left * values @ right).float() * 0.2 * max(matrix.shape) ** 0.5


@pytest.fixture(scope="module")
def reference(corpus, tmp_path_factory):
    run, samples = tmp_path_factory.mktemp("still"), []
    train(corpus, lr=0, save=run, collate_fn=lambda b: samples.extend(b) or default_collate(b), eval_iters=0, **MUON)
    stored = stored_tensors(run / "global_step10")
    weights = {name.removeprefix("weights/"): w.requires_grad_() for name, w in stored.items() if "weights/" in name}
    matrices = [w for name, w in weights.items() if "blocks" in name and w.dim() == 2]
    tables = [w for name, w in weights.items() if "embedding" in name]
    vectors = [w for w in weights.values() if w.dim() == 1]
    adam = torch.optim.AdamW([{"params": tables, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0}])
    losses, norms, momenta = [], [], {}
    for step in range(1, 11):
        batch = default_collate(samples[8 * step - 8 : 8 * step])
        rate = 0.01 * (step / 3 if step <= 3 else (1 + math.cos(math.pi * (step - 3) / 17)) / 2)
        loss = F.cross_entropy(gpt_logits(weights, batch["tokens"], 2, 3).flatten(0, 1), batch["labels"].flatten())
        for weight, gradient in zip(weights.values(), torch.autograd.grad(loss, list(weights.values())), strict=True):
            weight.grad = gradient
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(weights.values(), 1.0).item())
        for group in adam.param_groups:
            group["lr"] = rate
        adam.step()
        for matrix in matrices:
            momenta[matrix] = 0.95 * momenta.get(matrix, 0) + matrix.grad
            matrix.data -= rate * (0.1 * matrix.data + by_singular_values(matrix.grad + 0.95 * momenta[matrix]))
    return losses, norms


@pytest.mark.parametrize("shape", [(6, 20), (20, 6), (1, 5)])
def test_the_update_is_torchs_muons(shape):
    torch.manual_seed(0)
    weight = torch.zeros(shape, requires_grad=True)
    weight.grad = torch.randn(shape)
    ours = orthogonalised(weight.grad, 5, torch.float32)
    torch.optim.Muon([weight], lr=1, adjust_lr_fn="match_rms_adamw").step()
    torch.testing.assert_close(-ours, weight.data, atol=0.03, rtol=0)  # torch's is in bf16
    assert not orthogonalised(torch.zeros(shape), 5, torch.float32).any()


@pytest.mark.parametrize(("config", "ranks"), [("zero0", 1), ("zero2", 1), *((config, 2) for config in LAYOUTS)])
def test_muon_follows_a_plain_loop_on_every_layout(corpus, reference, on, config, ranks):
    assert_follows(on(ranks)(train, corpus, config, **MUON), reference, 1e-4)


@pytest.mark.slow
def test_zero3_may_step_its_groups_in_parts(corpus, reference, pair):
    config = layout("zero3")
    config["zero_optimization"]["sub_group_size"] = 500
    assert_follows(pair(train, corpus, config, **MUON), reference, 1e-4)


@pytest.mark.parametrize(
    ("ranks", "config", "split", "model"),
    [
        (2, "zero0", TENSOR, GPT),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                *((4, config, TENSOR, LLAMA) for config in ["zero0", "zero1", "zero2", "zero3", "zero2_offload"]),
                (4, "zero2", {"tensor_model_parallel_size": 4}, LLAMA),
                (4, "zero1", TENSOR | PIPELINE, GPT),
                (4, "zero2", TENSOR | EXPERT, MIXTURE),
                (4, "zero3", TENSOR, MIXTURE),
            ]
        ),
    ],
)
def test_tensor_ranks_orthogonalise_whole_matrices(corpus, on, ranks, config, split, model):
    run = model | MUON
    assert_close(numbers(on(ranks)(train, corpus, config, **run, **split)), numbers(train(corpus, **run)))


@pytest.mark.parametrize(("ranks", "config"), [(2, "zero1"), pytest.param(4, "zero3", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_tensor_ranks_orthogonalise_loras_factors(base, corpus, on, ranks, config):
    run = {"load_pretrained": base, "train_data": corpus, "lora_rank": 2, "optimizer": "muon", "micro_batch_size": 2}
    assert_close(on(ranks)(finetune, config, **run, **TENSOR), finetune(**run))


@pytest.mark.slow
def test_zero3s_groups_must_be_the_same_on_the_tensor_ranks(corpus, pair):
    config = layout("zero3")
    config["zero_optimization"]["sub_group_size"] = 500
    with pytest.raises(InputError, match="sub_group_size"):
        pair(train, corpus, config, **MUON, **TENSOR)
    even = LLAMA | MUON | {"ffn_hidden_size": 26}
    assert_close(numbers(pair(train, corpus, config, **even, **TENSOR)), numbers(train(corpus, **even)))


@pytest.mark.parametrize(("config", "precision"), [("zero0", "bf16"), ("zero2", "fp16"), ("zero3", "bf16")])
@pytest.mark.slow
def test_low_precision_stays_near(corpus, reference, pair, config, precision):
    assert_follows(pair(train, corpus, config, precision=precision, initial_loss_scale=1024, **MUON), reference, 0.1)


@pytest.mark.slow
def test_the_modern_recipe_resumes_exactly_and_through_layouts(corpus, pair, tmp_path):
    run = MODERN | {"rampup_batch_size": [2, 3, 25], "skip_iterations": "4"}
    whole = train(corpus, "zero2", **run).losses
    same = [train(corpus, "zero2", save=tmp_path / "same", exit_interval=5, **run).losses for _ in range(2)]
    assert [*same[0][:3], same[0][4], *same[1]] == whole[:3] + whole[4:]
    moved = [pair(train, corpus, config, save=tmp_path, exit_interval=4, **run) for config in ("zero3", "zero1")]
    moved.append(train(corpus, "zero0", save=tmp_path, **run | {"micro_batch_size": 4}))
    losses = [loss for curve in moved for loss in curve.losses]
    assert_close(losses[:3] + losses[4:], whole[:3] + whole[4:])
    names = stored_tensors(tmp_path / "global_step10")
    assert "optimizer/momentum/blocks.0.attention.qkv.weight" in names
    assert "optimizer/exp_avg/blocks.0.attention.qkv.weight" not in names
    assert "optimizer/exp_avg/embedding.tokens.weight" in names
    with pytest.raises(InputError, match="can't change the optimizer"):
        train(corpus, save=tmp_path, **run | {"optimizer": "adam"})


def test_a_refused_step_leaves_the_momentum_alone(corpus, tmp_path):
    train(corpus, "zero2", save=tmp_path, train_iters=2, ignore_grad_norm=1e-9, **MUON)
    momenta = [value for name, value in stored_tensors(tmp_path / "global_step2").items() if "/momentum/" in name]
    assert len(momenta) == 8
    assert not any(momentum.any() for momentum in momenta)


@pytest.mark.gpu
@pytest.mark.parametrize("config", LAYOUTS)
def test_muon_on_a_gpu(corpus, reference, config):
    assert_follows(train(corpus, config, **MUON), reference, 1e-3)
