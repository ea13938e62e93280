"""Sequence parallelism, which tensor parallelism has by default."""

import pytest

import megatrain
from megatrain.config.migration import migrated
from tests.comparing import assert_close
from tests.helpers import settings_of, train
from tests.parallel.layouts import GPT, LLAMA, PIPELINE, TENSOR, numbers
from tests.parallel.test_curves import MODERN, alone

ODD = {"micro_batch_size": 1}  # and so 15 tokens in a pass


def _seen_by_a_block(corpus, **keywords):
    shapes = set()

    class Watch(megatrain.Callback):
        def on_train_begin(self, trainer):
            trainer.model.blocks[1].register_forward_hook(lambda _, inputs, x: shapes.add(x.shape[:2].numel()))

    return numbers(train(corpus, callbacks=[Watch()], **keywords)), shapes


@pytest.mark.parametrize(("flag", "tokens"), [({}, 8), ({"sequence_parallel": False}, 15)], ids=["default", "off"])
def test_a_rank_holds_its_share_of_the_tokens(corpus, pair, flag, tokens):
    curve, shapes = pair(_seen_by_a_block, corpus, **MODERN | ODD | TENSOR | flag)
    assert shapes == {tokens}
    assert_close(curve, alone(corpus, MODERN), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        GPT | {"norm_position": "both", "value_residual": True},
        LLAMA | {"num_experts": 4, "moe_train_capacity_factor": 1.0, "moe_router_load_balancing_type": "aux_loss"},
    ],
    ids=["biases", "experts with a capacity"],
)
def test_the_padding_of_the_last_share_changes_nothing(corpus, four, model):
    curve = four(train, corpus, **model | ODD | TENSOR | PIPELINE)
    assert_close(numbers(curve), alone(corpus, model | ODD))


def test_a_run_from_before_it_existed_goes_on_without_it():
    stored = settings_of(2, sequence_parallel_size=2).flat()
    stored["sequence_parallel_size"] = stored.pop("context_parallel_size")
    del stored["sequence_parallel"]
    resumed = migrated({"settings": stored})["settings"]
    assert resumed["context_parallel_size"] == 2
    assert not settings_of(2, resumed=resumed, **TENSOR).parallel.divides_tokens
    assert settings_of(2, resumed=resumed, sequence_parallel=True, **TENSOR).parallel.divides_tokens
