"""Each family is the model of `transformers`: imported, trained under any layout, and exported."""

import dataclasses
import json
import tempfile
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import megatrain
from megatrain import InputError
from megatrain.checkpoint.stored_model import Reading
from megatrain.config.presets.published import PUBLISHED
from megatrain.convert import loading
from megatrain.convert.families.registry import targets_for
from megatrain.convert.importing import open_hugging_face
from megatrain.models.attention import KeyValueCache
from megatrain.models.transformer import Transformer
from tests.comparing import assert_close
from tests.convert.families import DENSE, MIXTURES, VOCABULARY, config_of, drawn_config, random_model
from tests.convert.test_exactness import assert_loads_as, edit_config
from tests.convert.test_huggingface import TOKENS, exported
from tests.helpers import command, finetune, record, settings_of
from tests.parallel.layouts import CONTEXT, EXPERT, PIPELINE, TENSOR, numbers

KINDS = DENSE + MIXTURES
ROWS = torch.randint(VOCABULARY, (4, 17), generator=torch.Generator().manual_seed(0))
# With this epsilon, Adam does not magnify the rounding of a gradient that is all but zero.
RUN = {"lr": 0.003, "lr_decay_style": "constant", "lr_warmup_iters": 0, "adam_eps": 1e-5, "weight_decay": 0}
RUN |= {"precision": "fp32", "global_batch_size": 4, "seq_length": 16, "train_iters": 5}


def saved(kind, folder, **changes):
    model = random_model(config_of(kind, **changes))
    model.save_pretrained(folder)
    return model


def check_import_and_export(kind, data):
    model = random_model(drawn_config(kind, data))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model.save_pretrained(folder / "in", save_original_format=data.draw(st.booleans()))
        assert isinstance(megatrain.load_model(folder / "in"), Transformer)
        assert_loads_as(folder / "in", model)
        again = exported(folder / "in", folder / "out")
        again.set_experts_implementation("eager")
    torch.testing.assert_close(again(TOKENS).logits, model(TOKENS).logits, atol=1e-4, rtol=0)
    has_experts = any("experts" in name for name in model.state_dict())
    assert again.config.model_type == kind or kind == "qwen2" or (kind in MIXTURES and not has_experts)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=3)
@given(st.data())
def test_logits_survive_import_and_export(kind, data):
    check_import_and_export(kind, data)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*KINDS, "qwen2"])
@settings(max_examples=40)
@given(st.data())
def test_logits_survive_import_and_export_for_many_configs(kind, data):
    check_import_and_export(kind, data)


@pytest.mark.parametrize("kind", ["gemma3_text", "deepseek_v3", "qwen3_next"])
def test_a_cache_gives_the_same_logits(kind, tmp_path):
    expected = saved(kind, tmp_path)(TOKENS).logits[:, -1:]
    model, caches = megatrain.load_model(tmp_path), [KeyValueCache() for _ in range(3)]
    for part in TOKENS.split([12, 2, 1], dim=1):
        logits = model(part, caches=caches)
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


def train_from(folder, config="zero0", **keywords):
    data = [{"tokens": row[:-1], "labels": row[1:]} for row in ROWS]
    return record(config, load_pretrained=folder, train_data=data, **RUN | keywords)


@pytest.mark.parametrize("kind", KINDS)
def test_finetuning_matches_a_plain_loop(kind, tmp_path):
    model = saved(kind, tmp_path / "in")
    optimizer = torch.optim.AdamW(model.parameters(), RUN["lr"], eps=RUN["adam_eps"], weight_decay=0)
    losses, norms = [], []
    for _ in range(5):
        loss = F.cross_entropy(model(ROWS[:, :-1]).logits.flatten(0, 1), ROWS[:, 1:].flatten())
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        optimizer.step()
        optimizer.zero_grad()
    assert_close(numbers(train_from(tmp_path / "in", save=tmp_path / "run")), losses + norms)
    assert_loads_as(tmp_path / "run", model)


LAYOUTS = {
    "zero3": (2, "zero3", {}),
    "tensor": (2, "zero0", TENSOR),
    "pipeline": (2, "zero1", PIPELINE),
    "sequence": (2, "zero2", CONTEXT),
    "expert": (2, "zero2", EXPERT),
    "expert-pipeline": (4, "zero1", EXPERT | PIPELINE),
}
_QUICK = {("olmo2", "tensor"), ("deepseek_v3", "expert")}


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        pytest.param(kind, layout, marks=[] if (kind, layout) in _QUICK else [pytest.mark.slow])
        for kind in KINDS
        for layout in LAYOUTS
        if kind in MIXTURES or "expert" not in layout
    ],
)
def test_each_layout_has_one_ranks_curve_and_resumes_on_another(kind, layout, on, tmp_path):
    saved(kind, tmp_path / "in")
    run = {"micro_batch_size": 1}
    if kind in MIXTURES:
        run |= {"moe_router_bias_update_rate": 0.05} if kind == "deepseek_v3" else {"moe_loss_coeff": 0.1}
    ranks, config, split = LAYOUTS[layout]
    whole = train_from(tmp_path / "in", **run)
    first = on(ranks)(train_from, tmp_path / "in", config, save=tmp_path / "run", exit_interval=3, **run | split)
    rest = train_from(tmp_path / "in", "zero2", save=tmp_path / "run", **run | {"micro_batch_size": 4})
    assert_close(first.losses + rest.losses + first.norms + rest.norms, numbers(whole))


def _other_values(value):
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int | float):
        return [value * 2 or type(value)(1), type(value)(0)]
    return ["relu"] if isinstance(value, str) else [2, 2.0, True] if value is None else []


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_no_field_of_a_config_is_ignored(kind, tmp_path):
    """Each field in turn gets other values. The model is then the same, or is taken as it is, with the reason."""
    usual = config_of(kind)
    tried = 0
    for field in (field for field in dataclasses.fields(usual) if field.name != "is_encoder_decoder"):
        for number, value in enumerate(_other_values(getattr(usual, field.name, None))):
            folder = tmp_path / f"{field.name}{number}"
            try:
                model = saved(kind, folder, **{field.name: value})
                assert model(TOKENS).logits.isfinite().all() and all(map(torch.numel, model.parameters()))
            except Exception:  # transformers has no such model
                continue
            tried += 1
            stored = open_hugging_face(str(folder), "--load")
            if not stored.is_unconverted:
                assert_loads_as(folder, model)
            else:
                assert f"since the built-in model has no {field.name}" in stored.describe()
    assert tried > 15


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping 30.0"),
        ("mixtral", {"router_jitter_noise": 0.1}, "router_jitter_noise 0.1"),
        ("qwen3", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "rope_type dynamic"),
    ],
)
def test_a_model_that_is_taken_as_it_is_says_why(kind, changes, reason, tmp_path):
    saved(kind, tmp_path, **changes)
    assert open_hugging_face(str(tmp_path), "--load").describe().endswith(f"the built-in model has no {reason}")


_EXPERT = "model.layers.1.mlp.experts.2.up_proj.weight"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensor: None, f"lacks {_EXPERT}, .*; copy it again"),
        (lambda tensor: tensor[1:], rf"holds {_EXPERT} of shape \[6, 24\], .* implies \[7, 24\]; copy"),
        (lambda tensor: tensor.to(torch.float8_e4m3fn), rf"quantised \({_EXPERT} is stored as F8_E4M3\); give"),
        (lambda tensor: tensor.to(torch.int8), rf"quantised \({_EXPERT} is stored as I8\); give"),
    ],
)
def test_a_bad_tensor_is_named(change, message, tmp_path):
    saved("deepseek_v3", tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors[_EXPERT] = change(tensors[_EXPERT])
    save_file({name: each for name, each in tensors.items() if each is not None}, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=message):
        megatrain.load_model(tmp_path)
    if "quantised" in message:
        edit_config(tmp_path, quantization_config={"quant_method": "fp8"})
        with pytest.raises(InputError, match=message):
            megatrain.load_model(tmp_path)


def test_deepseeks_head_for_further_tokens_is_left_out(tmp_path):
    model = saved("deepseek_v3", tmp_path)
    further = {"model.layers.3.eh_proj.weight": torch.ones(2, 2)}
    save_file(load_file(tmp_path / "model.safetensors") | further, tmp_path / "model.safetensors")
    assert_loads_as(tmp_path, model)


def test_a_lora_run_that_took_its_base_as_it_is_still_does(corpus, tmp_path, monkeypatch):
    saved("qwen3", tmp_path / "in")
    run = {"load_pretrained": tmp_path / "in", "train_data": corpus, "tokenizer": "byte", "lora_rank": 2}
    run |= {"lora_targets": ["*.q_proj"], "epochs": None, "train_iters": 4, "seq_length": 16}
    with monkeypatch.context() as patch:
        patch.setattr(loading, "open_hugging_face", lambda *given: open_hugging_face(*given[:3], Reading(as_is=True)))
        whole = finetune(**run)
        first = finetune(save=tmp_path / "run", exit_interval=2, **run)
    assert_close(first + finetune(save=tmp_path / "run", **run), whole)
    assert isinstance(megatrain.load_model(tmp_path / "run"), transformers.Qwen3ForCausalLM)


@pytest.mark.parametrize("changes", [{}, {"hidden_act": "gelu"}], ids=["built in", "as it is"])
def test_an_export_has_bounded_shards_its_type_and_the_sources_way_to_generate(changes, tmp_path, monkeypatch):
    monkeypatch.setattr("megatrain.convert.exporting.FILE_BYTES", 15_000)
    model = saved("mixtral", tmp_path / "in", intermediate_size=16, **changes)
    theirs = {"do_sample": True, "temperature": 0.6, "top_k": 20, "eos_token_id": [7, 9]}
    (tmp_path / "in" / "generation_config.json").write_text(json.dumps(theirs))
    train_from(tmp_path / "in", save=tmp_path / "run", train_iters=1, lr=0)
    command("export", load=tmp_path / "run", output=tmp_path / "out", dtype="bf16")

    shards = [load_file(path) for path in (tmp_path / "out").glob("*.safetensors")]
    assert len(shards) > 2 and all(sum(each.nbytes for each in shard.values()) <= 15_000 for shard in shards)
    expected = {name: each.bfloat16() for name, each in load_file(tmp_path / "in" / "model.safetensors").items()}
    torch.testing.assert_close(
        {name: each for shard in shards for name, each in shard.items()}, expected, atol=0, rtol=0
    )
    again = type(model).from_pretrained(tmp_path / "out")
    assert again.dtype == torch.bfloat16
    assert theirs.items() <= again.generation_config.to_dict().items()


_CLASSES = {"qwen3-next": "qwen3_next", "qwen3.5-3": "qwen3_5_moe_text", "qwen3.5": "qwen3_5_text"}
_CLASSES |= {"qwen3-30b": "qwen3_moe", "qwen3-235b": "qwen3_moe", "qwen3": "qwen3", "qwen": "qwen2_moe"}
_CLASSES |= {"mixtral": "mixtral", "gemma3": "gemma3_text", "olmo2": "olmo2", "deepseek": "deepseek_v3"}


def test_each_published_preset_exports_as_its_own_class():
    for name in PUBLISHED:
        target = next(targets_for(settings_of(preset=name, vocab_size=1000).model))
        assert target.family.model_type == next(kind for start, kind in _CLASSES.items() if name.startswith(start))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "published"),
    [("qwen3-30b-a3b", 30.5e9), ("qwen3-next-80b-a3b", 80e9), ("gemma3-27b", 27.0e9), ("deepseek-v3", 671e9)],
)
def test_the_plan_has_the_published_size(preset, published):
    assert command("plan", preset=preset, device="cuda")["parameters"] == pytest.approx(published, rel=0.01)
