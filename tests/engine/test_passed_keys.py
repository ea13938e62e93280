"""Each key that goes to DeepSpeed works, and the gradients add up in fp32 on every layout."""

import csv
import json

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import megatrain
from megatrain.config.compat.deepspeed_keys import MONITORS, PASSED_ON, find
from tests.comparing import assert_close
from tests.helpers import LAYOUTS, layout, record, train
from tests.parallel.layouts import EXPERT, MIXTURE, PIPELINE, TENSOR, numbers

SMALL_BUCKETS = {"reduce_bucket_size": 300, "allgather_bucket_size": 200}
SHARDED = {"stage": 3, "stage3_param_persistence_threshold": 20}
ZEROS = [
    {"stage": 1, "round_robin_gradients": True, "reduce_scatter": True, "parameter_alignment": True, **SMALL_BUCKETS},
    {"stage": 2, "reduce_scatter": True, "use_multi_rank_bucket_allreduce": False, "allgather_partitions": False},
    {"stage": 2, "round_robin_gradients": True, "parameter_alignment": True, "overlap_comm": True, **SMALL_BUCKETS},
    {"stage": 2, "contiguous_gradients": False, "offload_optimizer": {"device": "cpu", "pin_memory": False}},
    SHARDED | {"zero_hpz_partition_size": 2, "sub_group_size": 500, "memory_efficient_linear": False},
    SHARDED | {"stage3_prefetch_bucket_size": 0, "stage3_max_live_parameters": 0, "stage3_max_reuse_distance": 0},
    SHARDED | {"stage3_use_all_reduce_for_fetch_params": True, "stage3_model_persistence_threshold": 40},
    SHARDED | {"stage3_allgather_sequential": True},
    SHARDED | {"leaf_module": {"classes": ["FeedForward"], "names": ["model.norm"], "name_suffixes": ["attention"]}},
    SHARDED | {"reduce_scatter": False, "offload_param": {"device": "cpu", "pin_memory": False}},
]
CONFIGS = [{"zero_optimization": zero, "communication_data_type": "fp32"} for zero in ZEROS]
# Muon needs each matrix's pieces in order, and a moving average swaps the weights for each validation.
RUN = {"train_iters": 4, "optimizer": "muon", "ema_decay": 0.5, "eval_interval": 2}


@pytest.fixture(scope="module")
def plain(corpus):
    return numbers(train(corpus, **RUN))


def test_every_key_that_is_passed_on_is_tried():
    untried = [key for key in PASSED_ON if all(find(config, key) is None for config in CONFIGS)]
    assert {key.partition(".")[0] for key in untried} == set(MONITORS)


@pytest.mark.parametrize("config", CONFIGS, ids=lambda config: json.dumps(config["zero_optimization"])[:90])
@pytest.mark.slow
def test_the_keys_leave_the_curve_alone(corpus, pair, plain, config):
    assert_close(numbers(pair(train, corpus, config, **RUN)), plain)


@pytest.mark.parametrize(("stage", "kind"), [(0, "fp32"), (1, "fp32"), (2, "fp32"), (3, "fp32"), (2, "bf16")])
@pytest.mark.slow
def test_bf16_gradients_may_be_reduced_in_either_type(corpus, pair, plain, stage, kind):
    config = {"zero_optimization": {"stage": stage}, "communication_data_type": kind}
    assert_close(numbers(pair(train, corpus, config, precision="bf16", **RUN)), plain, 0.05)


def summed_output(model, batch):
    return model(batch).mean()


def norm_over_many_passes(config, precision):
    """Each pass adds the same to each of four gradients, which end at 0.75."""
    model, data = torch.nn.Linear(4, 1, bias=False), [torch.full([4], 0.75)] * 300
    run = {"micro_batch_size": 1, "global_batch_size": 300, "train_iters": 1, "loss_scale": 1024, "lr": 0}
    return record(config, model=model, forward_step=summed_output, train_data=data, precision=precision, **run).norms[0]


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 5e-3), ("fp16", 1e-3)])
@pytest.mark.parametrize("config", [*LAYOUTS, "zero1_offload"])
@pytest.mark.crossing
def test_gradients_add_up_in_fp32(config, precision, tolerance):
    if config == "zero1_offload":
        config = {"zero_optimization": layout("zero2_offload")["zero_optimization"] | {"stage": 1}}
    assert norm_over_many_passes(config, precision) == pytest.approx(1.5, rel=tolerance)


def types_of_gradients(corpus, **run):
    """As DeepSpeed is handed them."""
    from megatrain.engine.deepspeed import deepspeed

    seen, step = set(), deepspeed.DeepSpeedEngine.step

    def spy(engine):
        seen.update(parameter.grad.dtype for parameter in engine.module.parameters())
        step(engine)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(deepspeed.DeepSpeedEngine, "step", spy)
        return train(corpus, **run).norms, seen


@pytest.mark.parametrize("split", [{}, TENSOR, PIPELINE, EXPERT], ids=str)
@pytest.mark.slow
def test_stage_0_adds_up_in_fp32_however_the_model_is_split(corpus, pair, split):
    run = MIXTURE | {"train_iters": 2}
    norms, types = pair(types_of_gradients, corpus, precision="bf16", **run, **split)
    assert types == {torch.float32}
    assert_close(norms, train(corpus, **run).norms, 0.03)


def test_monitors_log_what_the_run_does_across_a_resume(corpus, pair, tmp_path):
    config = {name: {"enabled": True, "output_path": str(tmp_path), "job_name": name} for name in MONITORS}
    run = {"save": tmp_path / "run", "train_iters": 4, "exit_interval": 2, "precision": "fp16", "loss_scale": 64}
    steps = pair(train, corpus, config, **run).steps + train(corpus, config, **run).steps
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    for name, field in [("lr", "lr"), ("train_loss", "loss"), ("loss_scale", "loss_scale")]:
        expected = [getattr(step, field) for step in steps]
        lines = (tmp_path / f"csv_monitor/Train_Samples_{name}.csv").read_text().splitlines()
        rows = [(int(samples), float(value)) for samples, value in csv.reader(lines) if samples != "step"]
        assert rows == list(zip([8, 16, 24, 32], expected, strict=True))
        events = sorted(board.Scalars(f"Train/Samples/{name}"), key=lambda event: event.step)
        assert_close([event.value for event in events], expected, 1e-6)


def squared_error(model, batch):
    return (model(batch["x"]) - batch["y"]).square().mean()


def closing_test(folder, zero):
    """Training moves away from the held-out targets, so the first epoch is the best. A layer is frozen."""
    torch.manual_seed(0)
    inputs, model = torch.randn(8, 8), torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Linear(16, 2))
    model[0].requires_grad_(False)
    train_data, held_out = ([{"x": row, "y": torch.full([2], y)} for row in inputs] for y in [3.0, -3.0])
    data = {"train_data": train_data, "valid_data": held_out, "test_data": held_out}
    run = {"epochs": 3, "micro_batch_size": 4, "lr": 0.05, "precision": "fp32", "save": folder}
    config = {"zero_optimization": zero}
    result = megatrain.finetune(model=model, forward_step=squared_error, deepspeed_config=config, **data, **run)
    return result.best_scores["loss"], result.test_scores["loss"]


def test_loading_the_best_weights_refreshes_hpzs_copy(pair, tmp_path):
    best, tested = pair(closing_test, tmp_path, SHARDED | {"zero_hpz_partition_size": 2})
    assert tested == pytest.approx(best, rel=1e-6)
