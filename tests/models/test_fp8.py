"""FP8, which a CPU emulates."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn
from torchao.float8 import Float8LinearConfig, convert_to_float8_training

from megatrain import InputError
from megatrain.config.settings import EngineSettings
from megatrain.models.fp8 import product
from megatrain.models.fp8.layers import training_in_fp8
from tests import chat_styles
from tests.comparing import assert_close, largest_gap
from tests.engine.bitwise.runs import differences, engine, outcome, trained
from tests.engine.test_own_models import Network, examples, mean_step
from tests.helpers import TINY, command, finetune, flags, record, settings_of, stored_tensors, train, write_rows
from tests.parallel.layouts import CONTEXT, EXPERT, GPT, MIXTURE, PIPELINE, TENSOR

BF16 = {"precision": "bf16", "train_iters": 3, "global_batch_size": 4}
FP8 = BF16 | {"fp8_format": "hybrid"}
ONE_PASS = {"train_iters": 1, "global_batch_size": 2}


@pytest.fixture
def casts(monkeypatch):
    """The role and the type of each factor that is cast in this process."""
    made, cast = [], product.hp_tensor_to_float8_dynamic

    def counting(matrix, dtype, *others, gemm_input_role, **keywords):
        made.append((gemm_input_role.value, dtype))
        return cast(matrix, dtype, *others, gemm_input_role=gemm_input_role, **keywords)

    monkeypatch.setattr(product, "hp_tensor_to_float8_dynamic", counting)
    return made


@pytest.mark.parametrize(("format", "recipe"), [("hybrid", "tensorwise"), ("e4m3", "rowwise")])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(16, 32, 48), (7, 18, 25)])
def test_a_layer_has_the_numbers_of_torchaos_own(format, recipe, rows, inputs, outputs):
    torch.manual_seed(0)
    plain = nn.Linear(inputs, outputs, dtype=torch.bfloat16)
    config = Float8LinearConfig(**vars(Float8LinearConfig.from_recipe_name(recipe)) | {"emulate": True})
    theirs = convert_to_float8_training(copy.deepcopy(plain), config=config)
    x = torch.randn(2, rows, inputs, dtype=torch.bfloat16, requires_grad=True)
    gradient = torch.randn(2, rows, outputs, dtype=torch.bfloat16)

    def numbers(output, layer):
        return [output, *torch.autograd.grad(output, [x, layer.weight, layer.bias], gradient)]

    ours = numbers(product.Fp8Linear(format, recipe, emulates=True)(x, plain.weight, plain.bias), plain)
    torch.testing.assert_close(ours, numbers(theirs(x), theirs))
    assert 0.01 < (ours[0] - plain(x)).norm() / plain(x).norm() < 0.1


@pytest.mark.parametrize(("format", "of_gradients"), [("hybrid", torch.float8_e5m2), ("e4m3", torch.float8_e4m3fn)])
def test_all_three_products_of_each_layer_are_in_fp8_and_validation_is_not(corpus, casts, format, of_gradients):
    assert train(corpus, **FP8 | ONE_PASS | {"fp8_format": format}).validations
    kinds = [("input", torch.float8_e4m3fn), ("weight", torch.float8_e4m3fn), ("grad_output", of_gradients)]
    assert sorted(casts, key=str) == sorted(kinds * 2 * 4 * TINY["num_layers"], key=str)


def test_no_view_of_a_weight_is_kept_nor_the_input_of_a_frozen_one():
    weight, x = torch.randn(16, 16), torch.randn(16, 16, requires_grad=True)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
        product.Fp8Linear("hybrid", "tensorwise", emulates=True)(x, weight)
    assert len(kept) == 1 and kept[0] is weight


@pytest.fixture(scope="module")
def alone(corpus):
    curve = train(corpus, **GPT | FP8)
    assert 1e-4 < largest_gap(curve.losses, train(corpus, **GPT | BF16).losses) < 3e-2
    return curve


@pytest.mark.parametrize("stage", ["zero0", "zero1", "zero2", "zero3", "ddp"])
@pytest.mark.slow
def test_other_ranks_and_stages_follow_the_curve(corpus, alone, pair, stage):
    curve = pair(train, corpus, **engine(stage), **GPT | FP8)
    assert_close(curve.losses, alone.losses, 1e-2)
    if stage != "ddp":  # whose activations are in fp32 between the products
        assert_close(curve.losses[:1], alone.losses[:1], 1e-6)


@pytest.mark.parametrize("split", [TENSOR, PIPELINE, CONTEXT], ids=str)
@pytest.mark.slow
def test_a_split_model_follows_the_curve(corpus, alone, pair, split):
    curve = pair(train, corpus, "zero1", **GPT | FP8, **split)
    assert_close(curve.losses, alone.losses, 2e-2)
    assert largest_gap(curve.losses, pair(train, corpus, "zero1", **GPT | BF16, **split).losses) > 1e-4


@pytest.mark.slow
def test_experts_on_two_ranks_follow_the_curve(corpus, pair):
    run = MIXTURE | FP8 | {"moe_shared_expert_intermediate_size": 16}
    assert_close(pair(train, corpus, "zero1", **run, **EXPERT).losses, train(corpus, **run).losses, 2e-2)


@pytest.mark.parametrize("recomputation", ["selective", "full"])
@pytest.mark.slow
def test_recomputation_changes_no_number(corpus, alone, recomputation):
    assert train(corpus, "zero0", recompute_granularity=recomputation, **GPT | FP8).norms == alone.norms


@pytest.mark.slow
def test_a_bitwise_run_has_the_same_bits_on_other_ranks(corpus, pair, tmp_path):
    run = {"precision": "bf16", "fp8_format": "hybrid", "train_iters": 3}
    trained(corpus, "zero0", tmp_path / "one", **run)
    pair(trained, corpus, "zero3", tmp_path / "two", **run)
    assert not differences(outcome(tmp_path / "one"), outcome(tmp_path / "two"))


def test_a_resume_keeps_fp8_and_may_turn_it_on_or_off(corpus, casts, tmp_path):
    def uses_fp8(**keywords):
        casts.clear()
        train(corpus, save=tmp_path, **BF16 | ONE_PASS | {"train_iters": 4, "exit_interval": 1}, **keywords)
        return bool(casts)

    assert not uses_fp8()
    assert uses_fp8(fp8_format="e4m3", fp8_recipe="rowwise")
    assert uses_fp8()
    assert not uses_fp8(unset="fp8-format")
    before, during = (stored_tensors(sorted(tmp_path.glob("*/manifest.json"))[n].parent) for n in (0, 1))
    assert [(name, each.dtype) for name, each in before.items()] == [
        (name, each.dtype) for name, each in during.items()
    ]


@pytest.mark.slow
def test_lora_learns_on_batches_of_any_size_and_its_factors_stay_in_bf16(base, files, casts):
    run = {"task": "classify", "load_pretrained": base, "lora_rank": 2, "train_data": files["train_data"], "epochs": 3}
    losses = finetune("zero3", precision="bf16", fp8_format="hybrid", **run)
    assert sum(losses[-4:]) < sum(losses[:4])
    roles = [role for role, _ in casts]
    assert 0 < roles.count("grad_output") == roles.count("weight") - roles.count("input")  # no weight has a gradient


def test_the_log_says_what_a_mixture_leaves_in_bf16(corpus, capsys):
    train(corpus, **MIXTURE | FP8 | ONE_PASS | {"num_layers": 1})
    left_out = "feed_forward.router, feed_forward.experts.*.up, feed_forward.experts.*.out"
    assert f"in 2 linear layers of the blocks; not in {left_out}; " in capsys.readouterr().out


@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.slow
def test_a_model_of_transformers_learns(tmp_path, casts, lora_rank):
    chat_styles.saved_model(tmp_path / "base", "phi")
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "a cat", "response": " sat"}] * 8)
    run = {"load_pretrained": tmp_path / "base", "lora_rank": lora_rank, "precision": "bf16", "epochs": 4}
    first, *_, last = finetune("zero3", task="sft", train_data=data, fp8_format="e4m3", **run)
    assert casts and last < first


def test_a_users_model_is_given_back_plain(casts):
    model = Network()
    record(model=model, forward_step=mean_step, train_data=examples(4), **FP8)
    assert casts and not any("forward" in vars(module) for module in model.modules())


@pytest.mark.slow
def test_gpt2s_transposed_layers_compute_what_they_did(tmp_path):
    model, _ = chat_styles.saved_model(tmp_path, "gpt2", resid_pdrop=0.0, attn_pdrop=0.0, embd_pdrop=0.0)
    tokens = torch.arange(10)[None]
    exact = model(tokens).logits
    with training_in_fp8(model, EngineSettings(fp8_format="e4m3"), torch.device("cpu")) as layers:
        assert (layers.count, layers.left_out) == (8, [])
        assert torch.equal(model(tokens).logits, exact)
        assert 0 < (model.train()(tokens).logits - exact).norm() / exact.norm() < 0.2


def test_a_model_with_no_linear_layer_is_refused():
    with pytest.raises(InputError, match="this model has none"):
        record(model=nn.Conv1d(4, 4, 1), forward_step=mean_step, train_data=examples(4), **FP8)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"fp8_recipe": "rowwise"}, "add --fp8-format"),
        ({"fp8_format": "e4m3", "fp16": True}, "needs bf16, and contradicts --fp16"),
        ({"fp8_format": "e4m3", "precision": "fp32"}, "needs bf16, and contradicts --precision fp32"),
        ({"fp8_format": "e4m3", "deepspeed": {"bf16": {"enabled": False}}}, 'set that key to "auto"'),
        ({"fp8_format": "e4m3", "fp8_recipe": "delayed"}, "must be one of tensorwise, rowwise"),
        ({"fp8_format": "e4m3", "fp8_amax_history_len": 16}, "delayed scaling"),
    ],
)
def test_what_does_not_go_with_fp8_is_refused(keywords, message):
    with pytest.raises(InputError, match=message):
        settings_of(**keywords)


def test_plan_expects_a_gain_only_on_a_card_that_has_fp8():
    def gain(gpu):
        run = {"preset": "llama3-8b", "ranks": 8, "zero_stage": 3, "gpu": gpu, "memory_budget": "1MB"}
        bf16, fp8 = (command("plan", **run, **more)["tokens_per_second"] for more in ({}, {"fp8_format": "hybrid"}))
        return fp8 / bf16

    assert gain("h100") == pytest.approx(1.25, abs=0.05)  # which torchao's makers report
    assert gain("a100") < 1


def test_fp8_implies_bf16_and_needs_its_extra(monkeypatch):
    assert settings_of(fp8_format="e4m3").engine.precision == "bf16"
    monkeypatch.setitem(sys.modules, "torchao", None)
    with pytest.raises(InputError, match="install the fp8 extra"):
        settings_of(fp8_format="e4m3")


@pytest.mark.parametrize("fp8", [{}, {"fp8_format": "hybrid"}], ids=str)
@pytest.mark.slow
def test_the_program_imports_torchao_only_for_fp8_and_in_silence(tmp_path, fp8):
    chat_styles.saved_model(tmp_path / "base", "phi")
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "a cat", "response": " sat"}] * 8)
    words = flags(task="sft", train_data=data, load_pretrained=tmp_path / "base", engine="ddp", epochs=1, **fp8)
    code = "import sys, megatrain.commands.main as m; print(m.main(), 'torchao' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", code, "finetune", *words], capture_output=True, text=True)
    assert done.stdout.endswith(f"0 {bool(fp8)}\n"), done.stderr
    assert "torchao" not in done.stderr and "Enum" not in done.stderr
