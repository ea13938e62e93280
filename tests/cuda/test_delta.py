"""The gated delta net on a card, in torch and by the kernels of flash-linear-attention."""

import pytest
import torch

from megatrain.models.delta import rule
from megatrain.models.delta.chunks import Tokens
from megatrain.utils import torch_private
from megatrain.utils.kernels import using_kernels
from tests.cuda import IS_ACTIVE
from tests.cuda.waiting import pretraining_waits, within_passes
from tests.models.test_delta import in_type, random_tokens, token_by_token, with_gradients

pytestmark = pytest.mark.gpu
needs_fla = pytest.mark.skipif(not rule.HAS_FLA, reason="needs the fla extra")
PACKED = {"model": "qwen3-next", "linear_attention_freq": 2, "reset_attention_mask": True, "precision": "bf16"}


def test_a_card_follows_the_cpu_with_deterministic_kernels():
    tokens = random_tokens(150)
    with using_kernels(deterministic=True):
        on_the_card = with_gradients(rule.delta_rule, Tokens(*(each.cuda() for each in tokens)))
    torch.testing.assert_close(on_the_card, with_gradients(token_by_token, tokens), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("by_fla", [False, pytest.param(True, marks=needs_fla)])
@pytest.mark.parametrize("compile", [False, True])
def test_packed_rows_need_no_wait_and_no_graph_break(corpus, compile, by_fla, monkeypatch):
    monkeypatch.setattr(rule, "HAS_FLA", by_fla)
    torch.compiler.reset()
    _, breaks = torch_private.compiler_counts()
    assert not within_passes(pretraining_waits(corpus, compile=compile, **PACKED))
    assert torch_private.compiler_counts()[1] == breaks


@needs_fla
@pytest.mark.skipif(IS_ACTIVE, reason="the null runtime gives Triton's kernels no values")
def test_the_librarys_kernels_give_the_rules_outputs_and_gradients():
    tokens = in_type(random_tokens(300, key_size=32, value_size=32), torch.bfloat16)
    exact = with_gradients(token_by_token, Tokens(*(each.double() for each in tokens)))
    on_the_card = with_gradients(rule.delta_rule, Tokens(*(each.cuda() for each in tokens)))
    for rounded, expected in zip(on_the_card, exact, strict=True):
        assert (rounded - expected).norm() < 0.02 * expected.norm()
