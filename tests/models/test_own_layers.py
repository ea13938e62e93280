"""A layer of the user's in each block of the built-in model."""

import json
import re
import shutil
import subprocess
import sys

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import megatrain
from megatrain import InputError
from megatrain.commands.main import main
from megatrain.contracts import WEIGHTS, tensors_of
from megatrain.convert.families.own.sources import exported_sources
from megatrain.models.generation import Completion
from megatrain.models.initial_weights import InitialWeights
from megatrain.models.own_layers import obstacle_of_layers
from megatrain.models.transformer import Transformer, flops_per_token
from tests.comparing import assert_close
from tests.helpers import ROOT, command, evaluate, finetune, flags, records, settings_of, train
from tests.models import own_layers
from tests.parallel.layouts import CONTEXT, LLAMA, PIPELINE, TENSOR, numbers

TOKENS = torch.randint(14, (2, 12), generator=torch.Generator().manual_seed(0))
SIZES = {"model": "llama", "num_layers": 2, "hidden_size": 16, "vocab_size": 14, "seq_length": 32}
EXAMPLE = re.search(r"```python\n(.*?)```", (ROOT / "docs/own-layers.md").read_text(), re.DOTALL)[1]


def named(feed_forward=None, attention=None, file=own_layers.__file__):
    layers = {"feed_forward_layer": feed_forward, "attention_layer": attention}
    return {flag: f"{file}:{name}" for flag, name in layers.items() if name}


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    """The flags of the docs' example."""
    (file := tmp_path_factory.mktemp("example") / "layers.py").write_text(EXAMPLE)
    return named("StarReLU", "GatedAttention", file)


@pytest.fixture(params=["example", "plain torch"])
def layers(request, example):
    return example if request.param == "example" else named("Convolved", "ByHand")


def initialised(seed=1, **keywords):
    settings = settings_of(**SIZES | keywords).model
    model, initial = Transformer(settings).eval(), InitialWeights(settings, seed)
    for name, tensor in tensors_of(model).items():
        tensor.detach().copy_(initial.read(WEIGHTS + name, 0, tensor.numel()).view(tensor.shape))
    return model


def test_the_example_is_short():
    assert len(EXAMPLE.splitlines()) < 30


@pytest.mark.parametrize("kind", [{"model": "gemma3"}, {"model": "gpt", "value_residual": True}])
def test_our_own_layers_given_as_the_users_make_the_same_model(kind):
    ours = initialised(**kind)
    theirs = initialised(
        feed_forward_layer=own_layers.SameFeedForward, attention_layer=own_layers.SameAttention, **kind
    )
    assert torch.equal(theirs(TOKENS), ours(TOKENS))
    assert flops_per_token(theirs.settings, 1000) == flops_per_token(ours.settings, 1000)


def test_a_layer_starts_with_the_values_that_its_code_gives_it():
    first, second = (block.feed_forward for block in initialised(**named("Plain")).blocks)
    again, other = (initialised(seed, **named("Plain")).blocks[0].feed_forward for seed in (1, 2))
    assert (first.gain, set(first.up.bias.tolist()), set(first.norm.weight.tolist())) == (0.5, {0.25}, {1})
    assert first.is_kept.tolist()[:4] == [False, True, True, False]
    assert 0.2 < first.up.weight.abs().max() <= 16**-0.5  # torch's rule
    for name in ["up.weight", "features"]:
        same = [torch.equal(first.state_dict()[name], each.state_dict()[name]) for each in (again, second, other)]
        assert same == [True, False, False]
    assert initialised(**named("Dropping")).blocks[0].feed_forward.up.weight.std().item() == pytest.approx(
        0.2, rel=0.15
    )


@torch.no_grad()
def test_generation_after_left_padding_is_that_of_whole_passes(layers):
    model = initialised(init_method_std=0.3, **layers)
    is_text = (torch.arange(12) >= torch.tensor([[0], [5]])).long()
    prompts = {"tokens": TOKENS, "positions": (is_text.cumsum(1) - 1).clamp(min=0), "documents": is_text}
    seen = []
    model.register_forward_hook(lambda _, inputs, logits: seen.append(logits[:, -1]))
    written = Completion(4, [], 14, bool)(model, prompts)
    stepwise = torch.stack(seen, dim=1)
    for row, start in enumerate([0, 5]):
        whole = model(torch.cat([TOKENS[row, start:], written[row, :-1]])[None])
        torch.testing.assert_close(stepwise[row], whole[0, -4:], atol=1e-4, rtol=0)


def test_packed_documents_are_kept_apart_or_refused():
    layout = {"documents": (torch.arange(12) // 7).expand(2, -1), "positions": (torch.arange(12) % 7).expand(2, -1)}
    model = initialised(window_size=4, **named("Plain", "ByHand"))
    torch.testing.assert_close(model(TOKENS, **layout)[:, 7:], model(TOKENS[:, 7:]))
    with pytest.raises(InputError, match="Convolved mixes the positions of different documents"):
        initialised(**named("Convolved"))(TOKENS, **layout)


def test_the_flops_are_those_of_a_pass_at_another_length():
    model = initialised(**named("Convolved", "ByHand"))
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 100, dtype=torch.long))
    assert flops_per_token(model.settings, 100) == 3 * counter.get_total_flops() / 100


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        (named("Peeking"), "Peeking lets a token see later ones"),
        (named("AcrossSamples"), "mixes the samples of a batch"),
        (named("AlwaysDropping"), "another output each time"),
        (named("InAList"), "holds more in a plain list"),
        (named("Counting"), "changes its buffer features"),
        (named("Narrow"), r"returns shape \[1, 24, 128\]"),
        (named(attention="Plain"), r"Plain failed on a few tokens \(TypeError.*forward\(x, context\)"),
        (named(attention="ByHand") | {"value_residual": True}, "add --no-value-residual"),
        (named("Plain") | {"num_experts": 2}, "use --num-experts 1"),
        ({"feed_forward_layer": torch.nn.Linear(2, 2)}, "must be FILE.py:NAME or a class"),
    ],
)
def test_a_layer_that_cannot_be_right_is_refused(keywords, words):
    with pytest.raises(InputError, match=words):
        initialised(**keywords)


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        (named("Plain") | TENSOR, "can't divide out.weight of --feed-forward-layer .*:Plain"),
        (named("Rescaled") | TENSOR, "can't divide up.weight"),
        (named("Convolved") | CONTEXT, "Convolved only some of the positions"),
        (named(attention="ByHand") | CONTEXT, "ByHand only some of the positions"),
        (named("ByPosition") | CONTEXT, "ByPosition only some of the positions"),
        (named("ByPosition") | {"reset_attention_mask": True}, "can't keep apart the texts"),
        (named("Routing") | {"zero_stage": 2}, "uses other parameters for other inputs"),
        (named("InPlace") | {"recompute_granularity": "selective"}, "InPlace changes a product in place"),
    ],
)
def test_settings_that_a_layer_cannot_follow_are_refused(keywords, words):
    assert re.search(words, obstacle_of_layers(settings_of(2, **SIZES, **keywords)))


@pytest.mark.parametrize("line", ["from megatrain import pretrain", "import megatrain.models.layers"])
def test_an_import_that_an_export_cannot_carry_is_refused(line, tmp_path):
    (tmp_path / "script.py").write_text(f"{line}\n{EXAMPLE}")
    with pytest.raises(InputError, match=r"script.py imports megatrain\.\w+"):
        exported_sources(settings_of(**SIZES, **named("StarReLU", file=tmp_path / "script.py")).model)


def test_the_code_that_a_run_names_is_run_only_if_it_is_named_again(corpus, tmp_path, capsys):
    (file := tmp_path / "layers.py").write_text(EXAMPLE)
    run, given = tmp_path / "run", named("StarReLU", file=file)
    train(corpus, save=run, train_iters=2, exit_interval=1, **given)
    moved = named("StarReLU", file=shutil.copy(file, tmp_path / "moved.py"))
    file.write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    new = flags(data_path=corpus, train_iters=1, split="1")
    for words in [
        ["pretrain", "--save", run],
        ["pretrain", "--load-pretrained", run, *new],
        ["pretrain", "--teacher", run, "--tokenizer", "char", "--seq-length", "15", *new],
        ["plan", "--load", run],
        ["generate", "--load", run],
        ["evaluate", "--load", run, "--data", corpus],
        ["export", "--load", run, "--output", tmp_path / "out"],
    ]:
        assert main(list(map(str, words))) == 2
        assert "--feed-forward-layer" in capsys.readouterr().err
    with pytest.raises(InputError, match="--feed-forward-layer"):
        megatrain.load_model(run)
    assert not (tmp_path / "ran").exists()

    with pytest.raises(InputError, match="StarReLU"):
        megatrain.load_model(run, feed_forward_layer=own_layers.SameFeedForward)
    command("generate", load=run, max_new_tokens=1, **moved)
    assert "has changed" not in capsys.readouterr().err
    (tmp_path / "moved.py").write_text(EXAMPLE.replace(".square()", ""))
    assert megatrain.pretrain(save=run, **moved).iteration == 2
    assert "moved.py has changed" in (run / "train.log").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        {"config": "zero3"},
        {"config": "zero1", **PIPELINE},
        TENSOR,
        CONTEXT,
        {"config": "zero2", "recompute_granularity": "selective"},
        {"compile": True, **TENSOR},
    ],
    ids=["zero3", "pipeline", "tensor", "sequence", "selective", "compiled"],
)
def test_the_example_has_one_curve_on_every_layout(example, corpus, pair, layout):
    run = LLAMA | example | {"lr_base_width": 12, "value_residual": True, "reset_attention_mask": True}
    assert_close(numbers(pair(train, corpus, **run, **layout)), numbers(train(corpus, **run)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("own", "layout"),
    [
        (named("Convolved", "ByHand"), {"config": "zero3", "recompute_granularity": "full"}),
        (named("Convolved", "ByHand"), {"config": "zero2"}),
        (named("Convolved", "ByHand"), PIPELINE),
        (named("Convolved", "ByHand") | {"bitwise": True}, {"config": "zero1"}),
        (named("Dropping") | {"optimizer": "muon"}, TENSOR),
    ],
    ids=["zero3", "zero2", "pipeline", "bitwise", "tensor"],
)
def test_other_layers_resume_on_another_layout(own, layout, corpus, pair, tmp_path):
    run = LLAMA | own
    first = pair(train, corpus, save=tmp_path, exit_interval=4, **run, **layout)
    rest = train(corpus, save=tmp_path, **run)
    assert_close(first.losses + rest.losses, train(corpus, **run).losses)


@pytest.mark.slow
@pytest.mark.parametrize("own", [named("Convolved", "ByHand"), named("ByPosition")])
def test_a_layer_with_tensors_in_fp32_trains_in_bf16(own, corpus):
    run = LLAMA | own | {"train_iters": 3}
    assert_close(train(corpus, **run | {"precision": "bf16"}).losses, train(corpus, **run).losses, 0.05)


def test_a_recurrent_layer_with_a_computed_weight_trains_and_takes_lora(corpus, tmp_path):
    run = LLAMA | named("Recurrent") | {"train_iters": 2}
    whole = train(corpus, save=tmp_path, **run)
    assert_close(train(corpus, **run | {"micro_batch_size": 1}).losses, whole.losses)
    assert train(corpus, load_pretrained=tmp_path, lora_rank=2, **run).losses[0] < whole.losses[0]


@pytest.mark.slow
def test_lora_finetunes_it_and_the_export_comes_back(layers, example, corpus, files, pair, tmp_path):
    train(corpus, save=tmp_path / "base", model="llama", tokenizer="byte", train_iters=2, seq_length=32, **layers)
    command("export", load=tmp_path / "base", output=tmp_path / "out", **layers)
    run = {"task": "classify", "lora_rank": 2, **files, **layers}
    expected = finetune(load_pretrained=tmp_path / "base", save=tmp_path / "run", **run)
    layout = TENSOR if layers is example else {"config": "zero3"}
    assert_close(pair(finetune, load_pretrained=tmp_path / "out", **run, **layout), expected)
    scores = evaluate(load=tmp_path / "run", data=files["valid_data"], micro_batch_size=1, **layers)
    assert scores["loss"] == pytest.approx(expected[-1], abs=1e-4)


_WITHOUT_MEGATRAIN = """
import sys, torch, transformers
sys.modules["megatrain"] = None
model = transformers.AutoModelForCausalLM.from_pretrained("out", trust_remote_code=True)
tokens = torch.load("tokens.pt")
padded = model(torch.nn.functional.pad(tokens, (2, 0)), (torch.arange(14) >= 2).expand(2, -1)).logits[:, 2:]
tokenizer = transformers.AutoTokenizer.from_pretrained("out", trust_remote_code=True)
written = model.generate(**tokenizer("a cat", return_tensors="pt"), max_new_tokens=6, do_sample=False)
torch.save([model(tokens).logits, padded, tokenizer.decode(written[0], skip_special_tokens=True)], "results.pt")
"""


@pytest.mark.slow
def test_the_export_gives_the_same_logits_and_text_without_megatrain(layers, example, corpus, tmp_path):
    if layers is not example:  # whose classes are then in a file beside the one that is named
        shutil.copy(own_layers.__file__, tmp_path / "parts.py")
        (tmp_path / "my-layers.py").write_text(
            "import os, parts\nfrom parts import ByHand\nConvolved = parts.Convolved"
        )
        layers = named("Convolved", "ByHand", tmp_path / "my-layers.py")
    train(corpus, save=tmp_path / "run", model="llama", train_iters=5, **layers)
    assert command("export", load=tmp_path / "run", output=tmp_path / "out", **layers)["architecture"].startswith(
        "Mega"
    )
    assert not any(str(tmp_path.parent) in path.read_text() for path in tmp_path.glob("out/*.[jp][sy]*"))
    torch.save(TOKENS, tmp_path / "tokens.pt")
    subprocess.run([sys.executable, "-c", _WITHOUT_MEGATRAIN], cwd=tmp_path, check=True)
    *logits, text = torch.load(tmp_path / "results.pt")
    expected = megatrain.load_model(tmp_path / "run", **layers)(TOKENS)
    print(f"largest gap: {(logits[0] - expected).abs().max():.1e}")
    torch.testing.assert_close(logits, [expected, expected], atol=1e-5, rtol=0)
    carried = json.loads((tmp_path / "out/config.json").read_text())["settings"]
    for source, given in [("run", layers), ("out", {flag: tmp_path / "out" / carried[flag] for flag in layers})]:
        ours = command("generate", load=tmp_path / source, prompt="a cat", max_new_tokens=6, temperature=0, **given)
        assert ours["text"] == text


@pytest.mark.slow
def test_the_plan_is_near_a_real_runs_peak(layers, corpus, tmp_path):
    sizes = {"model": "llama", "num_layers": 6, "hidden_size": 128, "ffn_hidden_size": 1024, "seq_length": 512}
    run = sizes | layers | {"data_path": corpus, "tokenizer": "char", "split": "1", "precision": "fp32"}
    run |= {"micro_batch_size": 12, "train_iters": 2, "log_interval": 1, "no-compile": True, "save": tmp_path}
    planned = command("plan", **run)
    # Through a go-between, since a process starts with the peak of the one that forked it.
    start = [sys.executable, "-c", "import subprocess, sys; subprocess.run(sys.argv[1:], check=True)", sys.executable]
    subprocess.run([*start, "-m", "megatrain", "pretrain", *flags(**run)], check=True, capture_output=True)
    measured = records(tmp_path, "memory")[-1]["max_allocated_mb"] * 2**20
    print(f"planned {planned['peak_memory_bytes'] / 2**20:.0f} MiB, measured {measured / 2**20:.0f} MiB")
    assert planned["memory_bytes"]["activations"] > 0.4 * measured
    assert planned["peak_memory_bytes"] == pytest.approx(measured, rel=0.15)
