"""How often the host waits for the card. Each wait lets the card's queue run empty."""

import pytest
import torch

import megatrain
from megatrain.distributed.ranks import join
from megatrain.models.backbone import Block
from tests.cuda.counting import recording_waits
from tests.cuda.waiting import RUN, pretraining_waits, waits_of, within_passes
from tests.helpers import layout

pytestmark = pytest.mark.gpu


def assert_few(waits):
    """So few ranks agree on the counts on the host. They wait only for the loss and the norm, after the passes."""
    assert not within_passes(waits)
    assert len(waits) == 1, waits


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("config", ["zero0", "zero1", "zero2", "zero3"])
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_dense_model_waits_once_in_an_iteration(corpus, on, ranks, config, precision):
    assert_few(on(ranks)(pretraining_waits, corpus, config, precision=precision))


@pytest.mark.parametrize(
    ("config", "more"),
    [
        ("zero0", {"precision": "fp32"}),
        ("zero2", {"precision": "fp32"}),
        ("zero3", {"model": "llama", "num_layers": 5, "global_batch_size": 12, "reset_attention_mask": True}),
        ("zero3", {"compile": True}),
        ("zero1", {"optimizer": "muon"}),
        ("zero1", {"log_layer_stats": True, "qk_clip": True}),
        ("zero3", {"log_layer_stats": True, "qk_clip": True, "checkpoint_activations": True}),
        ("zero2", {"tensor_model_parallel_size": 2}),
        ("zero1", {"pipeline_model_parallel_size": 2}),
        ("zero3", {"context_parallel_size": 2}),
    ],
    ids=str,
)
def test_other_settings_wait_no_more(corpus, pair, config, more):
    assert_few(pair(pretraining_waits, corpus, config, **{"precision": "bf16"} | more))


def size_of_output(model, batch):
    return model(batch).square().mean()


def waits_of_an_own_model(config):
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(3)))
    own = {"model": model, "forward_step": size_of_output, "train_data": list(torch.ones(8, 8))}
    run = {name: RUN[name] for name in ("train_iters", "log_interval", "global_batch_size", "micro_batch_size")}
    return waits_of(megatrain.pretrain, deepspeed_config=layout(config), precision="bf16", **own, **run)


@pytest.mark.parametrize("config", ["zero2", "zero3"])
def test_an_own_model_whose_order_of_layers_is_checked_waits_no_more(pair, config):
    assert_few(pair(waits_of_an_own_model, config))


def waits_of_many_ranks(*arguments, **keywords):
    ranks = join()
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(vars(ranks), "meeting_group", None)
        return pretraining_waits(*arguments, **keywords)


def test_ranks_that_are_too_many_to_meet_on_the_host_wait_twice(corpus, pair):
    waits = pair(waits_of_many_ranks, corpus, "zero1", precision="bf16")
    assert len(waits) == 2 and not within_passes(waits)


@pytest.mark.parametrize("place", ["forward", "backward"])
def test_a_planted_wait_in_a_block_is_found(corpus, monkeypatch, place):
    def read(tensor):
        tensor.sum().item()

    def forward(block, x, *more, original=Block.forward):
        if place == "forward":
            read(x)
        else:
            x.register_hook(read)
        return original(block, x, *more)

    monkeypatch.setattr(Block, "forward", forward)
    waits = pretraining_waits(corpus, precision="bf16")
    assert [wait.calls[0].name for wait in within_passes(waits)] == ["read"] * 8  # 2 layers in 4 passes
    with pytest.raises(AssertionError):
        assert_few(waits)


def failure_of_the_second_rank():
    ranks = join()
    with recording_waits() as waits, ranks.together():
        pass
    with pytest.raises(megatrain.InputError) as failure, ranks.together():
        if ranks.rank:
            raise megatrain.InputError("a bad row")
    return str(failure.value), len(waits)


def test_a_meeting_on_the_host_waits_for_no_card_and_still_shares_a_failure(pair):
    assert pair(failure_of_the_second_rank) == ("on rank 1: a bad row", 0)
