"""Each kind of parameter gets its own multiple of the rate."""

import pytest
from torch import nn

from megatrain import InputError
from megatrain.models.transformer import Classifier
from megatrain.optim.rates import rate_scales
from tests.helpers import settings_of, stored_tensors, train

NAMES = ["embedding.tokens.weight", "head.weight", "blocks.0.attention.qkv.weight", "norm.weight"]
ONE_STEP = {"model": "llama", "train_iters": 1, "lr_warmup_iters": 0, "lr_decay_style": "constant", "eval_iters": 0}


def first_steps(corpus, folder, **flags):
    """The largest change of each tensor in one step. Adam's first step is as large as its rate."""
    ends = []
    for rate in (0, 0.01):
        train(corpus, save=folder / str(rate), lr=rate, weight_decay=0, **ONE_STEP | flags)
        ends.append(stored_tensors(folder / str(rate) / "global_step1"))
    names = [f"weights/{name}" for name in NAMES if f"weights/{name}" in ends[0]]
    return [(ends[1][name] - ends[0][name]).abs().max().item() / 0.01 for name in names]


def test_the_embedding_and_the_output_layer_have_their_own_rates(corpus, tmp_path):
    steps = first_steps(corpus, tmp_path, embedding_lr_scale=5, output_lr_scale=0.5)
    assert steps == pytest.approx([5, 0.5, 1, 1], rel=1e-2)


def test_a_wider_model_slows_only_the_matrices_that_read_the_stream(corpus, tmp_path):
    steps = first_steps(corpus, tmp_path, hidden_size=48, lr_base_width=12)
    assert steps == pytest.approx([1, 0.25, 0.25, 1], rel=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "factor"), [("match_rms_adamw", 0.5), ("unit_rms_norm", 1)])
def test_muons_rate_falls_as_its_scale_grows(corpus, tmp_path, mode, factor):
    flags = {"optimizer": "muon", "muon_scale_mode": mode, "hidden_size": 48}
    plain = first_steps(corpus, tmp_path / "plain", **flags)
    scaled = first_steps(corpus, tmp_path / "scaled", lr_base_width=12, **flags)
    assert scaled[2] / plain[2] == pytest.approx(factor, rel=1e-2)


def test_a_classifiers_output_layer_has_the_output_rate():
    settings = settings_of(output_lr_scale=3, vocab_size=9, hidden_size=32, lr_base_width=16)
    model = Classifier(settings.model, ["no", "yes"])
    assert rate_scales(model, settings.of_a_phase())[model.score.weight] == 1.5


def test_a_rate_that_would_have_no_effect_is_refused(corpus):
    with pytest.raises(InputError, match="use --embedding-lr-scale, which sets both"):
        train(corpus, output_lr_scale=2)
    with pytest.raises(InputError, match="is for the built-in model"):
        train(corpus, model=nn.Embedding(300, 300), lr_base_width=8)
