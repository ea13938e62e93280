"""`peft` writes an adapter with drawn options, and both read it. megatrain gives its result, or names the cause."""

import tempfile
from pathlib import Path

import peft
import pytest
import torch
import transformers
from hypothesis import Phase, assume, given, note, settings
from hypothesis import strategies as st

import megatrain
from megatrain import InputError
from megatrain.models.backbone import Backbone
from tests.convert.families import DENSE, MIXTURES, config_of, random_model
from tests.helpers import command

TOKENS = torch.randint(3, 40, (2, 9), generator=torch.Generator().manual_seed(0))
SMALL = {"vocab_size": 41, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "pad_token_id": 0}
OTHERS = {
    "gpt2": {},
    "gpt_neox": {"intermediate_size": 24},
    "bert": {"intermediate_size": 24},
    "t5": {"d_kv": 8, "d_ff": 24, "decoder_start_token_id": 0},
}
KINDS = ["llama", "mistral", "qwen2", *DENSE, *MIXTURES, *OTHERS]
VARIANTS = [
    {},
    {"use_rslora": True, "rank_pattern": {".*1.*": 3}, "alpha_pattern": {".*0.*": 9}},
    {"use_dora": True},
    {"bias": "all"},
    {"lora_bias": True},
    {"init_lora_weights": "pissa"},
    {"init_lora_weights": "olora"},
    {"trainable_token_indices": [5, 7]},
    {"ensure_weight_tying": True},
    {"layer_replication": [[0, 2], [1, 2]]},
    {"alora_invocation_tokens": [int(TOKENS[0, 4])]},
]
NO_PLAIN_MODEL = {"alora_invocation_tokens", "lora_bias", "layer_replication"}  # which may be refused

pytestmark = pytest.mark.filterwarnings("ignore")


def save_base(kind, is_tied, folder):
    if kind not in OTHERS:
        return random_model(config_of(kind, tie_word_embeddings=is_tied, pad_token_id=0)).save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        kind, **SMALL | OTHERS[kind], tie_word_embeddings=is_tied or kind == "t5"
    )
    auto = {"bert": "AutoModelForSequenceClassification", "t5": "AutoModelForSeq2SeqLM"}.get(kind)
    model = getattr(transformers, auto or "AutoModelForCausalLM").from_config(config)
    for tensor in model.parameters():
        tensor.data.add_(0.2 * torch.randn_like(tensor))
    return model.save_pretrained(folder)


def load_base(kind, task, folder, added):
    eager = {"experts_implementation": "eager"} if kind in MIXTURES else {}  # which takes odd sizes
    if task == "SEQ_CLS":
        return transformers.AutoModelForSequenceClassification.from_pretrained(
            folder, **eager, num_labels=3, ignore_mismatched_sizes=True
        )
    auto = transformers.AutoModelForSeq2SeqLM if kind == "t5" else transformers.AutoModelForCausalLM
    model = auto.from_pretrained(folder, **eager)
    if added:
        model.resize_token_embeddings(model.config.vocab_size + added, mean_resizing=False)
    return model


def names_of(model, *modules):
    return [name for name, each in model.named_modules() if any(each is module for module in modules)]


def drawn_options(data, model, task):
    def pick(choices):
        return data.draw(st.sampled_from(choices))

    tables = names_of(model, model.get_input_embeddings(), model.get_output_embeddings())
    kinds = (torch.nn.Linear, transformers.Conv1D)
    inner = [name for name, each in model.named_modules() if isinstance(each, kinds) and ".0." in name]
    norms = [name for name, _ in model.named_modules() if ".1." in name and name.lower().endswith(("norm", "ln_1"))]
    stacks = [name for name, each in model.named_parameters() if each.dim() == 3]
    whole = pick([[], tables, tables[:1], norms[:1]])
    targets = data.draw(st.lists(st.sampled_from(inner), min_size=1, max_size=3, unique=True))
    targets += [name for name in pick([[], tables, tables[-1:], tables[:1]]) if name not in whole]
    options = {"target_modules": targets, "modules_to_save": whole or None, "task_type": pick([task, task, None])}
    return options | {"target_parameters": pick([stacks, stacks[:1], []]) or None} | pick(VARIANTS)


@torch.no_grad()
def logits_of(model, kind):
    if isinstance(model, Backbone):
        return model(TOKENS)
    return model(input_ids=TOKENS, **{"decoder_input_ids": TOKENS} if kind == "t5" else {}).logits


def check_a_drawn_adapter(kind, data):
    only_tasks = {"bert": "SEQ_CLS", "t5": "SEQ_2_SEQ_LM", "qwen3_5_moe_text": "CAUSAL_LM"}  # in transformers
    task = only_tasks.get(kind) or data.draw(st.sampled_from(["CAUSAL_LM"] * 3 + ["SEQ_CLS"]))
    added = data.draw(st.sampled_from([0, 0, 3]))
    with tempfile.TemporaryDirectory() as temporary:
        base, adapter = Path(temporary, "base"), Path(temporary, "adapter")
        save_base(kind, data.draw(st.booleans()), base)
        model = load_base(kind, task, base, added)
        options = drawn_options(data, model, task)
        options["task_type"] = task if task == "SEQ_CLS" else options["task_type"]
        note(options)
        try:
            trained = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=5, **options))
            for parameter in filter(lambda each: each.requires_grad, trained.parameters()):
                parameter.data.add_(0.1 * torch.randn_like(parameter))
            trained.save_pretrained(adapter)
            theirs = peft.PeftModel.from_pretrained(load_base(kind, task, base, added), adapter).eval()
            expected = logits_of(theirs, kind)
            is_whole = torch.allclose(expected, logits_of(trained.eval(), kind), atol=1e-3)
        except Exception:  # peft has no such combination
            assume(False)
        assume(is_whole)  # or peft itself does not get back what it has saved
        try:
            ours = megatrain.load_model(adapter)
        except InputError as error:
            is_partial = (added and "no rows of" in str(error)) or (kind == "t5" and "which are tied" in str(error))
            is_partial |= "trainable_token_indices" in options and "lm_head" in options["target_modules"]
            assert is_partial or options.keys() & NO_PLAIN_MODEL, error
            assert str(adapter) in str(error)
            return
        torch.testing.assert_close(logits_of(ours, kind), expected, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=3, phases=[Phase.generate])  # shrinking a failure would take minutes
@given(data=st.data())
def test_an_adapter_means_what_it_means_to_peft(kind, data):
    check_a_drawn_adapter(kind, data)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
@settings(phases=[Phase.generate])
@given(data=st.data())
def test_so_do_many_more(kind, data):
    check_a_drawn_adapter(kind, data)


def test_a_grown_embedding_is_exported_with_its_adapter(tmp_path):
    save_base("llama", False, tmp_path / "base")
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["embed_tokens", "lm_head"])
    theirs = peft.get_peft_model(load_base("llama", None, tmp_path / "base", 4), config).eval()
    theirs.save_pretrained(tmp_path / "adapter")
    command("export", load=tmp_path / "adapter", output=tmp_path / "out")
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(logits_of(exported, "llama"), logits_of(theirs, "llama"), atol=1e-4, rtol=0)


def test_new_tokens_may_be_trained_alone(tmp_path):
    save_base("gpt2", True, tmp_path / "base")
    config = peft.LoraConfig(target_modules=["c_attn"], trainable_token_indices=[41, 42])
    theirs = peft.get_peft_model(load_base("gpt2", None, tmp_path / "base", 2), config).eval()
    theirs.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    ours = megatrain.load_model(tmp_path / "adapter")
    torch.testing.assert_close(logits_of(ours, "gpt2"), logits_of(theirs, "gpt2"), atol=1e-4, rtol=0)
