"""Several optimizers, named terms and moving averages, against a plain torch loop."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import megatrain
from megatrain import Gathered, InputError, Loss, Metric, Phase
from tests.comparing import assert_close
from tests.helpers import record, records, stored_tensors

DATA = torch.randn(64, 5, generator=torch.Generator().manual_seed(0))  # two columns of real points, and three of noise
ENGINES = ["ddp", "zero0", "zero1", "zero2", "zero3", "zero3_offload"]
RUN = {"lr": 0.01, "lr_decay_style": "constant", "precision": "fp32", "global_batch_size": 8, "micro_batch_size": 2}


def build():
    torch.manual_seed(0)
    generator = nn.Sequential(nn.Linear(3, 11), nn.Tanh(), nn.Linear(11, 2))
    discriminator = nn.Sequential(nn.Linear(2, 13), nn.Tanh(), nn.Linear(13, 1))
    return nn.ModuleDict({"g": generator, "d": discriminator, "fixed": nn.Linear(2, 2).requires_grad_(False)})


class Gan(megatrain.Task):
    """The generator runs once, in whichever phase comes first."""

    def __init__(self, order="dg", spoil=None):
        self.order, self.spoil, self.calls, self.seen = order, spoil, 0, []

    def phases(self, model):
        self.model = model
        phases = {
            "d": Phase(
                "d", model.d, None, self.judge, after_step=self.note, settings={"lr": 0.02, "clip_grad_value": 0.05}
            ),
            "g": Phase(
                "g", model.g, None, self.forge, weights={"size": 0.1}, settings={"adam_beta1": 0.5, "clip_grad": 0.1}
            ),
        }
        return [phases[name] for name in self.order]

    def fake(self, batch):
        if "fake" not in batch:
            self.calls += self.model.training
            batch["fake"] = self.model.fixed(self.model.g(batch["x"][:, 2:]))
        return batch["fake"]

    def judge(self, discriminator, batch):
        real, fake = discriminator(batch["x"][:, :2]), discriminator(self.fake(batch).detach())
        loss = (F.softplus(-real) + F.softplus(fake)).mean() * (math.nan if self.spoil == "d" else 1)
        return {"adversarial": loss, "right": Metric((real > 0).sum(), len(real)), "rows": Gathered(batch["x"])}

    def forge(self, generator, batch):
        fake = self.fake(batch)
        return {"adversarial": F.softplus(-self.model.d(fake)).mean(), "size": fake.square().mean()}

    def note(self, discriminator, gathered):
        self.seen.append(gathered["rows"])


def gan(engine, order="dg", spoil=None, **keywords):
    task, model, examples = Gan(order, spoil), build(), [{"x": row} for row in DATA]
    on_engine = {"config": None, "engine": "ddp"} if engine == "ddp" else {"config": engine}
    run = {"train_iters": 8, "log_interval": 1, "valid_data": examples[:7], **RUN, **on_engine, **keywords}
    curve = record(model=model, task=task, train_data=examples, **run)
    return curve, task.seen, task.calls, model.state_dict()


def plain_gan(batches, order):
    """Returns each phase's losses and norms, the discriminator's accuracy, and the weights with their averages."""
    model, numbers, rights = build(), [], []
    average = copy.deepcopy(model)

    def adam(module, **keywords):
        vectors, matrices = ([p for p in module.parameters() if p.dim() == rank] for rank in (1, 2))
        return torch.optim.AdamW([{"params": matrices}, {"params": vectors, "weight_decay": 0}], **keywords)

    optimizers = {"d": adam(model.d, lr=0.02), "g": adam(model.g, lr=0.01, betas=(0.5, 0.999))}
    for rows in batches:
        fake = model.fixed(model.g(rows[:, 2:]))
        for name in order:
            if name == "d":
                rights.append((model.d(rows[:, :2]) > 0).float().mean().item())
                loss = F.softplus(-model.d(rows[:, :2])).mean() + F.softplus(model.d(fake.detach())).mean()
            else:
                loss = F.softplus(-model.d(fake)).mean() + 0.1 * fake.square().mean()
            model.zero_grad()
            loss.backward()
            numbers += [
                loss.item(),
                nn.utils.clip_grad_norm_(model[name].parameters(), 0.1 if name == "g" else math.inf).item(),
            ]
            nn.utils.clip_grad_value_(model[name].parameters(), 0.05 if name == "d" else math.inf)
            optimizers[name].step()
        for slow, fast in zip(average.parameters(), model.parameters(), strict=True):
            slow.data.lerp_(fast.data, 0.2)
    return numbers, rights, model, average


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    ("engine", "order"), [*((each, "dg") for each in ENGINES), ("ddp", "gd"), ("zero2", "gd"), ("zero3", "gd")]
)
@pytest.mark.crossing
def test_a_gan_follows_a_plain_loop(on, ranks, engine, order, tmp_path):
    curve, batches, calls, weights = on(ranks)(gan, engine, order, ema_decay=0.8, save=tmp_path)
    assert sorted(torch.cat(batches).tolist()) == sorted(DATA.tolist())
    assert calls == 8 * 4 // ranks
    numbers, rights, model, average = plain_gan(batches, order)
    phases = [phase for step in curve.steps for phase in step.phases.values()]
    assert_close([number for phase in phases for number in (phase.loss, phase.grad_norm)], numbers, 1e-5)
    assert [step.metrics["d/right"] for step in curve.steps] == rights
    torch.testing.assert_close(weights, model.state_dict(), atol=1e-5, rtol=0)

    for ema, expected in [(True, average), (False, model)]:
        loaded = megatrain.load_model(tmp_path, into=build(), ema=ema)
        torch.testing.assert_close(loaded.state_dict(), expected.state_dict(), atol=1e-5, rtol=0)
    size = average.fixed(average.g(DATA[:7, 2:])).square().mean().item()
    assert records(tmp_path, "validation")[0]["g/size"] == pytest.approx(size, abs=1e-5)


@pytest.mark.parametrize(
    ("engine", "ranks"),
    [("ddp", 1), ("ddp", 2), ("zero1", 1), ("zero2", 2), pytest.param("zero3", 2, marks=pytest.mark.slow)],
)
def test_a_gan_resumes_bit_for_bit_with_ema_and_a_plateau(on, ranks, engine, tmp_path):
    run = {"ema_decay": 0.8, "ema_warmup": True, "train_iters": 15, "eval_interval": 1, "micro_batch_size": 4}
    run |= {"lr_decay_style": "plateau", "lr_patience": 1, "lr_gamma": 0.7}
    whole = on(ranks)(gan, engine, save=tmp_path / "whole", **run)[0]
    parts = [on(ranks)(gan, engine, save=tmp_path / "parts", exit_interval=5, **run)[0] for _ in range(3)]
    assert [step for part in parts for step in part.steps] == whole.steps
    assert len({step.lr for step in whole.steps}) > 2
    one, other = (stored_tensors(tmp_path / name / "global_step15") for name in ("whole", "parts"))
    assert "ema/g.0.weight" in one
    torch.testing.assert_close(one, other, atol=0, rtol=0)


@pytest.mark.parametrize("engine", ["ddp", "zero2", "zero3"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.slow
def test_a_gan_in_low_precision_stays_near(pair, engine, precision):
    curve = pair(gan, engine, precision=precision, initial_loss_scale=256, train_iters=3, ema_decay=0.5)[0]
    exact = gan("zero0", train_iters=3, ema_decay=0.5)[0]
    assert_close(curve.losses + curve.validations, exact.losses + exact.validations, 0.05)
    assert curve.losses != exact.losses


@pytest.mark.parametrize("engine", ["ddp", "zero2"])
def test_each_phase_has_its_own_skips_loss_scale_timers_and_lines(engine, tmp_path):
    keywords = {"precision": "fp16", "initial_loss_scale": 256, "hysteresis": 1, "train_iters": 3, "save": tmp_path}
    _, batches, _, weights = gan(engine, spoil="d", phase_settings=["g.lr=0.5"], **keywords)
    assert not batches
    assert torch.equal(weights["d.0.weight"], build().d[0].weight)
    assert not torch.equal(weights["g.0.weight"], build().g[0].weight)
    last = records(tmp_path, "train")[-1]
    assert {name: (each["loss_scale"], each["skipped"], each["lr"]) for name, each in last["phases"].items()} == {
        "d": (64, 1, 0.02),
        "g": (256, 0, 0.5),
    }
    assert list(last["losses"]) == ["g/adversarial", "g/size"]
    assert {"d forward", "g backward", "g optimizer"} <= last["timers_ms"].keys()
    assert {entry["phase"] for entry in records(tmp_path, "skip")} == {"d"}
    assert "    phase g | loss: " in (tmp_path / "train.log").read_text()


def uneven_terms(model, batch):
    outputs, positive = model(batch), batch[:, 0] > 0
    return {
        "error": Loss(outputs[positive].square().sum(), positive.sum()),
        "share": Metric(positive.sum(), len(batch)),
    }


def test_a_forward_step_may_name_its_term_and_add_metrics(pair):
    run = {"forward_step": uneven_terms, "train_data": list(DATA[:8]), "valid_data": list(DATA[:7]), "train_iters": 1}
    model = nn.Linear(5, 1)
    curve = pair(record, "zero2", model=model, **RUN | run | {"lr": 0})
    assert curve.steps[0].metrics == {"share": (DATA[:8, 0] > 0).float().mean().item()}
    assert curve.losses[0] == pytest.approx(model(DATA[:8][DATA[:8, 0] > 0]).square().mean().item(), abs=1e-6)
    assert curve.result.best_scores["share"] == pytest.approx((DATA[:7, 0] > 0).sum().item() / 7, abs=1e-12)


class Given(megatrain.Task):
    def __init__(self, make):
        self.make = make

    def phases(self, model):
        return self.make(model)


def total(module, batch):
    return {"total": sum(parameter.sum() for parameter in module.parameters())}


def both(model, **keywords):
    return [Phase("g", model.g, None, total, **keywords), Phase("d", model.d, None, total)]


@pytest.mark.parametrize(
    ("phases", "keywords", "message"),
    [
        (lambda model: both(model)[:1], {}, "no phase of Given trains d.0.weight"),
        (lambda model: [*both(model), Phase("all", model, None, total)], {}, "is also phase g's"),
        (lambda model: [Phase("a", nn.Linear(1, 1), None, total)], {}, "no part of the model"),
        (lambda model: both(model)[:1] * 2, {}, "give each its own"),
        (lambda model: both(model, weights={"totl": 2}), {}, "weights ..totl.., but its losses are"),
        (
            lambda model: both(model, settings={"clip_gard": 1}),
            {},
            "phase g's clip_gard is not a setting; did you mean",
        ),
        (both, {"phase_settings": ["h.lr=1"]}, "names no phase; the task has g, d"),
        (both, {"phase_settings": ["g.seed=1"]}, "g.seed is not a setting"),
        (both, {"lr_decay_style": "plateau"}, "this run has none"),
        (both, {"lr_gamma": 0.5}, "is for another schedule"),
        (both, {"engine": "ddp", "zero_stage": 2}, "needs DeepSpeed"),
    ],
)
def test_mistakes_are_named(phases, keywords, message):
    with pytest.raises(InputError, match=message):
        megatrain.pretrain(model=build(), task=Given(phases), train_data=list(DATA), train_iters=1, **keywords)


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ENGINES)
def test_a_gan_trains_on_a_gpu_in_bf16(engine):
    curve = gan(engine, precision="bf16", ema_decay=0.5)[0]
    assert_close(curve.losses, gan("zero0")[0].losses, 0.05)
