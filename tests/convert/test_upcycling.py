"""A mixture that starts as a dense model."""

import pytest

from megatrain import InputError
from tests.helpers import record, records, train
from tests.parallel.layouts import EXPERT, TENSOR

FAMILIES = {"gpt": {}, "llama": {"model": "llama"}}


@pytest.fixture(scope="module")
def dense(corpus, tmp_path_factory):
    runs = {name: tmp_path_factory.mktemp(name) for name in FAMILIES}
    return {name: (run, train(corpus, save=run, ffn_hidden_size=24, **FAMILIES[name])) for name, run in runs.items()}


def upcycled(corpus, source, **keywords):
    run = {"data_path": corpus, "split": "80,10,10", "global_batch_size": 8, "eval_iters": 1, "precision": "fp32"}
    return record(
        load_pretrained=source, moe_use_upcycling=True, **{"train_iters": 2, "num_experts": 6} | run | keywords
    )


@pytest.mark.parametrize(
    ("ranks", "family", "mixture"),
    [
        (1, "gpt", {}),
        (1, "llama", {"topk": 1, "expert_interval": 2}),
        (1, "gpt", {"moe_ffn_hidden_size": 8, "moe_router_topk_scaling_factor": 2.5}),
        (1, "llama", {"moe_shared_expert_intermediate_size": 5, "moe_router_score_function": "sigmoid"}),
        (2, "llama", {"moe_ffn_hidden_size": 12, "topk": 4} | EXPERT),
        (2, "llama", {"moe_ffn_hidden_size": 8} | TENSOR),
    ],
    ids=str,
)
def test_it_starts_with_the_dense_models_loss_and_resumes(corpus, dense, tmp_path, on, ranks, family, mixture):
    source, curve = dense[family]
    on(ranks)(upcycled, corpus, source, save=tmp_path, exit_interval=1, **mixture)
    first = records(tmp_path, "validation")[0]
    assert first["iteration"] == 0 and first["loss"] == pytest.approx(curve.validations[-1], abs=1e-5)
    assert record(save=tmp_path).result.iteration == 2


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"num_experts": 1}, "needs experts"),
        ({"moe_ffn_hidden_size": 7}, "can't divide the dense layer's 24 features into experts of 7"),
        ({"moe_ffn_hidden_size": 8, "topk": 2}, "into 3 experts, and --moe-router-topk 2 is not a multiple"),
        ({"moe_norm_topk_prob": False}, "gates that add up to 1"),
    ],
)
def test_a_mixture_that_could_not_compute_the_same_is_refused(corpus, dense, keywords, message):
    with pytest.raises(InputError, match=message):
        upcycled(corpus, dense["llama"][0], **keywords)


def test_it_needs_a_dense_model(corpus):
    with pytest.raises(InputError, match="name one with --load-pretrained"):
        train(corpus, moe_use_upcycling=True, num_experts=4)
