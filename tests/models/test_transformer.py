from dataclasses import replace
from functools import partial
from itertools import islice

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from megatrain.models import loss, masks, strips
from megatrain.models.attention import KeyValueCache
from megatrain.models.compile import tune
from megatrain.models.generation import Sampler, generate
from megatrain.models.initial_weights import InitialWeights
from megatrain.models.transformer import Transformer, flops_per_token
from megatrain.utils import hardware
from tests.helpers import settings_of

SIZES = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "seq_length": 12, "vocab_size": 50}
TOKENS = torch.randint(50, (2, 12), generator=torch.Generator().manual_seed(0))


def build(family, **more):
    model = Transformer(settings_of(model=family, **SIZES | more).model).eval()
    torch.manual_seed(0)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return model


def test_gpt_is_transformers_gpt2():
    import transformers

    ours = build("gpt")
    theirs = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=50, n_positions=12, n_embd=32, n_layer=2, n_head=4)
    )
    # The two list their tensors in one order. GPT-2 stores a block's matrices transposed.
    for (name, target), source in zip(theirs.named_parameters(), ours.parameters(), strict=True):
        target.data.copy_(source.T if ".h." in name and source.dim() == 2 else source)
    torch.testing.assert_close(ours(TOKENS), theirs.eval()(TOKENS).logits, atol=1e-5, rtol=0)


def test_llama_is_transformers_llama():
    import transformers

    ours = build("llama", num_key_value_heads=2)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    theirs = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=50, num_key_value_heads=2, rms_norm_eps=1e-5, **sizes)
    )
    sources = [ours.embedding.tokens.weight]
    for block in ours.blocks:
        sources += [*block.attention.qkv.weight.split([32, 16, 16]), block.attention.out.weight]
        sources += [*block.feed_forward.up.weight.chunk(2), block.feed_forward.out.weight]
        sources += [block.attention_norm.weight, block.feed_forward_norm.weight]
    for target, source in zip(theirs.parameters(), [*sources, ours.norm.weight, ours.head.weight], strict=True):
        target.data.copy_(source)
    torch.testing.assert_close(ours(TOKENS), theirs.eval()(TOKENS).logits, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("preset", "vocabulary", "published"),
    [("gpt2", 50257, 124_439_808), ("llama2-7b", 32000, 6_738_415_616), ("llama3-70b", 128256, 70_553_706_496)],
)
def test_presets_have_the_published_sizes(preset, vocabulary, published):
    with torch.device("meta"):
        model = Transformer(settings_of(preset=preset, vocab_size=vocabulary).model)
    assert sum(parameter.numel() for parameter in model.parameters()) == published


def test_flops_are_megatrons_formula():
    settings = settings_of(preset="gpt2", vocab_size=50257).model
    assert flops_per_token(settings, 1024) == pytest.approx(
        72 * 12 * 768**2 * (1 + 1024 / (6 * 768) + 50257 / (12 * 12 * 768))
    )


@pytest.mark.parametrize("family", ["gpt", "llama"])
def test_a_packed_document_is_computed_as_if_alone(family):
    model, documents = build(family), torch.tensor([[0] * 5 + [1] * 7] * 2)
    together = model(TOKENS, positions=torch.tensor([[*range(5), *range(7)]] * 2), documents=documents)
    torch.testing.assert_close(together, torch.cat([model(TOKENS[:, :5]), model(TOKENS[:, 5:])], dim=1))


@pytest.mark.parametrize("family", ["gpt", "llama"])
@torch.no_grad()
def test_the_cache_gives_the_logits_of_a_whole_pass(family):
    model, caches = build(family, num_key_value_heads=2), [KeyValueCache(), KeyValueCache()]
    steps = [model(part, caches=caches) for part in TOKENS.split([5, 1, 3, 3], dim=1)]
    torch.testing.assert_close(torch.cat(steps, dim=1), model(TOKENS)[:, [4, 5, 8, 11]])


def test_generation_is_greedy_at_zero_and_goes_past_the_context():
    model, context = build("gpt"), [1, 2]
    for _ in range(11):
        context.append(int(model(torch.tensor([context]))[0, -1].argmax()))
    for sampler in [Sampler(0), Sampler(top_k=1), Sampler(top_p=1e-9)]:
        new = list(islice(generate(model, [1, 2], sampler, 0, 50), 40))
        assert (new[:11], len(new)) == (context[2:], 40)


def test_checkpointing_saves_less_and_changes_no_gradient_under_dropout():
    outcomes = []
    for checkpointed in (False, True):
        model, saved = build("gpt", hidden_dropout=0.2).train(), []
        tune(model, compile=False, recomputation="full" if checkpointed else "none")
        with torch.autograd.graph.saved_tensors_hooks(lambda x, saved=saved: saved.append(x.numel()) or x, lambda x: x):
            total = model(TOKENS, TOKENS)
        outcomes.append((sum(saved), torch.autograd.grad(total, list(model.parameters()))))
    assert outcomes[1][0] < outcomes[0][0] / 4
    torch.testing.assert_close(outcomes[1][1], outcomes[0][1])


@given(st.integers(1, 600), st.sampled_from([1, 2, 4]))
def test_attention_in_strips_is_causal_attention(length, key_heads):
    torch.manual_seed(0)
    inputs = [torch.randn(2, heads, length, 4, requires_grad=True) for heads in (4, key_heads, key_heads)]
    ours = strips.attend_in_chunks(*inputs)
    theirs = F.scaled_dot_product_attention(*inputs, is_causal=True, enable_gqa=True)
    torch.testing.assert_close(ours, theirs)
    gradients = [torch.autograd.grad(each, inputs, theirs.detach()) for each in (ours, theirs)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("recomputation", ["none", "full"])
@pytest.mark.slow
def test_compiled_strips_in_bf16_stay_near_fp32(monkeypatch, recomputation):
    monkeypatch.setattr(hardware, "has_slow_bf16_attention", lambda: True)
    tokens, outcomes = TOKENS.repeat(1, 22), []
    for tuned in (False, True):
        model = build("llama", seq_length=264, num_layers=1, num_key_value_heads=2).train()
        if tuned:
            torch.compiler.reset()
            tune(model.bfloat16(), compile=True, recomputation=recomputation)
            monkeypatch.delattr("megatrain.models.attention.attend_densely")  # the other way
        gradients = torch.autograd.grad(model(tokens, tokens), list(model.parameters()))
        outcomes.append(torch.cat([gradient.flatten() for gradient in gradients]))
    assert (outcomes[1] - outcomes[0]).norm() < 0.05 * outcomes[0].norm()


def test_a_mixture_of_experts_is_inside_its_compiled_block(monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    model, traced = build("llama", num_experts=4, topk=2, num_layers=1).train(), []
    expected, block = model(TOKENS, TOKENS), model.blocks[0]
    for module in (block.attention, block.feed_forward.router):
        module.register_forward_hook(lambda *_: traced.append(torch.compiler.is_compiling()))
    torch.compiler.reset()
    tune(model, compile=True)
    torch.testing.assert_close(model(TOKENS, TOKENS), expected)
    assert traced == [True, True]


@given(st.integers(0, 150_000), st.integers(1, 70_000))
def test_initial_weights_do_not_depend_on_how_they_are_cut(start, length):
    source, name = InitialWeights(settings_of().model, seed=1), "weights/head.weight"
    assert torch.equal(source.read(name, start, start + length), source.read(name, 0, 220_000)[start : start + length])


def test_initial_weights_have_megatrons_spread():
    source = InitialWeights(replace(settings_of().model, num_layers=8), seed=1)
    spreads = [source.read(f"weights/blocks.0.attention.{part}.weight", 0, 10**5).std() for part in ("qkv", "out")]
    assert spreads == pytest.approx([0.02, 0.005], rel=0.02)


def loss_inputs(dtype=torch.float32, device="cpu"):
    torch.manual_seed(0)
    hidden, weight = (torch.randn(*shape).to(device, dtype).requires_grad_() for shape in [(23, 8), (50, 8)])
    return hidden, weight, torch.randint(50, (23,)).index_fill(0, torch.tensor([0, 7, 22]), -100).to(device)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("announced", [1, 0.25, 3])
def test_the_chunked_loss_is_torchs_and_holds_only_a_chunk(monkeypatch, announced, device):
    monkeypatch.setitem(loss.LOGITS_IN_A_CHUNK, device, 250)
    (hidden, weight, labels), sizes = loss_inputs(device=device), []

    def kernel(logits, *others):
        sizes.append(logits.untyped_storage().nbytes() // 4)
        return loss.exponentiate(logits, *others)

    with loss.expecting_gradient(announced):
        ours = loss.chunked_cross_entropy(hidden, loss.OutputLayer(weight, kernel), labels)
    theirs = F.cross_entropy(hidden @ weight.T, labels, reduction="sum")
    assert sizes == [5 * (64 if device == "cuda" else 50)] * 5  # a GPU pads the vocabulary
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(0.25 * total, [hidden, weight]) for total in (ours, theirs)))
    with torch.no_grad():
        torch.testing.assert_close(loss.chunked_cross_entropy(hidden, loss.OutputLayer(weight), labels), theirs)


def test_fp16_keeps_small_gradients_because_the_scale_is_applied_first():
    hidden = torch.ones(1, 1, dtype=torch.float16)
    weight = torch.tensor([[10.0], [-10.0]], dtype=torch.float16, requires_grad=True)
    with loss.expecting_gradient(2.0**15):
        total = loss.chunked_cross_entropy(hidden, loss.OutputLayer(weight), torch.tensor([0]))
    (gradient,) = torch.autograd.grad(total * 2.0**15, weight)
    assert gradient[1].item() / 2**15 == pytest.approx(torch.tensor(-20.0).exp().item(), rel=0.01)


@pytest.mark.parametrize("alignment", [1, 64])
@pytest.mark.parametrize("z_loss", [0, 0.01])
def test_padding_changes_nothing_and_the_z_loss_only_the_gradient(monkeypatch, alignment, z_loss):
    monkeypatch.setattr(loss, "alignment_of", lambda weight: alignment)
    hidden, weight, labels = loss_inputs()
    ours, logits = (
        loss.chunked_cross_entropy(hidden, loss.OutputLayer(weight, z_loss=z_loss), labels),
        hidden @ weight.T,
    )
    plain = F.cross_entropy(logits, labels, reduction="sum")
    theirs = plain + z_loss * logits.logsumexp(1)[labels >= 0].square().sum()
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad(total, [hidden, weight]) for total in (ours, theirs)))


def test_qk_norm_hides_the_size_of_queries_and_keys():
    model = build("gpt", qk_layernorm=True, layernorm_epsilon=1e-12)
    before, projection = model(TOKENS), model.blocks[0].attention.qkv
    for tensor in (projection.weight, projection.bias):
        tensor.data[: 2 * model.settings.hidden_size] *= 30
    torch.testing.assert_close(model(TOKENS), before, atol=1e-4, rtol=0)


def test_the_squared_relu_is_what_it_says():
    layer = build("gpt", squared_relu=True).blocks[0].feed_forward
    x = torch.randn(3, layer.up.in_features)
    torch.testing.assert_close(layer(x), layer.out(layer.up(x).clamp(min=0) ** 2))


def test_zero_init_zeroes_only_the_projections():
    source = InitialWeights(settings_of(zero_init_projections=True).model, seed=1)
    parts = ["attention.qkv", "attention.out", "feed_forward.up", "feed_forward.out"]
    assert [bool(source.read(f"weights/blocks.0.{part}.weight", 0, 9).any()) for part in parts] == [True, False] * 2


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(("family", "window"), [("llama", None), ("llama", 3), ("glm", None)])
def test_flex_attentions_mask_is_the_dense_one(family, window):
    model = build(family, window_size=window).train()
    places = torch.arange(TOKENS.shape[1]).expand_as(TOKENS)
    layout = {"documents": places // torch.arange(3, 3 + len(TOKENS))[:, None]}
    layout |= {"spans": (places - 4).clamp(min=0)} if family == "glm" else {}
    with torch.no_grad():  # it has no backward pass on a CPU
        dense = model(TOKENS, **layout)
        model.training_mask = masks.by_blocks
        torch.testing.assert_close(model(TOKENS, **layout), dense, atol=1e-4, rtol=0)


@pytest.mark.parametrize("size", [5, 300])
def test_the_loss_is_right_however_unlikely_the_label(size):
    hidden, weight, labels = loss_inputs()
    ours = loss.chunked_cross_entropy(hidden * size, loss.OutputLayer(weight), labels)
    theirs = F.cross_entropy(hidden * size @ weight.T, labels, reduction="sum")
    torch.testing.assert_close(ours, theirs)
    gradients = (torch.autograd.grad(total / size, [hidden, weight]) for total in (ours, theirs))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_a_value_residual_averages_each_blocks_values_with_the_firsts():
    model = build("llama", value_residual=True, num_layers=3, num_key_value_heads=2)
    own, used = [], []
    for block in model.blocks:
        block.attention.qkv.register_forward_hook(lambda layer, inputs, output: own.append(output[..., -16:]))
        block.core.register_forward_pre_hook(lambda core, x: used.append(x[2].transpose(1, 2).flatten(2)))
    whole = model(TOKENS)
    torch.testing.assert_close(used, [own[0] / 2, (own[1] + own[0]) / 2, (own[2] + own[0]) / 2])
    caches = [KeyValueCache() for _ in model.blocks]
    model(TOKENS[:, :-1], caches=caches)
    torch.testing.assert_close(model(TOKENS[:, -1:], caches=caches), whole[:, -1:], atol=1e-4, rtol=0)
