"""A user's own model, forward step or task."""

import copy
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import default_collate

import megatrain
from megatrain import InputError, Loss, Phase, Task
from megatrain.distributed.ranks import join
from tests.helpers import LAYOUTS, record, stored_tensors, train
from tests.reference import plain_loop

CONSTANT = {"lr": 0.01, "lr_decay_style": "constant", "precision": "fp32", "train_iters": 4, "eval_iters": 100}


class Network(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.Sequential(nn.Linear(5, 7), nn.LayerNorm(7), nn.Tanh(), nn.Linear(7, 3))
        self.unused = nn.Linear(3, 3)
        self.frozen = nn.Linear(5, 5).requires_grad_(False)

    def forward(self, x):
        return self.layers(self.frozen(x))


def examples(count):
    generator = torch.Generator().manual_seed(count)
    return [{"x": torch.randn(5, generator=generator), "y": index % 3} for index in range(count)]


def mean_step(model, batch):
    return F.cross_entropy(model(batch["x"]), batch["y"])


def whole_batch_loop(model, loss, data, **keywords):
    return plain_loop(
        model.parameters(), lambda batch: loss(model, batch), [default_collate(data)] * 4, [0.01] * 4, **keywords
    )


def train_network(config, data=None, step=mean_step, **keywords):
    """Every iteration is the whole of `data`, so its order does not matter. Ranks start with different weights."""
    model, data = Network(seed=join().rank), data or examples(8)
    curve = record(
        config, model=model, forward_step=step, train_data=data, global_batch_size=len(data), **CONSTANT | keywords
    )
    return curve, pickle.dumps(model)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("config", LAYOUTS)
@pytest.mark.crossing
def test_the_model_comes_back_plain_and_trained_as_by_a_plain_loop(on, config, ranks):
    expected = Network()
    losses, norms = whole_batch_loop(expected, mean_step, examples(8), weight_decay=0.5)
    curve, model = on(ranks)(train_network, config, micro_batch_size=2, weight_decay=0.5)
    model = pickle.loads(model)
    assert curve.losses == pytest.approx(losses, abs=1e-5)
    assert curve.norms == pytest.approx(norms, abs=1e-5)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=1e-5, rtol=0)
    assert torch.equal(model.unused.weight, Network().unused.weight), "no gradient, so no decay"
    assert [vars(module).keys() for module in model.modules()] == [vars(module).keys() for module in expected.modules()]
    assert not model.frozen.weight.requires_grad


def nested():
    return nn.Sequential(*(nn.Sequential(nn.Linear(5, 5), nn.GELU()) for _ in range(2)), nn.Linear(5, 3))


@pytest.mark.parametrize("tuning", ["checkpoint_activations", "compile"])
@pytest.mark.slow
def test_an_own_models_blocks_can_be_tuned_under_zero3(tuning):
    run = {"model": nested, "forward_step": mean_step, "train_data": examples(8), **CONSTANT}
    assert record("zero3", **run, **{tuning: True}).norms == pytest.approx(record(**run).norms, abs=1e-5)


def test_one_model_can_be_trained_twice_and_loaded_into(tmp_path):
    model = Network()
    for config in ["zero3", "zero2"]:
        record(config, model=model, forward_step=mean_step, train_data=examples(8), save=tmp_path / config, **CONSTANT)
    trained = copy.deepcopy(model.state_dict())
    assert not torch.equal(
        megatrain.load_model(tmp_path / "zero3", into=model).layers[0].weight, trained["layers.0.weight"]
    )
    torch.testing.assert_close(
        megatrain.load_model(tmp_path / "zero2", into=model).state_dict(), trained, atol=0, rtol=0
    )
    with pytest.raises(InputError, match="into=model"):
        megatrain.load_model(tmp_path / "zero2")
    with pytest.raises(InputError, match="another model: weight is absent there"):
        megatrain.load_model(tmp_path / "zero2", into=nn.Linear(2, 2))


def test_clipping_is_off_when_asked_although_deepspeed_defaults_to_one():
    def steep(model, batch):
        return 100 * mean_step(model, batch) ** 4

    losses, _ = whole_batch_loop(Network(), steep, examples(8), clip=0)
    curve, _ = train_network({"zero_optimization": {"stage": 2}}, step=steep, clip_grad=0)
    assert curve.losses == pytest.approx(losses, rel=1e-5)


def test_adam_without_decoupled_decay_is_honoured():
    losses, _ = whole_batch_loop(Network(), mean_step, examples(8), weight_decay=0.5, optimizer=torch.optim.Adam)
    curve, _ = train_network({"optimizer": {"type": "Adam", "params": {"adam_w_mode": False, "weight_decay": 0.5}}})
    assert curve.losses == pytest.approx(losses, abs=1e-5)


@pytest.mark.parametrize("config", ["zero0", "zero1", "zero2", "zero3"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_low_precision_starts_from_unrounded_weights_and_takes_no_hidden_step(config, precision, tmp_path):
    _, model = train_network(config, precision=precision, lr=0, train_iters=1, loss_scale=8, save=tmp_path)
    torch.testing.assert_close(pickle.loads(model).state_dict(), Network().state_dict(), atol=0, rtol=0)
    stored = stored_tensors(tmp_path / "global_step1")
    assert torch.equal(stored["weights/layers.0.weight"], Network().layers[0].weight)
    first, second = stored["optimizer/exp_avg/layers.0.weight"], stored["optimizer/exp_avg_sq/layers.0.weight"]
    torch.testing.assert_close((first / 0.1) ** 2, second / 0.001, rtol=1e-3, atol=0)
    assert first.abs().sum() > 0


def targets(counts=(10, 100)):
    generator = torch.Generator().manual_seed(0)
    labels = [F.pad(torch.randint(3, (count,), generator=generator), (0, 100 - count), value=-100) for count in counts]
    return [{"x": torch.randn(100, 5, generator=generator), "y": y} for y in labels]


def summed_step(model, batch):
    total = F.cross_entropy(model(batch["x"]).flatten(0, 1), batch["y"].flatten(), reduction="sum")
    return Loss(total, int((batch["y"] >= 0).sum()))


@pytest.mark.parametrize(("micro", "ranks"), [(2, 1), (1, 1), (1, 2)])
def test_10_and_100_targets_weigh_the_same_in_one_batch_two_passes_or_two_ranks(on, micro, ranks):
    expected = Network()
    losses, norms = whole_batch_loop(expected, lambda model, batch: summed_step(model, batch).total / 110, targets())
    curve, model = on(ranks)(train_network, "zero2", targets(), summed_step, micro_batch_size=micro)
    assert curve.losses == pytest.approx(losses, abs=1e-6)
    assert curve.norms == pytest.approx(norms, abs=1e-6)
    torch.testing.assert_close(pickle.loads(model).state_dict(), expected.state_dict(), atol=1e-6, rtol=0)


class TwoTerms(Task):
    def phases(self, model):
        return [Phase("model", model, self.counts, self.losses)]

    def counts(self, batch):
        return {"labels": int((batch["y"] >= 0).sum()), "size": len(batch["y"])}

    def losses(self, model, batch):
        return {"labels": summed_step(model, batch), "size": model(batch["x"]).square().mean()}


@pytest.mark.parametrize("ranks", [1, 2])
def test_each_term_of_a_task_is_a_mean_over_its_own_count(on, ranks):
    def both(model, batch):
        return summed_step(model, batch).total / 110 + model(batch["x"]).square().mean()

    losses, norms = whole_batch_loop(Network(), both, targets())
    curve, _ = on(ranks)(train_network, "zero3", targets(), None, task=TwoTerms(), micro_batch_size=1)
    assert (curve.losses, curve.norms) == (pytest.approx(losses, abs=1e-5), pytest.approx(norms, abs=1e-5))


def test_a_task_that_miscounts_is_refused():
    class Miscounting(TwoTerms):
        def counts(self, batch):
            return {"labels": 1, "size": 1}

    with pytest.raises(InputError, match="promised the counts"):
        train_network("zero0", targets(), None, task=Miscounting())


@pytest.mark.parametrize("count", [9, 1])
@pytest.mark.parametrize("config", ["zero2", "zero3"])
def test_uneven_held_out_examples_each_count_once_on_two_ranks(pair, config, count):
    held_out = examples(count)
    curve, model = pair(train_network, config, valid_data=held_out, test_data=held_out, micro_batch_size=2)
    expected = mean_step(pickle.loads(model), default_collate(held_out)).item()
    assert [*curve.validations, curve.result.test_scores["loss"]] == pytest.approx([expected] * 2, abs=1e-6)


def examples_seen(count, iterations):
    seen = []

    def step(model, batch):
        seen.extend(batch["number"].tolist())
        return mean_step(model, batch)

    data = [{**example, "number": number} for number, example in enumerate(examples(count))]
    record(
        "zero3",
        model=Network,
        forward_step=step,
        train_data=data,
        micro_batch_size=1,
        **CONSTANT | {"train_iters": iterations},
    )
    return seen


@pytest.mark.parametrize("count", [9, 1])
def test_uneven_training_examples_each_come_once_an_epoch_on_two_ranks(pair, count):
    first, second = pair.each(examples_seen, count, iterations=count)
    stream = [number for both in zip(first, second, strict=True) for number in both]
    assert sorted(stream[:count]) == sorted(stream[count:]) == list(range(count))


class Poison(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * math.nan


def train_with_fault(config, fault, precision="fp32"):
    """The last rank's second iteration goes wrong."""
    calls, ranks = [], join()

    def step(model, batch):
        calls.append(1)
        loss = mean_step(model, batch)
        if len(calls) == 2 and ranks.rank == ranks.size - 1:
            return Poison.apply(loss) if fault == "gradient" else loss + math.inf
        return loss

    more = {"train_iters": 5 if fault else 4, "lr_warmup_iters": 4, "precision": precision, "loss_scale": 8}
    return train_network(config, step=step if fault else mean_step, **more)


@pytest.mark.parametrize("fault", ["gradient", "loss"])
@pytest.mark.parametrize(
    ("config", "precision"),
    [(config, "fp32") for config in LAYOUTS] + [(f"zero{n}", p) for n in range(4) for p in ("bf16", "fp16")],
)
@pytest.mark.crossing
def test_a_bad_iteration_on_one_rank_is_skipped_by_all_and_leaves_no_trace(pair, config, precision, fault):
    clean, _ = pair(train_with_fault, config, None, precision)
    for curve, _ in pair.each(train_with_fault, config, fault, precision):
        assert [step.skipped for step in curve.steps] == [False, True, False, False, False]
        assert curve.result.skipped_iterations == 1
        kept = [step for step in curve.steps if not step.skipped]
        assert [step.lr for step in kept] == [step.lr for step in clean.steps]
        assert [step.grad_norm for step in kept] == pytest.approx(
            clean.norms, abs=1e-5 if precision == "fp32" else 0.02
        )


@pytest.mark.parametrize("config", ["zero0", "zero2", "zero3"])
def test_a_dynamic_loss_scale_falls_until_fp16_fits_and_then_grows(config):
    curve, _ = train_network(config, precision="fp16", initial_loss_scale=2**20, loss_scale_window=2, train_iters=14)
    scales, first_good = [step.loss_scale for step in curve.steps], [step.skipped for step in curve.steps].index(False)
    assert scales[:3] == [2**20, 2**20, 2**19]
    assert scales[first_good + 2] == 2 * scales[first_good]
    assert curve.norms[first_good] == pytest.approx(whole_batch_loop(Network(), mean_step, examples(8))[1][0], rel=0.01)


def with_batch_norm():
    return nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Linear(4, 3))


def test_a_model_in_evaluation_mode_trains_in_training_mode():
    model = with_batch_norm().eval()
    record(model=model, forward_step=mean_step, train_data=examples(8), **CONSTANT)
    assert (model[1].num_batches_tracked, model.training) == (4, False)


class Noisy:
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return {"x": torch.randn(5), "y": index % 3}


@pytest.mark.parametrize(
    ("config", "ranks", "precision"), [("zero0", 1, "fp32"), ("zero3", 2, "fp32"), ("zero2", 1, "bf16")]
)
def test_buffers_and_random_examples_resume_exactly(on, tmp_path, config, ranks, precision):
    run = {"model": with_batch_norm, "forward_step": mean_step, "train_data": Noisy(), "valid_data": Noisy()}
    run |= CONSTANT | {"precision": precision}
    whole = on(ranks)(record, config, save=tmp_path / "whole", **run)
    on(ranks)(record, config, save=tmp_path / "parts", exit_interval=2, **run)
    rest = on(ranks)(record, config, save=tmp_path / "parts", num_workers=1, **run)
    assert (rest.losses, rest.validations) == (whole.losses[2:], whole.validations)
    stored = stored_tensors(tmp_path / "parts/global_step4")
    torch.testing.assert_close(stored, stored_tensors(tmp_path / "whole/global_step4"), atol=0, rtol=0)
    assert stored["weights/1.num_batches_tracked"] == 4


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"forward_step": lambda model, batch: model(batch["x"])}, r"tensor of shape \[8, 3\]; return one mean"),
        ({"forward_step": lambda model, batch: mean_step(model, batch).item()}, "the loss is a float"),
        ({"forward_step": lambda model, batch: mean_step(model, batch).detach()}, "does not depend on any trainable"),
        ({"forward_step": None}, "pass a forward_step"),
        ({"train_data": []}, "train_data is empty"),
        ({"train_data": {1}}, "give a list, a Dataset or an iterable"),
        ({"data_path": "x.txt"}, "pass one kind"),
        ({"task": TwoTerms()}, "pass one of them"),
        ({"callbacks": [print]}, "megatrain.Callback"),
        ({"model": nn.Tanh()}, "no trainable parameter"),
        ({"model": nn.LazyLinear(3)}, "is lazy"),
        ({"model": nn.Embedding(3, 3, sparse=True)}, "sparse=False"),
        ({"trian_iters": 3}, "did you mean train_iters"),
    ],
)
def test_mistakes_are_named(keywords, message):
    with pytest.raises(InputError, match=message):
        megatrain.pretrain(
            **{"model": Network(), "forward_step": mean_step, "train_data": examples(8), **CONSTANT, **keywords}
        )


@pytest.mark.parametrize("keywords", [{"recompute_granularity": "selective"}, {"z_loss": 1e-4}])
def test_what_is_for_the_built_in_model_is_refused(corpus, keywords):
    with pytest.raises(InputError, match="is for the built-in model"):
        train(corpus, model=nn.Embedding(99, 99), **keywords)


def test_a_score_that_is_returned_as_a_loss_is_refused_but_a_term_of_zero_is_not():
    def with_constant(value):
        return record(
            model=torch.nn.Linear(2, 1),
            forward_step=lambda model, batch: {"error": model(batch).mean(), "accuracy": torch.tensor(value)},
            train_data=[torch.ones(2)] * 8,
            train_iters=1,
        )

    assert with_constant(0.0).steps[0].terms["accuracy"] == 0
    with pytest.raises(megatrain.InputError, match="accuracy has no gradient"):
        with_constant(0.5)
