"""`megatrain rehearse`, and through it the cost of one rank as the world grows."""

from concurrent.futures import ProcessPoolExecutor

import pytest
import torch.distributed as dist

from megatrain.commands.main import main
from tests.helpers import ROOT, TINY, command, train
from tests.pair import FORKS

SMALL = {"num_layers": 4, "hidden_size": 128, "seq_length": 8, "vocab_size": 64, "micro_batch_size": 1}
SMALL |= {"gradient_accumulation_steps": 2, "precision": "bf16", "compile": False}
SPLIT = {"tensor_model_parallel_size": 2, "pipeline_model_parallel_size": 4, "zero_stage": 1}


def _rehearse(keywords):
    words = ["--compile" if keywords.pop("compile") else "--no-compile"] if "compile" in keywords else []
    facts = command("rehearse", *words, **keywords)
    return facts | {"groups": [group.group_desc for group in dist.distributed_c10d._world.pg_map]}


def rehearse(**keywords):
    """In a process of its own, since it joins a world."""
    with ProcessPoolExecutor(1, FORKS) as pool:
        return pool.submit(_rehearse, keywords).result()


def calls(facts):
    return {(each["group"], each["operation"]): each["calls"] for each in facts["communication"]}


@pytest.mark.parametrize(
    "layout", [pytest.param({"zero_stage": 3}, marks=pytest.mark.slow), SPLIT], ids=["zero3", "split"]
)
def test_a_ranks_costs_do_not_grow_from_64_ranks_to_4096(layout):
    few, many = (rehearse(ranks=ranks, rank=ranks // 2 + 1, **SMALL, **layout) for ranks in (64, 4096))
    for cost in ("collectives", "open_files", "store_calls"):
        assert many[cost] <= few[cost], cost
    assert many["groups"] == few["groups"]
    assert many["manifest_bytes"] < 20e6
    assert calls(many)["control", "all-reduce"] == 2
    assert many["skipped_iterations"] == 0


@pytest.mark.slow
def test_every_stage_creates_the_same_groups_and_sends_what_its_schedule_says(tmp_path):
    layout = SMALL | SPLIT | {"num_layers": 8, "num_layers_per_virtual_pipeline_stage": 1, "save": tmp_path / "run"}
    first, middle = (rehearse(ranks=16, rank=rank, tensorboard_dir=tmp_path / "curves", **layout) for rank in (0, 5))
    assert first["groups"] == middle["groups"]
    assert calls(middle)["activations", "send"] == calls(middle)["gradients", "send"] == 2 * 2
    assert calls(first)["gradients of the next chunk", "send"] == 2
    (sent,) = (
        each for each in middle["communication"] if (each["group"], each["operation"]) == ("activations", "send")
    )
    assert sent["bytes_sent"] == 4 * 8 * 128 * 2
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("stage", [1, 3])
def test_the_manifests_estimate_is_above_a_real_ones_size_and_near_it(corpus, tmp_path, four, stage):
    four(train, corpus, None, zero_stage=stage, save=tmp_path, train_iters=3, eval_iters=0)
    real = (tmp_path / "global_step3" / "manifest.json").stat().st_size
    assert (
        real * 0.9
        < rehearse(ranks=4, rank=1, zero_stage=stage, data_path=corpus, **TINY)["manifest_bytes"]
        < real * 2.5
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "ranks", "layers"), [("llama-70b", 512, 2), ("moe-8x7b", 128, 8), ("qwen3-30b-a3b", 64, 2)]
)
def test_a_narrow_recipe_compiles_one_graph_for_its_blocks(recipe, ranks, layers):
    narrow = {"hidden_size": 1024, "ffn_hidden_size": 128, "vocab_size": 256, "seq_length": 16, "num_layers": layers}
    config = ROOT / "recipes" / f"{recipe}.yaml"
    facts = rehearse(config=config, ranks=ranks, rank=ranks - 1, global_batch_size=256, compile=True, **narrow)
    assert (facts["graphs"], facts["graph_breaks"], facts["skipped_iterations"]) == (2, 0, 0)


def test_a_rank_that_the_job_lacks_is_refused(capsys):
    assert main(["rehearse", "--ranks", "8", "--rank", "8"]) == 2
    assert "numbered from 0" in capsys.readouterr().err


@pytest.mark.parametrize("stage", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_plan_knows_what_a_bitwise_rank_sends(stage):
    run = {"preset": "tiny", "vocab-size": 4000, "micro-batch-size": 1, "global-batch-size": 15, "zero-stage": stage}
    run |= {"ranks": 8, "bitwise": True, "precision": "bf16"}
    assert command("plan", **run)["sent_bytes"] == pytest.approx(rehearse(**run)["bytes_sent"], rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        *({"zero-stage": stage} for stage in range(3)),
        {"zero-stage": 3, "hidden-size": 384},  # wide enough that ZeRO-3 keeps no matrix whole
        {"tensor-model-parallel-size": 2, "recompute-granularity": "full"},
        {"tensor-model-parallel-size": 2, "no-sequence-parallel": True, "recompute-granularity": "selective"},
        {"sequence-parallel-size": 2},
        {"context-parallel-size": 8, "model": "qwen3-next", "num-layers": 4, "seq-length": 32},
    ],
    ids=str,
)
def test_plan_counts_what_a_rank_sends(layout):
    run = {"preset": "tiny", "vocab-size": 4000, "micro-batch-size": 1, "global-batch-size": 16, **layout}
    run = {"ranks": 8, "precision": "bf16", "seq-length": 8} | run
    assert command("plan", **run)["sent_bytes"] == pytest.approx(rehearse(**run)["bytes_sent"], rel=0.02)
