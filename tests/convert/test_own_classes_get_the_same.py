"""A model that trains as its `transformers` class gets what the built-in one gets."""

import json
import math

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import megatrain
from megatrain.config.model import ModelSettings
from megatrain.models.experts.mixture import Mixture
from megatrain.models.foreign import remove_dropout
from tests.chat_styles import saved_model
from tests.helpers import command, evaluate, finetune, train, write_rows
from tests.tasks.test_encoders import saved_encoder

TOKENS = torch.arange(3, 19).view(2, 8)
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 32, "pad_token_id": 0}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 8, "n_group": 1, "topk_group": 1}
MIXTURES = {
    "glm4_moe": EXPERTS | {"n_routed_experts": 4, "first_k_dense_replace": 0},
    "gpt_oss": {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "intermediate_size": 8,
    },  # whose stacks are transposed
}


@torch.no_grad()
def logits_of(model):
    output = model(TOKENS)
    return getattr(output, "logits", output)


@pytest.mark.parametrize(
    "kind", ["starcoder2", "gpt_bigcode", "falcon", "opt", "bloom", "mpt", "gptj", "gpt_neox", "phi", "xglm", "mixtral"]
)
def test_no_dropout_is_left(kind):
    config = transformers.AutoConfig.for_model(kind)
    rates = {name: 0.3 for name, value in config.to_dict().items() if "drop" in name or "jitter" in name}
    small = {"intermediate_size": 8, "ffn_dim": 8, "num_key_value_heads": 2, "rotary_dim": 4}
    config = transformers.AutoConfig.for_model(kind, **SIZES, **small, **rates)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    expected = logits_of(model)
    remove_dropout(model)
    torch.testing.assert_close(logits_of(model.train()), expected)


def test_dpo_begins_at_log_2(tmp_path):
    saved_model(tmp_path / "model", "starcoder2", residual_dropout=0.1, embedding_dropout=0.1)
    pairs = write_rows(tmp_path / "pairs.jsonl", [{"prompt": "what", "chosen": "the value", "rejected": "no"}])
    assert finetune(task="dpo", load_pretrained=tmp_path / "model", train_data=pairs) == pytest.approx([math.log(2)])


@pytest.mark.parametrize("kind", MIXTURES)
@pytest.mark.slow
def test_lora_trains_stacked_experts_on_any_layout_and_peft_takes_them(kind, corpus, pair, tmp_path):
    base, _ = saved_model(tmp_path / "base", kind, **MIXTURES[kind])
    run = {"load_pretrained": tmp_path / "base", "train_data": corpus, "seq_length": 15, "lora_rank": 2}
    run |= {"train_iters": 3, "epochs": None, "router_aux_loss_coef": 0}
    texts = write_rows(tmp_path / "valid.jsonl", [{"text": "the cat sat on a mat under the tree"}] * 3)
    losses = finetune(**run, valid_data=texts, save=tmp_path / "run")
    assert pair(finetune, "zero3", **run, valid_data=texts) == pytest.approx(losses, abs=1e-4)

    command("export", load=tmp_path / "run", output=tmp_path / "out")
    before, after = (load_file(tmp_path / name / "model.safetensors") for name in ("base", "out"))
    stacks = [name for name in before if ".experts." in name and "bias" not in name]
    assert stacks and not any(torch.equal(before[name], after[name]) for name in stacks)
    command("export", load=tmp_path / "run", output=tmp_path / "adapter", adapter=True)
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    adapted = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    torch.testing.assert_close(logits_of(adapted), logits_of(merged), atol=1e-4, rtol=0)
    again = finetune(**run | {"load_pretrained": tmp_path / "out", "lr": 0.0, "train_iters": 1}, valid_data=texts)
    assert again[-1] == pytest.approx(losses[-1], abs=1e-4)


@pytest.mark.parametrize("kind", ["bert", "llama", "gpt_neox"])
def test_a_classifier_keeps_its_head_through_both_exports(kind, files, tmp_path):
    saved_encoder(tmp_path / "base") if kind == "bert" else saved_model(tmp_path / "base", kind)
    data = {"task": "classify", "data": files["valid_data"]}
    run = {"load_pretrained": tmp_path / "base", "train_data": files["train_data"], "save": tmp_path / "run"}
    finetune(task="classify", **run, lora_rank=2)
    command("export", load=tmp_path / "run", output=tmp_path / "adapter", adapter=True)
    command("export", load=tmp_path / "run", output=tmp_path / "whole")
    expected, *seen = (evaluate(load=tmp_path / name, **data)["loss"] for name in ["run", "adapter", "whole"])
    assert seen == pytest.approx([expected] * 2, abs=1e-4)


def test_an_export_keeps_what_older_readers_and_processors_need(corpus, tmp_path):
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 5e5, "partial_rotary_factor": 0.5}
    saved_model(tmp_path / "base", "gpt_neox", rope_parameters=rope)
    (tmp_path / "base/preprocessor_config.json").write_text('{"size": 28}')
    finetune(load_pretrained=tmp_path / "base", train_data=corpus, seq_length=15, save=tmp_path / "run")
    (tmp_path / "base/preprocessor_config.json").unlink()
    command("export", load=tmp_path / "run", output=tmp_path / "out", dtype="bf16")
    config = json.loads((tmp_path / "out/config.json").read_text())
    older = {"rope_theta": 5e5, "rotary_emb_base": 5e5, "rotary_pct": 0.5, "torch_dtype": "bfloat16"}
    assert config.items() >= (older | {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}).items()
    assert json.loads((tmp_path / "out/preprocessor_config.json").read_text()) == {"size": 28}


def test_a_sigmoid_router_in_bf16_tells_apart_what_its_logits_would_round_together():
    settings = ModelSettings(hidden_size=4, ffn_hidden_size=4, num_experts=2, moe_router_score_function="sigmoid")
    mixture = Mixture(settings).bfloat16()
    for parameter in mixture.parameters():
        parameter.data.zero_()
    mixture.router.weight.data[:, :2] = torch.tensor([[2, 0], [2, 2**-8]])
    _, routing = mixture(torch.ones(1, 4, dtype=torch.bfloat16))
    assert routing.probabilities[0, 1] > routing.probabilities[0, 0]


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_new_run_may_change_the_rotary_frequencies(lora_rank, base, corpus, tmp_path):
    yarn = {"rope_scaling_type": "yarn", "rope_scaling_factor": 4, "rope_original_context": 15, "rope_theta": 500}
    longer = {"seq_length": 60, "max_position_embeddings": 60, "train_iters": 1, "lora_rank": lora_rank}
    train(corpus, load_pretrained=base, model="llama", **yarn, **longer, save=tmp_path / "run")
    command("export", load=tmp_path / "run", output=tmp_path / "out", **{"adapter": True} if lora_rank else {})
    loader = peft.AutoPeftModelForCausalLM if lora_rank else transformers.AutoModelForCausalLM
    served = loader.from_pretrained(tmp_path / "out")
    assert served.config.rope_parameters["rope_theta"] == 500
    tokens = TOKENS % 13
    torch.testing.assert_close(served(tokens).logits, megatrain.load_model(tmp_path / "run")(tokens), atol=1e-4, rtol=0)
