"""Mixtures of experts: their definition, their grouped products, and a balancing that no layout changes."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatrain import InputError
from megatrain.models.experts import grouped
from megatrain.models.experts.mixture import Mixture
from megatrain.models.experts.queues import Queues
from megatrain.training.warm_start import add_lora
from tests.comparing import assert_close, largest_gap
from tests.helpers import finetune, settings_of, train
from tests.parallel.layouts import CONTEXT, EXPERT, MIXTURE, PIPELINE, TENSOR, numbers


def random_mixture(**flags):
    settings = settings_of(**{"num_experts": 3, "hidden_size": 8} | flags)
    torch.manual_seed(0)
    mixture = Mixture(settings.model)
    add_lora(mixture, settings.freezing)
    for parameter in mixture.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return mixture


def gradients(output, mixture, x):
    return torch.autograd.grad(output.square().sum(), [x, *mixture.parameters()], materialize_grads=True)


@pytest.mark.parametrize(
    "flags",
    [
        {"topk": 1},
        {"topk": 3, "swiglu": True, "disable_bias_linear": True},
        {"topk": 2, "moe_train_capacity_factor": 0.75},
        {"topk": 2, "lora_rank": 2, "lora_targets": ["experts.*.up", "experts.1.out"]},
    ],
    ids=str,
)
def test_a_mixture_is_its_definition_token_by_token(flags):
    mixture, x = random_mixture(**flags), torch.randn(12, 8, requires_grad=True)
    choices, most = flags["topk"], 6 if "moe_train_capacity_factor" in flags else 12
    probabilities, expected, taken = mixture.router(x).softmax(-1), torch.zeros_like(x), [0, 0, 0]
    for choice, token in itertools.product(range(choices), range(12)):
        gates, experts = probabilities[token].topk(choices)
        taken[experts[choice]] += 1
        if taken[experts[choice]] <= most:
            gate = gates[choice] / (gates.sum() if choices > 1 else 1)
            expected[token] += gate * mixture.experts[experts[choice]](x[token])
    output, routing = mixture(x.view(2, 6, 8))
    torch.testing.assert_close(output.view(12, 8), expected)
    torch.testing.assert_close(gradients(output, mixture, x), gradients(expected, mixture, x), atol=1e-3, rtol=1e-4)
    assert routing.choices.flatten().bincount().tolist() == taken
    assert routing.dropped == sum(max(0, count - most) for count in taken)


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), max_size=20), st.sampled_from([1, 4, 16]))
def test_each_choice_has_a_row_in_its_experts_queue(pairs, alignment):
    choices = torch.tensor(pairs, dtype=torch.long).view(-1, 2)
    queues = Queues.of(choices, 4, alignment)
    tokens = torch.arange(1.0, len(choices) + 1)[:, None]
    rows, is_taken = queues.dispatch(tokens), choices < 4
    assert torch.equal(queues.collect(rows)[..., 0], tokens * is_taken)
    assert torch.equal(torch.searchsorted(queues.ends, queues.rows[is_taken], right=True), choices[is_taken])
    assert rows.count_nonzero() == is_taken.sum() == queues.lengths.sum()
    assert queues.ends[-1] == len(rows) and not (queues.ends % alignment).any()


def test_a_compiled_dispatch_sums_the_gradients_of_the_choices_that_are_taken():
    queues = Queues.of(torch.tensor([[0, 1, 2], [2, 3, 0], [3, 3, 3]]), 3, 4)
    tokens = torch.tensor([[1.0], [2.0], [3.0]], requires_grad=True)
    torch.compile(queues.dispatch, backend="eager", fullgraph=True)(tokens).square().sum().backward()
    assert tokens.grad.flatten().tolist() == [3 * 2.0, 2 * 4.0, 0]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_grouped_kernel_agrees_with_a_loop_even_for_an_idle_expert(device, dtype, monkeypatch):
    mixture = random_mixture(num_experts=8, topk=2, hidden_size=16).to(device, dtype)
    x = torch.randn(3, 16, device=device, dtype=dtype, requires_grad=True)
    results = []
    for has_kernel in (True, False):
        monkeypatch.setattr(grouped, "_has_grouped_kernel", lambda *_, answer=has_kernel: answer)
        output, _ = mixture(x)
        results.append(torch.cat([each.flatten().float() for each in (output, *gradients(output, mixture, x))]))
    assert (results[0] - results[1]).norm() < (1e-5 if dtype == torch.float32 else 0.03) * results[1].norm()


@pytest.mark.gpu
def test_a_gpu_runs_the_experts_without_a_wait():
    mixture = random_mixture(num_experts=8, topk=2, hidden_size=64).to("cuda", torch.bfloat16)
    x = torch.randn(100, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("torch's grouped product is a loop on older cards")
    torch.cuda.set_sync_debug_mode("error")
    try:
        mixture(x)[0].sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert x.grad.isfinite().all()


def test_weights_in_one_buffer_are_stacked_without_a_copy():
    flat = torch.randn(100)
    weights = [flat[start : start + 8].view(2, 4) for start in (4, 24, 44)]
    assert grouped.stacked_view(weights).data_ptr() == weights[0].data_ptr()
    for others in (weights, weights[::-1], [*weights, flat[80:88].view(2, 4)], [each.clone() for each in weights]):
        assert torch.equal(grouped.stacked_view(others), torch.stack(others))


FINE = {"num_experts": 16, "topk": 4, "moe_ffn_hidden_size": 6, "global_batch_size": 16, "train_iters": 6}
FINE |= {"init_method_std": 0.1, "adam_eps": 1e-5}
BALANCING = {
    "loss": {"moe_loss_coeff": 0.5},
    "bias": {"moe_router_enable_expert_bias": True, "moe_router_score_function": "sigmoid"},
    "both": {"moe_router_enable_expert_bias": True, "moe_router_load_balancing_type": "global_aux_loss"},
    "none": {"moe_router_load_balancing_type": "none"},
}


@pytest.mark.parametrize("kind", BALANCING)
@pytest.mark.parametrize(("ranks", "micro_batch"), [(1, 1), (1, 2), (2, 1), (2, 2), (2, 8)])
@pytest.mark.crossing
def test_the_curve_does_not_depend_on_the_passes(corpus, on, kind, ranks, micro_batch):
    run = FINE | BALANCING[kind]
    curve = on(ranks)(train, corpus, "zero1", micro_batch_size=micro_batch, **run)
    assert_close(numbers(curve), numbers(train(corpus, micro_batch_size=8, **run)), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["loss", "both"])
@pytest.mark.parametrize(
    ("ranks", "config", "split"),
    [
        *((2, "zero1", split) for split in (TENSOR, PIPELINE, CONTEXT)),
        (4, "zero0", EXPERT | PIPELINE),
        (4, "zero1", EXPERT | PIPELINE | {"num_layers_per_virtual_pipeline_stage": 1, "num_layers": 4}),
        (4, "zero1", EXPERT | PIPELINE | {"moe_dense_layers": [0], "optimizer": "muon"}),
    ],
    ids=str,
)
def test_nor_on_the_split(corpus, on, kind, ranks, config, split):
    model = {name: value for name, value in split.items() if not name.endswith(("_size", "_stage"))}
    run = FINE | BALANCING[kind]
    assert_close(numbers(on(ranks)(train, corpus, config, **run | split)), numbers(train(corpus, **run | model)))


def test_balancing_over_each_pass_does_depend_on_them(corpus):
    run = FINE | BALANCING["loss"] | {"moe_router_load_balancing_type": "aux_loss"}
    assert largest_gap(*(numbers(train(corpus, micro_batch_size=size, **run)) for size in (1, 8))) > 1e-3


def test_padding_is_not_balanced(files):
    run = {"task": "classify", "train_data": files["train_data"], "num_layers": 1, "hidden_size": 16, "adam_eps": 1e-5}
    run |= {"num_experts": 4, "topk": 2, "moe_loss_coeff": 1.0}
    assert_close(finetune(micro_batch_size=1, **run), finetune(micro_batch_size=8, **run), 1e-5)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.slow
def test_a_resume_has_the_last_load_and_the_bias(corpus, tmp_path, precision):
    run = FINE | BALANCING["both"] | {"precision": precision, "moe_loss_coeff": 0.5}
    halves = [train(corpus, "zero2", save=tmp_path, exit_interval=3, **run).losses for _ in range(2)]
    assert halves[0] + halves[1] == train(corpus, "zero2", **run).losses


@pytest.mark.parametrize(
    "flags", [{"moe_loss_coeff": 1.0}, {"moe_router_enable_expert_bias": True, "moe_router_bias_update_rate": 0.03}]
)
@pytest.mark.slow
def test_balancing_evens_the_load(corpus, flags):
    def busiest(**more):
        curve = train(
            corpus, train_iters=20, lr=0.003, init_method_std=0.1, **MIXTURE | {"topk": 1, "num_layers": 1} | more
        )
        return sum(max(step.experts.chosen[0]) for step in curve.steps[-5:])

    assert busiest(**flags) < 0.8 * busiest()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"moe_ffn_hidden_size": 8}, "needs experts"),
        ({"num_experts": 4, "topk": 5}, "more than the 4 experts"),
        ({"num_experts": 8, "topk": 3, "moe_router_num_groups": 4}, "more than the 2 experts"),
        ({"num_experts": 8, "moe_router_num_groups": 3}, "does not divide"),
        ({"num_experts": 4, "moe_dense_layers": [4]}, "its last is 3"),
        ({"num_experts": 4, "moe_router_enable_expert_bias": True, "moe_loss_coeff": 0.1}, "to have both"),
        ({"kv_lora_rank": 8}, "is for latent attention"),
        ({"model": "deepseek", "value_residual": True}, "is not for latent attention"),
        ({"model": "gemma3", "swiglu": True}, "add --no-swiglu or --no-geglu"),
    ],
)
def test_flags_that_do_not_fit_are_refused(flags, message):
    with pytest.raises(InputError, match=message):
        settings_of(**flags)
