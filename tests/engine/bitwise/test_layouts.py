"""A bitwise run is the same run on any ranks and at any stage."""

import math
from functools import cache

import pytest
import torch
import transformers
from torch import nn

import megatrain
from megatrain import InputError
from tests.comparing import assert_close
from tests.engine.bitwise.runs import RUN, STAGES, Branching, Planting, differences, outcome, trained, tuned
from tests.helpers import layout, records, settings_of, stored_tensors, train
from tests.parallel.layouts import CONTEXT, EXPERT, MIXTURE, PIPELINE, TENSOR


def slow(*cases):
    return [pytest.param(*(case if isinstance(case, tuple) else [case]), marks=pytest.mark.slow) for case in cases]


@pytest.fixture(scope="module")
def alone(corpus, tmp_path_factory):
    """The outcome on one rank at ZeRO-0."""

    @cache
    def run(**keywords):
        trained(corpus, "zero0", folder := tmp_path_factory.mktemp("alone") / "run", **keywords)
        return outcome(folder)

    return run


@pytest.mark.crossing
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("ranks", [2, 3, 4, 1])
def test_every_layout_gives_the_same_bits(on, alone, corpus, tmp_path, ranks, stage, precision):
    on[ranks](trained, corpus, stage, tmp_path / "run", precision=precision)
    assert not differences(outcome(tmp_path / "run"), alone(precision=precision))


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_they_are_the_same_after_200_iterations(on, alone, corpus, tmp_path, ranks, stage, precision):
    run = {"precision": precision, "train_iters": 200, "lr_decay_iters": 200, "log_interval": 10, "eval_interval": 100}
    run |= {"num_layers": 1, "global_batch_size": 10}
    on[ranks](trained, corpus, stage, tmp_path / "run", **run)
    assert not differences(outcome(tmp_path / "run"), alone(**run))


def test_without_the_flag_they_differ_and_only_by_rounding(on, alone, corpus, tmp_path):
    exact = alone(global_batch_size=16)
    weights = []
    for ranks in (1, 2):
        on[ranks](trained, corpus, "zero2", run := tmp_path / str(ranks), bitwise=False, global_batch_size=16)
        weights.append(stored_tensors(run / "global_step6"))
        logged = [record[key] for record in records(run, "train") for key in ("loss", "grad_norm")]
        assert_close(logged, [number for each in exact["logged"] for number in each[:2]], 1e-3)
    assert not all(torch.equal(values, weights[1][name]) for name, values in weights[0].items())


@pytest.mark.parametrize("precision", ["fp32", *slow("bf16")])
@pytest.mark.parametrize(("ranks", "stage"), [(2, "zero1"), *slow((3, "zero3"), (4, "zero2"), (3, "ddp"))])
def test_so_do_muon_averages_and_narrow_moments(on, alone, corpus, tmp_path, ranks, stage, precision):
    run = {"optimizer": "muon", "model": "llama", "ema_decay": 0.9, "exp_avg_dtype": "bf16", "precision": precision}
    on[ranks](trained, corpus, stage, tmp_path / "run", **run)
    assert not differences(outcome(tmp_path / "run"), alone(**run))


@pytest.mark.parametrize("factor", [1e4, math.nan])
@pytest.mark.parametrize(
    ("ranks", "stage"), [(2, "zero2"), *slow((3, "zero3"), (4, "zero1"), (3, "zero0"), (2, "ddp"))]
)
def test_a_planted_gradient_is_handled_alike(on, corpus, tmp_path, ranks, stage, factor):
    trained(corpus, "zero0", tmp_path / "one", callbacks=[Planting(3, factor)])
    on[ranks](trained, corpus, stage, tmp_path / "more", callbacks=[Planting(3, factor)])
    assert not differences(outcome(tmp_path / "one"), outcome(tmp_path / "more"))
    assert [record["skipped"] for record in records(tmp_path / "one", "train")] == [0, 0, math.isnan(factor), 0, 0, 0]


def test_a_gradient_that_outgrows_its_grid_is_not_cut_short(corpus):
    exact, plain = (train(corpus, **RUN | {"bitwise": flag}, callbacks=[Planting(3, 1e4)]) for flag in (True, False))
    assert exact.norms[2] > 500 * exact.norms[1]
    assert exact.norms == pytest.approx(plain.norms, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("split", "stage"),
    [
        (TENSOR, "zero3"),
        (PIPELINE, "zero1"),
        (CONTEXT, "zero2"),
        (EXPERT | MIXTURE | {"moe_loss_coeff": 0.1}, "zero2"),
    ],
    ids=["tensor", "pipeline", "sequence", "expert"],
)
def test_a_split_model_keeps_its_bits_on_more_replicas(on, corpus, tmp_path, split, stage):
    split = split | {"hidden_dropout": 0, "attention_dropout": 0}
    on[2](trained, corpus, "zero0", tmp_path / "two", **split)
    on[4](trained, corpus, stage, tmp_path / "four", **split)
    assert not differences(outcome(tmp_path / "two"), outcome(tmp_path / "four"))
    whole = {name: value for name, value in split.items() if not name.endswith("parallel_size")}
    plain = train(corpus, **RUN | whole | {"bitwise": False})
    logged = records(tmp_path / "four", "train")
    assert_close([record[key] for key in ("loss", "grad_norm") for record in logged], plain.losses + plain.norms, 1e-4)


def test_a_run_keeps_its_bits_through_resumes_and_says_when_it_does_not(on, alone, corpus, tmp_path, capsys):
    on[3](trained, corpus, "zero3", tmp_path / "run", exit_interval=2)
    unsaid = {"bitwise": None, "micro_batch_size": None, "global_batch_size": None}
    on[4](trained, corpus, "ddp", tmp_path / "run", exit_interval=2, **unsaid)
    trained(corpus, "zero2", tmp_path / "run", **unsaid)
    assert not differences(outcome(tmp_path / "run"), alone(precision="fp32"))
    assert "to rounding" not in capsys.readouterr().out
    trained(corpus, "zero2", tmp_path / "run", train_iters=7, micro_batch_size=7)
    assert "with another --micro-batch-size, the run follows its curve to rounding" in capsys.readouterr().out


@pytest.mark.parametrize(("ranks", "stage"), [(3, "zero2"), *slow((2, "zero3"), (4, "ddp"))])
def test_so_does_a_model_of_your_own_with_short_batches_and_idle_layers(on, tmp_path, ranks, stage):
    tuned("zero1", tmp_path / "one", branches=stage != "zero3")
    on[ranks](tuned, stage, tmp_path / "more", branches=stage != "zero3")
    assert not differences(outcome(tmp_path / "one"), outcome(tmp_path / "more"))
    assert records(tmp_path / "one", "epoch")[-1]["scores"] == records(tmp_path / "more", "epoch")[-1]["scores"]


def with_digests(model, stage):
    digests = []

    class Digests(megatrain.Callback):
        def on_validation_end(self, trainer, scores):
            digests.append((trainer.digest(), scores["loss"]))

    rows = [{"input_ids": torch.arange(n, n + 6) % 11, "labels": torch.arange(n, n + 6) % 7} for n in range(4)]
    megatrain.finetune(
        model=model,
        forward_step=lambda model, batch: model(**batch).loss,
        **{"train_data": rows, "valid_data": rows, "epochs": 2, "bitwise": True, "precision": "fp32"},
        deepspeed_config=layout(stage),
        lr_decay_style="constant",
        callbacks=[Digests()],
    )
    return digests


@pytest.mark.parametrize("family", ["Llama", *slow("T5")])
def test_so_does_a_model_that_uses_a_tensor_inside_and_outside_a_module(family):
    sizes = {"vocab_size": 11, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 8} if family == "Llama" else {"d_ff": 8, "d_kv": 4, "decoder_start_token_id": 0}
    config = getattr(transformers, f"{family}Config")(**sizes)
    kind = transformers.LlamaForCausalLM if family == "Llama" else transformers.T5ForConditionalGeneration
    plain, sharded = (with_digests(lambda: kind(config), stage) for stage in ("zero0", "zero3"))
    assert plain == sharded and len(set(plain)) == 2


@pytest.mark.slow
def test_so_does_a_compiled_model(on, alone, corpus, tmp_path):
    on[2](trained, corpus, "zero3", tmp_path / "run", compile=True, precision="bf16")
    assert not differences(outcome(tmp_path / "run"), alone(compile=True, precision="bf16"))


@pytest.mark.gpu
@pytest.mark.parametrize("stage", STAGES[1:])
def test_a_gpu_gives_the_same_bits_at_every_stage(alone, corpus, tmp_path, stage):
    trained(corpus, stage, tmp_path / "run", precision="bf16")
    assert not differences(outcome(tmp_path / "run"), alone(precision="bf16"))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"precision": "fp16"}, "not in fp16"),
        ({"deepspeed": layout("zero2_offload")}, "offload_optimizer"),
        ({"ranks": 8}, "7 x a micro-batch of 2, too few for 8"),
        ({"bitwise": False, "bitwise_threads": 2}, "add --bitwise"),
    ],
)
def test_what_cannot_be_exact_is_refused_by_name(keywords, message):
    with pytest.raises(InputError, match=message):
        settings_of(**{"bitwise": True, "global_batch_size": 14, "micro_batch_size": 2} | keywords)


def test_so_is_batch_norm(tmp_path):
    with pytest.raises(InputError, match=r"layers\.1\.running_mean, which each pass updates"):
        tuned("zero0", tmp_path / "run", model=Branching(nn.BatchNorm1d))


def test_the_default_micro_batch_does_not_depend_on_the_ranks():
    trainings = [settings_of(ranks, bitwise=True, global_batch_size=24).training for ranks in (1, 2, 3)]
    assert [(each.micro_batch_size, each.gradient_accumulation_steps) for each in trainings] == [(8, 3), (8, 2), (8, 1)]
