"""The gated delta net against its definition, one token at a time."""

import pytest
import torch
import torch.nn.functional as F

from megatrain import InputError
from megatrain.models.calling import new_caches
from megatrain.models.delta import chunks
from megatrain.models.delta.chunks import FORGET, Tokens
from megatrain.models.delta.layer import Mixer
from megatrain.models.delta.rule import delta_rule
from megatrain.models.transformer import Transformer
from tests.helpers import settings_of

SIZES = {"model": "qwen3-next", "num_layers": 4, "hidden_size": 32, "num_attention_heads": 4, "vocab_size": 50}
SIZES |= {"linear_num_key_heads": 3, "linear_num_value_heads": 6, "linear_value_head_dim": 5, "seq_length": 512}
SIZES |= {
    "layernorm_epsilon": 1e-3
}  # a smaller one magnifies rounding, where a query is all but at right angles to the keys


def token_by_token(tokens):
    state, outputs = tokens.empty_state(), []
    for query, key, value, log_decay, beta in zip(*(each.unbind(1) for each in tokens), strict=True):
        state = state * log_decay[..., None].exp()
        state = state + key[..., None] * (beta * (value - (key[..., None] * state).sum(-2)))[..., None, :]
        outputs.append((query[..., None] * state).sum(-2))
    return torch.stack(outputs, dim=1)


def random_tokens(length, group=2, key_size=6, value_size=5):
    """Some heads remember for long, and some forget at once. The keys are alike, as after a convolution and SiLU."""
    torch.manual_seed(0)
    queries, keys = F.normalize(torch.randn(2, 2, length, 3, 1, key_size) + 1, dim=-1)
    log_decays = -torch.rand(2, length, 3, group, 1) * torch.tensor([0.003, 0.3, 30])[:, None, None]
    log_decays[0, length // 3] = FORGET
    values, betas = torch.randn(2, length, 3, group, value_size), torch.rand(2, length, 3, group, 1)
    return Tokens(queries, keys, values, log_decays, betas)


def with_gradients(rule, tokens):
    tokens = Tokens(*(each.detach().requires_grad_() for each in tokens))
    outputs = rule(tokens)
    weights = torch.randn(outputs.shape, generator=torch.Generator().manual_seed(1)).to(outputs)
    return [each.cpu().double() for each in (outputs, *torch.autograd.grad(outputs, tokens, weights))]


def in_type(tokens, dtype):
    return Tokens(*(each.to(dtype) for each in tokens[:3]), *tokens[3:])


@pytest.mark.parametrize(("length", "group"), [(1, 1), (37, 2), (64, 1), (300, 2)])
def test_chunks_give_the_rules_outputs_and_gradients(length, group):
    tokens = Tokens(*(each.double() for each in random_tokens(length, group)))
    expected = with_gradients(token_by_token, tokens)
    torch.testing.assert_close(with_gradients(delta_rule, tokens), expected, atol=1e-11, rtol=0)
    by_autograd = with_gradients(lambda tokens: chunks.run_in_chunks(tokens)[0], tokens)  # as in an export
    torch.testing.assert_close(by_autograd, expected, atol=1e-11, rtol=0)


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-6), (torch.bfloat16, 0.015)], ids=str)
def test_rounding_does_not_build_up_along_a_text(dtype, error):
    tokens = in_type(random_tokens(600, key_size=16), dtype)
    exact = with_gradients(token_by_token, Tokens(*(each.double() for each in tokens)))
    for rounded, expected in zip(with_gradients(delta_rule, tokens), exact, strict=True):
        assert (rounded - expected).norm() < error * expected.norm()


def random_model(**changes):
    torch.manual_seed(0)
    model = Transformer(settings_of(**SIZES | changes).model)
    for name, parameter in model.named_parameters():
        parameter.detach().normal_(-4 if "a_log" in name else 1 if "attention.norm" in name else 0, 0.2)
    return model


@pytest.mark.parametrize("taps", [4, 1])
def test_a_packed_row_is_its_documents_run_alone(taps):
    model = random_model(linear_conv_kernel_dim=taps)
    lengths = [1, 2, 61, 3, 200, 1, 30]  # some are shorter than the convolution, and one begins a chunk
    texts = [torch.randint(50, (1, length)) for length in lengths]
    documents = torch.cat([torch.full_like(text, number) for number, text in enumerate(texts)], dim=1)
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    packed = model(torch.cat(texts, dim=1), positions=positions, documents=documents)
    alone = torch.cat([model(text) for text in texts], dim=1)
    torch.testing.assert_close(packed, alone, atol=2e-5, rtol=0)
    gradients = [torch.autograd.grad(each.square().mean(), model.parameters()) for each in (packed, alone)]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)
    assert not torch.allclose(model(torch.cat(texts, dim=1))[:, -30:], alone[:, -30:], atol=1e-2)


@torch.no_grad()
@pytest.mark.parametrize("changes", [{}, {"num_layers": 2, "linear_conv_kernel_dim": 1}], ids=["hybrid", "only delta"])
def test_a_cache_carries_the_state_past_left_padding(changes):
    model = random_model(**changes).eval()
    tokens, paddings = torch.randint(50, (3, 90)), [0, 68, 5]
    positions = torch.arange(90) - torch.tensor(paddings)[:, None]
    documents, caches = (positions >= 0).long(), new_caches(model)
    for start, stop in [(0, 70), (70, 71), (71, 73), (73, 89), (89, 90)]:
        new = {"positions": positions[:, start:stop].clamp(min=0), "documents": documents[:, :stop]}
        logits = model(tokens[:, start:stop], caches=caches, **new)
        alone = [model(row[None, padding:stop])[:, -1:] for row, padding in zip(tokens, paddings, strict=True)]
        torch.testing.assert_close(logits, torch.cat(alone), atol=2e-5, rtol=0)


def test_the_mixer_runs_on_any_range_of_heads():
    mixer = random_model().blocks[0].attention.mixer
    assert isinstance(mixer, Mixer)
    inputs = torch.randn(2, 9, 3, 26), -torch.rand(2, 9, 3, 2), torch.rand(2, 9, 3, 2)
    some = mixer(*(each[:, :, 1:] for each in inputs), None, None, first_head=1)
    torch.testing.assert_close(some, mixer(*inputs, None, None)[:, :, 1:])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"block_lm": True}, "reads only forwards"),
        ({"value_residual": True}, "add --no-value-residual"),
        ({"attention_layer": "tests/models/own_layers.py:Any"}, "add --linear-attention-freq 1"),
        ({"linear_num_value_heads": 4}, "4 is not a multiple of the 3 key heads; try 6"),
        ({"model": "llama"}, "is for a gated delta net; add --linear-attention-freq 4"),
        ({"kv_channels": 12}, "of a head's 12 is 3; give another share"),
        ({"rotary_percent": 25}, "is a share, such as 0.25"),
        ({"rotary_percent": 0.5, "use_rotary_position_embeddings": False}, "is for rotary positions"),
        ({"qk_norm_across_heads": True, "apply_layernorm_1p": False}, "--attention-output-gate is not for"),
    ],
)
def test_what_cannot_apply_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        settings_of(**SIZES | changes)


def test_megatrons_flags_give_megatrons_sizes():
    flags = {"experimental_attention_variant": "gated_delta_net", "num_layers": 6, "linear_key_head_dim": 64}
    model = settings_of(linear_attention_freq=3, **flags).model
    assert (model.delta_layers, model.delta_sizes) == ([0, 1, 3, 4], (16, 32, 64, 128, 4))
    with pytest.raises(InputError, match="add --linear-attention-freq 4"):
        settings_of(**flags)
