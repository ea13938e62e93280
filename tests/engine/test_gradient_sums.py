"""In 16 bits, no partial sum of gradients is rounded; and every group waits as long as the user has said."""

import pytest
import torch

from benchmarks.gradient_sums import first_moments, one_step
from megatrain.distributed.ranks import join
from megatrain.distributed.timeouts import limit_waiting
from megatrain.engine.deepspeed import deepspeed, overlap
from megatrain.engine.deepspeed.patches import stage3
from megatrain.engine.phased import PhasedEngine
from megatrain.utils import torch_private
from tests.helpers import stored_tensors, train
from tests.parallel.layouts import EXPERT, MIXTURE, PIPELINE


def _in_small_buckets(*arguments, **settings):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(overlap, "bucket_elements", lambda replicas: 3000)
        return one_step(*arguments, **settings)


def _error(ranks, corpus, folder, layout, **settings):
    one_step(corpus, layout, save=folder / "one", **settings)
    ranks(_in_small_buckets, corpus, layout, save=folder / "many", **settings)
    right, reduced = first_moments(folder / "one"), first_moments(folder / "many")
    return (reduced - right).norm() / right.norm()


def _slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("layout", "precision", "passes"),
    [
        ("zero0", "bf16", 1),
        *((f"zero{stage}", "bf16", 2) for stage in (1, 2, 3)),
        *(_slow(f"zero{stage}_offload", "bf16", 2) for stage in (1, 2, 3)),
        *(_slow(f"zero{stage}", "fp16", 2) for stage in range(4)),
    ],
)
def test_two_ranks_reduce_one_ranks_fp32_sum(pair, corpus, tmp_path, layout, precision, passes):
    # One rank would send the same numbers through fp16's subnormal range at half the scale.
    bound = 1e-6 if precision == "bf16" else 2e-5
    scale = {"loss_scale": 4096} if precision == "fp16" else {}
    assert _error(pair, corpus, tmp_path, layout, precision=precision, global_batch_size=2 * passes, **scale) < bound


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["zero0", "zero1"])
def test_a_tied_embedding_is_summed_over_the_stages_in_fp32(pair, corpus, layout):
    run = PIPELINE | {"precision": "bf16", "global_batch_size": 1}
    assert pair(_types_sent_between_stages, corpus, layout, **run) == {torch.float32}


def _types_sent_between_stages(*arguments, **settings):
    types, reduce = set(), torch.distributed.reduce
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.distributed, "reduce", lambda x, **how: (types.add(x.dtype), reduce(x, **how)))
        one_step(*arguments, **settings)
    return types


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["zero0", "zero1", "zero2"])
def test_the_replicas_of_experts_are_summed_in_fp32(pair, four, corpus, tmp_path, layout):
    """Two expert ranks have no sum to make of the experts' gradients, and two pairs of them have."""
    run = MIXTURE | EXPERT | {"precision": "bf16", "global_batch_size": 4}
    pair(one_step, corpus, layout, save=tmp_path / "two", **run)
    four(_in_small_buckets, corpus, layout, save=tmp_path / "four", **run)
    right, reduced = first_moments(tmp_path / "two"), first_moments(tmp_path / "four")
    assert (reduced - right).norm() / right.norm() < 1e-6


@pytest.mark.slow
def test_muon_steps_matrices_that_the_buckets_have_divided(pair, corpus, tmp_path):
    run = {"precision": "bf16", "optimizer": "muon"}
    pair(one_step, corpus, "zero1", save=tmp_path / "whole", **run)
    pair(_in_small_buckets, corpus, "zero1", save=tmp_path / "divided", **run)
    whole, divided = (stored_tensors(tmp_path / name / "global_step1") for name in ("whole", "divided"))
    torch.testing.assert_close(divided, whole)


@pytest.mark.gpu
@pytest.mark.parametrize("stage", range(4))
def test_two_gpus_reduce_one_gpus_fp32_sum(pair, corpus, tmp_path, stage):
    if torch.cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")
    assert _error(pair, corpus, tmp_path, f"zero{stage}", precision="bf16", global_batch_size=4) < 2e-4


def _sent_by_stage_3(corpus, folder, most_that_exchange):
    sent = set()

    def noting(name, send):
        return lambda output, rows, **how: (sent.add((name, rows.dtype)), send(output, rows, **how))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stage3, "MOST_THAT_EXCHANGE", most_that_exchange)
        for name in ("all_to_all_single", "reduce_scatter_tensor"):
            patch.setattr(deepspeed.comm, name, noting(name, getattr(deepspeed.comm, name)))
        one_step(corpus, "zero3", save=folder, precision="bf16", global_batch_size=4)
    return sent


@pytest.mark.gpu
def test_a_few_gpus_exchange_16_bits_and_get_the_sum_of_a_ring_in_fp32(pair, corpus, tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")
    assert pair(_sent_by_stage_3, corpus, tmp_path / "few", 2) == {("all_to_all_single", torch.bfloat16)}
    assert pair(_sent_by_stage_3, corpus, tmp_path / "ring", 1) == {("reduce_scatter_tensor", torch.float32)}
    exchanged, right = first_moments(tmp_path / "few"), first_moments(tmp_path / "ring")
    assert (exchanged - right).norm() / right.norm() < 2e-4


def _own_means(sizes):
    ranks = join()
    gradients = [torch.arange(size, dtype=torch.bfloat16) * (1 + 256 * ranks.rank) for size in sizes]
    return ranks.gather([each.tolist() for each in stage3.own_means(gradients, None)])


@pytest.mark.parametrize("sizes", [[4], [3], [1, 4, 0, 3]], ids=str)
def test_stage_3_gives_each_rank_its_part_of_any_gradients(pair, sizes):
    for size, first, second in zip(sizes, *pair(_own_means, sizes), strict=True):
        own = torch.arange(size, dtype=torch.bfloat16)
        assert first + second == [*((own.float() + (own * 257).float()) / 2).tolist(), *[0] * (size % 2)]


def _minutes_while_the_weights_load(corpus):
    seen, load = set(), PhasedEngine.load_weights

    def loading(*arguments, **keywords):
        new = deepspeed.comm.new_group([0, 1])
        for group in [new, *(group for group in torch_private.process_groups() if group.size() > 1)]:
            seen.add(group._get_backend(join().device).options._timeout.total_seconds() / 60)
        return load(*arguments, **keywords)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PhasedEngine, "load_weights", loading)
        train(corpus, "zero1", train_iters=1, distributed_timeout_minutes=120, **PIPELINE)
    limit_waiting(None)
    return seen


def test_groups_made_at_start_up_obey_the_timeout(pair, corpus):
    assert pair(_minutes_while_the_weights_load, corpus) == {125}
