"""Qwen3-Next and Qwen3.5, beyond what `test_families.py` holds every family to."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file

import megatrain
from megatrain.convert.families.contract import divided
from megatrain.convert.families.registry import parts_of, targets_for
from megatrain.convert.importing import open_hugging_face
from megatrain.models.transformer import Transformer
from tests.convert.families import HYBRIDS, VOCABULARY, config_of, random_model
from tests.convert.test_adapters import assert_peft_agrees, trained
from tests.convert.test_huggingface import TOKENS, exported
from tests.helpers import command, train

ROWS = torch.randint(VOCABULARY, (2, 301), generator=torch.Generator().manual_seed(0))  # over chunks and segments


def logits_and_gradients(model):
    """Return those of either kind of model. Those of the experts are stacked, as `transformers` holds them."""
    output = model(ROWS[:, :-1])
    logits = getattr(output, "logits", output)
    F.cross_entropy(logits.flatten(0, 1), ROWS[:, 1:].flatten()).backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    if not isinstance(model, Transformer):
        return logits, gradients
    family, theirs = next(targets_for(model.settings)).family, {}
    for name, gradient in gradients.items():
        block, _, own = name.removeprefix("blocks.").partition(".feed_forward.experts.")
        if own:
            stack = f"model.layers.{block}.mlp.experts.{'gate_up' if '.up.' in own else 'down'}_proj"
            theirs[stack] = torch.cat([theirs[stack], gradient[None]]) if stack in theirs else gradient[None]
        else:
            theirs |= {part.name: rows for part, rows in divided(gradient, parts_of(family, name, model.settings))}
    return logits, theirs


@pytest.mark.parametrize("kind", HYBRIDS)
def test_logits_and_gradients_match_going_in_and_coming_out(kind, tmp_path):
    original = random_model(config_of(kind, max_position_embeddings=512))
    original.save_pretrained(tmp_path / "in")
    ours = logits_and_gradients(megatrain.load_model(tmp_path / "in"))
    again = exported(tmp_path / "in", tmp_path / "out")
    again.set_experts_implementation("eager")
    assert type(again) is type(original)
    for model in (original, again):
        logits, gradients = logits_and_gradients(model)
        torch.testing.assert_close(ours, (logits, gradients), atol=1e-4, rtol=0)
        errors = {name: (ours[1][name] - each).norm() / each.norm() for name, each in gradients.items()}
        assert max(errors.values()) < 1e-4, errors  # since a small tensor's whole gradient may be under 1e-4


def saved_with_vision(kind, folder):
    """Save a model as Qwen3.5 is published: with a part that sees, and a head for further tokens."""
    text = config_of(f"{kind}_text")
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": text.hidden_size}
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=vision, tie_word_embeddings=True)
    model = transformers.AutoModelForImageTextToText.from_config(config, experts_implementation="eager").eval()
    model.model.language_model.load_state_dict(random_model(text).model.state_dict())
    model.save_pretrained(folder)
    further = {"mtp.layers.0.input_layernorm.weight": torch.ones(3), "mtp.fc.weight": torch.ones(2, 2)}
    save_file(load_file(folder / "model.safetensors") | further, folder / "model.safetensors")
    return model


@pytest.mark.parametrize("kind", ["qwen3_5", pytest.param("qwen3_5_moe", marks=pytest.mark.slow)])
def test_a_model_that_also_sees_gives_its_language_model(kind, tmp_path):
    expected = saved_with_vision(kind, tmp_path / "in")(TOKENS).logits
    model = megatrain.load_model(tmp_path / "in")
    assert isinstance(model, Transformer)
    torch.testing.assert_close(model(TOKENS), expected, atol=1e-4, rtol=0)
    assert open_hugging_face(str(tmp_path / "in"), "--load").describe().endswith("without model.visual.*, mtp.*")
    again = exported(tmp_path / "in", tmp_path / "out")
    again.set_experts_implementation("eager")
    assert again.config.model_type == f"{kind}_text"
    torch.testing.assert_close(again(TOKENS).logits, expected, atol=1e-4, rtol=0)

    (tmp_path / "in" / "model.safetensors").unlink()
    planned = command("plan", load_pretrained=tmp_path / "in", seq_length=16)
    assert planned["parameters"] == sum(each.numel() for each in model.parameters())


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning:peft")
@pytest.mark.parametrize("kind", ["qwen3_next", "qwen3_5_text", "qwen3_5"])
def test_peft_loads_an_adapter_and_so_does_megatrain(kind, corpus, tmp_path):
    if kind in HYBRIDS:
        random_model(config_of(kind)).save_pretrained(tmp_path / "base")
    else:
        saved_with_vision(kind, tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base", experts_implementation="eager")
    trained(tmp_path / "base", tmp_path / "run", corpus, seq_length=8, tokenizer="byte", lora_targets="*.attention.*")
    folder = assert_peft_agrees(tmp_path / "run", base)
    torch.testing.assert_close(*(megatrain.load_model(each)(TOKENS) for each in (folder, tmp_path / "run")))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "kind"),
    [
        ({"model": "qwen3-next"}, "qwen3_next"),
        ({"model": "qwen3-next", "num_experts": 4, "topk": 2}, "qwen3_next"),
        ({"model": "qwen3.5", "full_attention_layers": [0]}, "qwen3_5_text"),
        ({"model": "qwen3.5", "num_experts": 4, "topk": 2}, "qwen3_next"),  # its own class would take Qwen's tokenizer
        ({"model": "qwen3.5", "num_experts": 4, "topk": 2, "expert_interval": 2}, "qwen3_next"),
        ({"model": "qwen3-next", "num_layers": 2}, "megatrain"),
        ({"model": "gpt", "linear_attention_freq": 2}, "megatrain"),
    ],
)
def test_a_new_model_exports_and_writes_the_same_text(flags, kind, corpus, tmp_path):
    sizes = {"num_layers": 4, "kv_channels": 8, "train_iters": 20, "seq_length": 32}
    train(corpus, save=tmp_path / "run", **sizes | flags)
    model = exported(tmp_path / "run", tmp_path / "out")
    model.set_experts_implementation("eager")
    assert model.config.model_type == kind
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out", trust_remote_code=True)
    prompt = tokenizer("a cat", return_tensors="pt")
    expected = megatrain.load_model(tmp_path / "run")(prompt["input_ids"])
    torch.testing.assert_close(model(**prompt).logits, expected, atol=1e-4, rtol=0)
    written = model.generate(**prompt, max_new_tokens=12, do_sample=False)
    ours = command("generate", load=tmp_path / "run", prompt="a cat", max_new_tokens=12, temperature=0)
    assert ours["text"] == tokenizer.decode(written[0], skip_special_tokens=True)
    beams = (model.generate(**prompt, max_new_tokens=6, num_beams=3, use_cache=caches) for caches in (True, False))
    assert torch.equal(*beams)
