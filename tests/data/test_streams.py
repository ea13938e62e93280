"""Streams that end at different times on different ranks."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import megatrain
from megatrain import Gathered, InputError, Phase
from tests.comparing import assert_close
from tests.helpers import Recorder, layout
from tests.reference import plain_loop


class Numbers(IterableDataset):
    """Rank r has its own count of examples, numbered from 100 r."""

    def __init__(self, counts, noise=0.0):
        self.counts, self.noise = counts, noise

    def __iter__(self):
        rank = dist.get_rank()
        return (
            torch.tensor([100.0 * rank + number, 1 + self.noise * torch.rand(())])
            for number in range(self.counts[rank])
        )


def build():
    torch.manual_seed(0)
    return nn.Linear(2, 1)


def mean_loss(model, batch):
    return (model(batch / 100) - 1).square().mean()


class Watched(megatrain.Task):
    def __init__(self):
        self.batches = []

    def phases(self, model):
        def losses(model, batch):
            return {"error": mean_loss(model, batch), "rows": Gathered(batch)}

        return [Phase("model", model, None, losses, after_step=lambda _, seen: self.batches.append(seen["rows"]))]


def run(engine, data, start=megatrain.finetune, **keywords):
    task, recorder = Watched(), Recorder()
    keywords |= {"engine": "ddp"} if engine == "ddp" else {"deepspeed_config": layout(engine)}
    usual = {"micro_batch_size": 2, "lr": 0.01, "precision": "fp32"} | (
        {"epochs": 1} if start is megatrain.finetune else {}
    )
    result = start(model=build(), task=task, train_data=data, callbacks=[recorder], **usual | keywords)
    return result, task.batches, recorder


def numbers_in(batches):
    return sorted(torch.cat(batches)[:, 0].int().tolist())


@pytest.mark.parametrize("engine", ["ddp", "zero1", "zero2", "zero3"])
@pytest.mark.parametrize(("passes", "iterations"), [(1, 12), (5, 3)])
def test_streams_of_7_and_12_batches_both_finish_and_every_batch_counts_once(pair, engine, passes, iterations):
    result, batches, recorder = pair(run, engine, Numbers([14, 23]), gradient_accumulation_steps=passes)
    assert result.iteration == iterations
    assert numbers_in(batches) == [*range(14), *range(100, 123)]
    model = build()
    expected, _ = plain_loop(model.parameters(), lambda batch: mean_loss(model, batch), batches, [0.01] * iterations)
    assert_close([step.loss for step in recorder.steps], expected, 1e-5)


@pytest.mark.parametrize("counts", [[0, 5], [5, 0]])
def test_a_loaders_batches_are_taken_whole_and_a_rank_may_have_none(pair, counts):
    loader = DataLoader(Numbers(counts), batch_size=3)
    result, batches, _ = pair(run, "zero3", loader, start=megatrain.pretrain, micro_batch_size=3)
    assert (result.iteration, [len(batch) for batch in batches]) == (2, [3, 2])


def predicts(model, epoch, context):
    (rows,) = context.predict(context.valid_data, lambda model, batch: (batch,))
    return {"loss": context.loss(context.valid_data), "rows": len(rows)}


@pytest.mark.parametrize("stop", [2, 3, 4])
def test_a_resume_inside_or_after_an_epoch_is_exact_and_a_stream_validates(pair, tmp_path, stop):
    keywords = {"epochs": 2, "valid_data": Numbers([1, 4]), "end_of_epoch_callback": predicts}
    data = Numbers([5, 2], noise=1)
    result, _, whole = pair(run, "zero2", data, **keywords)
    first = pair(run, "zero2", data, save=tmp_path, exit_interval=stop, **keywords)[2]
    second = pair(run, "zero2", data, save=tmp_path, **keywords)[2]
    assert (result.iteration, result.best_scores["rows"]) == (6, 5)
    assert first.steps + second.steps == whole.steps
    assert first.validations + second.validations == whole.validations


def test_the_ranks_may_change_only_between_epochs(pair, tmp_path):
    data = Numbers([4, 4])
    pair(run, "ddp", data, save=tmp_path, epochs=2, exit_interval=1)
    with pytest.raises(InputError, match="resumes only on the 2 ranks"):
        run("ddp", data, save=tmp_path, epochs=2)
    pair(run, "ddp", data, save=tmp_path, epochs=2, exit_interval=1)
    assert numbers_in(run("ddp", data, save=tmp_path, epochs=2)[1]) == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("data", "keywords", "message"),
    [
        (Numbers([0]), {}, "train_data is empty"),
        (iter([1]), {"epochs": 2}, "can be read only once"),
        (Numbers([3]), {"lr_decay_style": "cosine"}, "add --lr-decay-iters"),
        (Numbers([3]), {"lr_decay_style": "step"}, "add --lr-epoch-iters"),
        (Numbers([3]), {"num_workers": 1}, "needs data that can seek"),
    ],
)
def test_mistakes_are_named(data, keywords, message):
    with pytest.raises(InputError, match=message):
        run("ddp", data, **keywords)


def undivided():
    examples = iter([torch.tensor([float(number), 1.0]) for number in range(8)])
    return megatrain.pretrain(model=build, forward_step=mean_loss, train_data=examples, engine="ddp")


def test_a_stream_that_is_not_divided_among_the_ranks_is_refused(pair):
    with pytest.raises(InputError, match="gives every rank the same first examples"):
        pair(undivided)
