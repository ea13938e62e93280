"""Adam's moments in 16 bits."""

import pytest
import torch

from megatrain import InputError
from megatrain.distributed.ranks import Ranks
from megatrain.optim import adam as adam_module
from megatrain.optim.adam import MOMENTS, torchs_adam
from megatrain.optim.contract import Shard
from megatrain.optim.rounding import Noise, converted, round_
from megatrain.parallel.cuts import ColumnCut, RowCut
from megatrain.parallel.mesh import Mesh
from megatrain.parallel.placement import Placement
from megatrain.utils.hardware import DTYPES
from tests.comparing import assert_close, largest_gap
from tests.engine.test_own_models import CONSTANT, Network, examples, mean_step
from tests.helpers import LAYOUTS, record, settings_of, stored_tensors, train
from tests.parallel.layouts import EXPERT, GPT, LLAMA, MIXTURE, PIPELINE, TENSOR

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
NARROW = ["bf16", "fp16"]
MIXED = {"exp_avg_dtype": "bf16", "exp_avg_sq_dtype": "fp16"}


def both(dtype):
    return {"exp_avg_dtype": dtype, "exp_avg_sq_dtype": dtype}


def moments_after(gradients, dtype, name="w", start=0, offset=0, cut=None):
    """The moments, in fp32, of a shard that lies at `offset` in its master and got these gradients."""
    length, device = gradients.shape[1], gradients.device
    master = torch.zeros(offset + length + 3, device=device)
    adam = torchs_adam(settings_of(**both(dtype)).optimizer, device)
    placement = Placement(Mesh.unsplit(Ranks()), {"weights/tied": "weights/w"}, {name: cut} if cut else {})
    adam.adopt([shard := Shard(name, (), start, length, master, offset, False, True)], placement)
    for steps_taken, gradient in enumerate(gradients):
        master.grad = torch.nn.functional.pad(gradient, (offset, 3))
        adam.step([{"params": [master], "weight_decay": 0.0}], 0.01, steps_taken)
    assert {each.dtype for each in adam.moments(master).values()} == {DTYPES[dtype]}
    return torch.stack([converted(kind, shard.within(adam.moments(master)[kind]), torch.float32) for kind in MOMENTS])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", NARROW)
def test_rounding_picks_a_neighbour_and_is_right_on_average(dtype, device):
    dtype = DTYPES[dtype]
    values = torch.tensor([0.0, 1.0003, -1.0003, 1.9999, 3e-8, -7e-6, 60_001.0], device=device)[:, None]
    noise = Noise(torch.device(device)).read("w", 0, 2**15)
    rounded = round_(values.repeat(1, len(noise)), dtype, noise)
    assert torch.equal(rounded, rounded.to(dtype).float())
    assert [len(row.unique()) for row in rounded] == [1, 2, 2, 2, 2, 2, 2]
    torch.testing.assert_close(rounded.double().mean(1, keepdim=True), values.double(), rtol=5e-7, atol=3e-12)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("size", [1e-6, 10.0])
@pytest.mark.parametrize("dtype", NARROW)
def test_the_second_moment_decays_where_a_cast_would_stall(dtype, size, device):
    gradients = size * torch.randn(700, 400, generator=torch.Generator().manual_seed(0)).to(device)
    gradients[100:] *= 0.01
    ratios = moments_after(gradients, dtype)[1] / moments_after(gradients, "fp32")[1]
    assert ratios.mean().item() == pytest.approx(1, abs=0.01)
    assert ratios.std() < 0.1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", NARROW)
def test_rounding_depends_only_on_the_place_in_the_whole_tensor(dtype, device, monkeypatch):
    gradients = torch.randn(6, 10, 30, generator=torch.Generator().manual_seed(0)).to(device)
    whole = moments_after(gradients.flatten(1), dtype).view(2, 10, 30)
    monkeypatch.setattr(adam_module, "_CPU_CHUNK", 70)
    monkeypatch.setattr(adam_module, "_GPU_CHUNK", 70)
    rows = [1, 2, 7, 8, 9]
    for cut, part in [
        (None, lambda x: x),
        (RowCut((10, 30), [range(1, 3), range(7, 10)]), lambda x: x[:, rows]),
        (ColumnCut((10, 30), range(11, 24)), lambda x: x[:, :, 11:24]),
    ]:
        own = moments_after(part(gradients).flatten(1)[:, 17:], dtype, "tied", start=17, offset=5, cut=cut)
        assert torch.equal(own, part(whole).flatten(1)[:, 17:])
    assert not torch.equal(moments_after(gradients.flatten(1), dtype, "other"), whole.flatten(1))


def test_fp16_saturates_and_refuses_an_epsilon_below_its_steps():
    assert moments_after(torch.full((3, 8), 1e9), "fp16").isfinite().all()
    with pytest.raises(InputError, match="too coarse for --adam-eps"):
        settings_of(exp_avg_dtype="fp16", adam_eps=1e-15)


@pytest.fixture(scope="module")
def alone(corpus):
    return train(corpus, **MIXED).losses


def test_the_curve_is_near_that_of_fp32_moments(corpus, alone, capsys):
    assert 0 < largest_gap(alone, train(corpus).losses) < 3e-3
    assert train(corpus, None, engine="ddp", **MIXED).losses == pytest.approx(alone, abs=1e-5)
    assert capsys.readouterr().out.count("moments in bf16 and fp16") == 1


@pytest.mark.parametrize("config", LAYOUTS)
@pytest.mark.slow
def test_the_curve_is_the_same_at_every_stage(corpus, alone, pair, config):
    assert_close(pair(train, corpus, config, **MIXED).losses, alone, 1e-5)


@pytest.mark.parametrize(
    ("split", "model"),
    [(TENSOR, LLAMA), (PIPELINE, GPT), (EXPERT, MIXTURE), (TENSOR, GPT | {"optimizer": "muon"})],
    ids=["tensor", "pipeline", "expert", "muon"],
)
@pytest.mark.slow
def test_a_split_model_rounds_as_one_rank_does(corpus, pair, split, model, tmp_path):
    run = model | both("bf16") | {"train_iters": 4}
    assert_close(
        pair(train, corpus, "zero1", save=tmp_path / "two", **run, **split).losses,
        train(corpus, save=tmp_path / "one", **run).losses,
    )
    one, two = (stored_tensors(tmp_path / name / "global_step4") for name in ("one", "two"))
    for name in (name for name in one if "exp_avg" in name and one[name].dim() == 2):
        assert one[name].dtype == torch.bfloat16
        assert (one[name] == two[name]).float().mean() > 0.95, name


@pytest.mark.parametrize(
    ("dtype", "config", "ranks"),
    [("bf16", "zero2", 1), pytest.param("fp16", "zero3_offload", 2, marks=pytest.mark.slow)],
)
def test_a_resume_is_exact_and_the_moments_take_half_the_space(corpus, on, dtype, config, ranks, tmp_path):
    whole = on(ranks)(train, corpus, config, save=tmp_path / "whole", **both(dtype))
    parts = [on(ranks)(train, corpus, config, save=tmp_path / "parts", exit_interval=5, **both(dtype)) for _ in "12"]
    assert parts[0].losses + parts[1].losses == whole.losses
    stored = stored_tensors(tmp_path / "parts/global_step10")
    torch.testing.assert_close(stored, stored_tensors(tmp_path / "whole/global_step10"), atol=0, rtol=0)
    weights, moments = (sum(x.nbytes for name, x in stored.items() if kind in name) for kind in ("weights/", "exp_avg"))
    assert moments == weights


def test_a_resume_may_change_the_types(corpus, tmp_path):
    losses = []
    for dtype in ["fp32", "fp16", "bf16", "fp16", "fp32"]:
        losses += train(corpus, save=tmp_path, exit_interval=2, **both(dtype)).losses
        stored = stored_tensors(tmp_path / f"global_step{len(losses)}")
        assert {x.dtype for name, x in stored.items() if "exp_avg" in name} == {DTYPES[dtype]}
    assert_close(losses, train(corpus).losses, 3e-3)


def test_a_phase_has_its_own_types_and_an_idle_weight_keeps_its_moments(tmp_path):
    run = {"model": Network, "forward_step": mean_step, "train_data": examples(8), **CONSTANT}
    record("zero2", phase_settings=["model.exp_avg_sq_dtype=bf16"], save=tmp_path, **run)
    stored = stored_tensors(tmp_path / "global_step4")
    assert [stored[f"optimizer/{kind}/layers.0.weight"].dtype for kind in MOMENTS] == [torch.float32, torch.bfloat16]
    assert stored["optimizer/exp_avg_sq/layers.0.weight"].all()
    assert not stored["optimizer/exp_avg_sq/unused.weight"].any()


@pytest.mark.gpu
@pytest.mark.parametrize("config", LAYOUTS)
def test_narrow_moments_on_a_gpu(corpus, config):
    assert_close(train(corpus, config, **MIXED).losses, train(corpus, config).losses, 3e-3)
