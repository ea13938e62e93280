"""What the ranks say to each other in an iteration, and over which groups."""

from collections import Counter

import psutil
import pytest
import torch
import torch.distributed as dist

import megatrain
from megatrain.distributed.ranks import join
from megatrain.distributed.rendezvous import new_host_group
from megatrain.engine.deepspeed import overlap
from megatrain.training.callbacks import checkpoint_manager
from tests.comparing import assert_close
from tests.helpers import train
from tests.parallel.layouts import GPT, MIXTURE, numbers


def _control_collectives(corpus, **keywords):
    group = join().control_group
    before = group._get_sequence_number_for_group()
    megatrain.pretrain(data_path=corpus, tokenizer="char", num_layers=1, hidden_size=16, seq_length=8, **keywords)
    return group._get_sequence_number_for_group() - before


def test_an_iteration_has_one_reduction_before_its_passes_and_one_before_its_step(corpus, tmp_path, pair):
    run = {"num_experts": 2, "split": "1,0,0", "exit_duration_in_mins": 60, "eval_iters": 0, "precision": "fp32"}
    short, long = (pair(_control_collectives, corpus, save=tmp_path / str(n), train_iters=n, **run) for n in (3, 8))
    assert long - short == 2 * 5


def _sockets_of_a_host_group():
    ranks = join()
    before = psutil.Process().num_fds()
    eager = dist.new_group(backend="gloo")
    dist.all_reduce(torch.zeros(1), group=eager)
    ranks.meet()
    between = psutil.Process().num_fds()
    lazy = new_host_group("lazy")
    dist.all_reduce(torch.zeros(1), group=lazy)
    ranks.meet()
    return between - before, psutil.Process().num_fds() - between


def test_the_group_for_saves_connects_only_neighbours(four):
    for eager, lazy in four.each(_sockets_of_a_host_group):
        assert lazy == eager - 1  # the rank across the ring


def _order_of_reductions(corpus, **keywords):
    events = []
    start, on_gradient = overlap.OverlappedReduction._start_next, overlap.OverlappedReduction._on_gradient

    def starting(self):
        events.append("reduce")
        start(self)

    def accumulating(self, parameter):
        events.append("gradient")
        on_gradient(self, parameter)
        assert parameter.grad is None

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(overlap, "bucket_elements", lambda replicas: 500)
        patch.setattr(overlap.OverlappedReduction, "_start_next", starting)
        patch.setattr(overlap.OverlappedReduction, "_on_gradient", accumulating)
        return train(corpus, "zero1", **keywords), events


@pytest.mark.parametrize("model", [GPT, MIXTURE])
def test_zero1_in_bf16_reduces_during_the_last_backward_pass(corpus, pair, model):
    run = model | {"precision": "bf16", "train_iters": 1}
    curve, events = pair(_order_of_reductions, corpus, **run)
    counts = Counter(events)
    assert events.index("reduce") > counts["gradient"] / 2  # there are two passes
    assert events[events.index("reduce") :].count("gradient") > counts["gradient"] / 4
    assert_close(numbers(curve), numbers(train(corpus, **run)), 0.02)


class Reserve(megatrain.Callback):
    def on_iteration_end(self, trainer, result):
        (saving,) = (each for each in trainer.callbacks if type(each).__name__ == "Saving")
        manager = saving.checkpoints
        self.bytes = manager.seconds_to_leave(trainer) * checkpoint_manager._SLOW_DISK_BYTES_PER_SECOND / 1.5
        self.whole = manager.size(trainer)


def _reserved_share(corpus, folder):
    train(corpus, "zero3", save=folder, train_iters=1, eval_iters=0, callbacks=[reserve := Reserve()])
    return reserve.bytes / reserve.whole


def test_the_time_kept_for_a_save_is_for_a_ranks_own_share(corpus, tmp_path, pair):
    assert pair.each(_reserved_share, corpus, tmp_path) == pytest.approx([0.5, 0.5], abs=0.03)
