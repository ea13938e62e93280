"""A model that no class of `transformers` can express is exported with a modelling file."""

import ast
import json
import subprocess
import sys
from importlib import import_module

import pytest
import torch
import transformers
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import megatrain
from megatrain import InputError
from megatrain.config.model import ModelSettings
from megatrain.convert.families.own.family import Own
from megatrain.convert.families.own.sources import exported_sources
from megatrain.models.transformer import Transformer
from tests.convert.test_exactness import edit_config
from tests.convert.test_huggingface import TOKENS, exported
from tests.helpers import command, evaluate, finetune, settings_of, train

_EXPERTS = {"num_experts": 6, "topk": 2, "moe_ffn_hidden_size": 5}
_GROUPS = {"moe_router_num_groups": 3, "moe_router_group_topk": 2, "moe_router_score_function": "sigmoid"}
_SHARED = {"moe_shared_expert_intermediate_size": 3, "moe_shared_expert_gate": True, "moe_norm_topk_prob": False}
_RMS = {"normalization": "rmsnorm"}
_ROTARY = {"use_rotary_position_embeddings": True}
_LATENT = _ROTARY | {"multi_latent_attention": True, "qk_head_dim": 3, "qk_pos_emb_head_dim": 4, "v_head_dim": 9}
PARTS = [
    [
        {"num_key_value_heads": 2, "value_residual": True},
        {"qk_layernorm": True, "softmax_scale": 0.3},
        _RMS | {"qk_norm_across_heads": True, "num_key_value_heads": 1},
        _RMS | {"qk_layernorm": True, "apply_layernorm_1p": True},
        _ROTARY | {"attention_output_gate": True, "rotary_percent": 0.5},
        {"linear_attention_freq": 2, "linear_num_value_heads": 8, "linear_key_head_dim": 6, "layernorm_epsilon": 1e-3},
        _LATENT,
        _LATENT | {"q_lora_rank": 5, "rotary_interleaved": True},
    ],
    [{}, _ROTARY, _ROTARY | {"rope_scaling_type": "yarn", "rope_scaling_factor": 4, "rope_original_context": 8}],
    [{}, {"block_lm": True}, {"window_size": 4, "full_attention_layers": [1], "window_rope_theta": 30}],
    [{}, {"swiglu": True}, {"geglu": True}, {"squared_relu": True}],
    [{}, {"norm_position": "after"}, {"norm_position": "both", "scale_embeddings": True}],
    [{}, {"disable_bias_linear": True, "untie_embeddings_and_output_weights": True}],
    [
        {},
        _EXPERTS,
        _EXPERTS | _SHARED | {"expert_interval": 2},
        _EXPERTS | _GROUPS | {"moe_router_enable_expert_bias": True},
    ],
]


@pytest.fixture(scope="module")
def modelling(tmp_path_factory):
    """The modelling file, imported from among the files of an export."""
    folder = tmp_path_factory.mktemp("code") / "exported_code"
    folder.mkdir()
    for name, text in exported_sources(ModelSettings()).items():
        (folder / name).write_text(text)
    with pytest.MonkeyPatch.context() as changes:
        changes.syspath_prepend(folder.parent)
        return import_module("exported_code.modeling_megatrain")


def test_the_exported_files_need_only_torch_transformers_and_each_other():
    sources = exported_sources(ModelSettings())
    nodes = [node for text in sources.values() for node in ast.walk(ast.parse(text))]
    froms = [node for node in nodes if isinstance(node, ast.ImportFrom)]
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in froms if not node.level]
    assert {module.partition(".")[0] for module in modules} - sys.stdlib_module_names == {"torch", "transformers"}
    assert {f"{node.module}.py" for node in froms if node.level} == sources.keys() - {"modeling_megatrain.py"}
    assert "torch.library" not in "".join(sources.values())


@settings(max_examples=40)
@given(st.tuples(*map(st.sampled_from, PARTS)))
def test_the_modelling_file_is_the_built_in_model(modelling, parts):
    flags = {name: value for part in parts for name, value in part.items()}
    assume(not ("block_lm" in flags and "linear_attention_freq" in flags))
    model = settings_of(num_layers=2, hidden_size=16, vocab_size=14, seq_length=32, **flags).model
    torch.manual_seed(0)
    ours = Transformer(model).eval()
    for tensor in ours.state_dict().values():
        tensor.normal_(std=0.4)
    config = json.loads(json.dumps(Own().write_config(model)))
    theirs = modelling.MegatrainForCausalLM(modelling.MegatrainConfig(**config, tie_word_embeddings=False)).eval()
    theirs.load_state_dict(
        {f"{'lm_' if 'head' in name else 'model.'}{name}": x for name, x in ours.state_dict().items()}
    )

    spans = {"spans": (torch.arange(15) - 9).clamp(min=0).expand(2, -1)} if model.block_lm else {}
    expected = ours(TOKENS, **spans)
    torch.testing.assert_close(theirs(TOKENS, **spans).logits, expected, atol=1e-4, rtol=0)

    padded, is_text = torch.nn.functional.pad(TOKENS, (2, 0)), (torch.arange(17) >= 2).expand(2, -1)
    start, rest = (
        {name: torch.nn.functional.pad(x, (2, 0))[:, part] for name, x in spans.items()}
        for part in (slice(14), slice(14, 17))
    )
    cache = theirs(padded[:, :14], is_text[:, :14], use_cache=True, **start).cache
    torch.testing.assert_close(
        theirs(padded[:, 14:], is_text, cache=cache, **rest).logits, expected[:, 12:], atol=1e-4, rtol=0
    )


def test_an_export_generates_and_comes_back_without_running_its_file(corpus, tmp_path):
    train(corpus, save=tmp_path / "run", train_iters=3, value_residual=True)
    model = exported(tmp_path / "run", tmp_path / "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out", trust_remote_code=True)
    written = model.generate(**tokenizer("a cat", return_tensors="pt"), max_new_tokens=6, do_sample=False)
    (tmp_path / "out" / "modeling_megatrain.py").write_text("raise SystemExit")
    for source in ("run", "out"):
        ours = command("generate", load=tmp_path / source, prompt="a cat", max_new_tokens=6, temperature=0)
        assert ours["text"] == tokenizer.decode(written[0], skip_special_tokens=True)
        torch.testing.assert_close(megatrain.load_model(tmp_path / source)(TOKENS), model(TOKENS).logits)
    edit_config(tmp_path / "out", format_version=99)
    with pytest.raises(InputError, match="format_version 99"):
        megatrain.load_model(tmp_path / "out")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["glm", "qwen3", "gemma3", "olmo2", "deepseek"])
def test_an_exported_classifier_predicts_the_same(kind, files, tmp_path):
    sizes = {"model": kind, "num_layers": 2, "hidden_size": 16, "tokenizer": "byte"}
    finetune(task="classify", lr=1e-3, save=tmp_path / "run", **sizes, **files)
    evaluate(load=tmp_path / "run", data=files["test_data"], predictions=tmp_path / "ours.jsonl")
    command("export", load=tmp_path / "run", output=tmp_path / "out")
    texts = [line.split("\t")[0].strip() for line in files["test_data"].read_text().splitlines()[1:]]
    classify = transformers.pipeline("text-classification", tmp_path / "out", trust_remote_code=True, batch_size=4)
    ours = [json.loads(line)["probability"] for line in (tmp_path / "ours.jsonl").read_text().splitlines()]
    assert [row["score"] for row in classify(texts)] == pytest.approx(ours, abs=1e-4)


_WITHOUT_MEGATRAIN = """
import sys, torch, transformers
sys.modules["megatrain"] = None
model = transformers.AutoModelForCausalLM.from_pretrained("out", trust_remote_code=True)
torch.save(model(torch.load("tokens.pt")).logits, "logits.pt")
"""


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["modern-30m", "shakespeare-char", "glm-tiny"])
def test_a_preset_gives_the_same_logits_without_megatrain(preset, corpus, tmp_path):
    run = {"tokenizer": "char", "train_iters": 3, "global_batch_size": 2, "split": "1", "precision": "fp32"}
    megatrain.pretrain(preset=preset, data_path=corpus, save=tmp_path / "run", **run)
    command("export", load=tmp_path / "run", output=tmp_path / "out")
    torch.save(TOKENS, tmp_path / "tokens.pt")
    subprocess.run([sys.executable, "-c", _WITHOUT_MEGATRAIN], cwd=tmp_path, check=True)
    expected = megatrain.load_model(tmp_path / "run")(TOKENS)
    torch.testing.assert_close(torch.load(tmp_path / "logits.pt"), expected, atol=1e-4, rtol=0)
