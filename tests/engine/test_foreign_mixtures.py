"""A mixture that transformers builds trains with the balancing loss that transformers defines."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers

from megatrain import InputError
from megatrain.data.collate import pack_labelled
from megatrain.models.calling import text_mask
from tests.comparing import assert_close
from tests.helpers import finetune, record, train

SIZES = {"vocab_size": 23, "hidden_size": 16, "intermediate_size": 12, "num_hidden_layers": 2, "initializer_range": 0.3}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2, "router_aux_loss_coef": 3.0}
SIZES |= dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
FAMILIES = {"mixtral": {"num_local_experts": 4}, "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 8}}
TOKENS = torch.randint(1, 23, (2, 9), generator=torch.Generator().manual_seed(0))
IS_TEXT = torch.arange(9) < torch.tensor([[9], [4]])
LABELS = TOKENS.roll(-1, 1).where(IS_TEXT, -100)
RUN = {"train_iters": 1, "micro_batch_size": 2, "precision": "fp32", "lr": 0, "vocab_size": 23}


def mixture(kind="mixtral", **more):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | FAMILIES[kind] | more)
    return transformers.AutoModelForCausalLM.from_config(config)


def loss_and_norm(model, weight):
    output = model(TOKENS, attention_mask=IS_TEXT, output_router_logits=True)
    loss = F.cross_entropy(output.logits.flatten(0, 1), LABELS.flatten())
    gradients = torch.autograd.grad(loss + weight * output.aux_loss, list(model.parameters()))
    return [loss.item(), torch.nn.utils.get_total_norm(gradients).item()]


def first_step(model, config="zero0", copies=1, **flags):
    """Each rank gets one copy of the batch."""
    batch = {"tokens": TOKENS, "labels": LABELS}
    curve = record(config, model=model, train_data=[0] * 2 * copies, collate_fn=lambda _: batch, **RUN | flags)
    return curve.losses + curve.norms


@pytest.mark.parametrize("asks", [False, True])
@pytest.mark.parametrize("kind", FAMILIES)
def test_the_gradient_has_it_without_the_padding_and_the_logged_loss_does_not(kind, asks):
    model = mixture(kind, output_router_logits=asks)
    expected = loss_and_norm(copy.deepcopy(model), 3.0)
    assert_close(first_step(model), expected)
    assert_close(loss_and_norm(model, 3.0), expected)  # it comes back able to give its routers' logits


@pytest.mark.parametrize(("flags", "weight"), [({"router_aux_loss_coef": 1}, 1), ({"moe_loss_coeff": 0}, 0)])
def test_a_flag_overrides_the_configs_weight(flags, weight):
    assert_close(first_step(mixture(), None, engine="ddp", **flags), loss_and_norm(mixture(), weight))


@pytest.mark.parametrize("kind", FAMILIES)
def test_as_the_built_in_model_it_has_the_same_first_gradient(kind, tmp_path):
    mixture(kind).save_pretrained(tmp_path)
    assert_close(first_step(None, load_pretrained=tmp_path), loss_and_norm(mixture(kind), 3.0))


def test_it_holds_under_zero3_with_recomputation(pair):
    assert_close(pair(first_step, mixture, "zero3", 2, checkpoint_activations=True), loss_and_norm(mixture(), 3.0))


def test_a_forward_step_that_has_the_model_add_it_gets_it_once():
    def forward_step(model, batch):
        labels = {"labels": batch["labels"], "shift_labels": batch["labels"]}
        return model(batch["tokens"], attention_mask=IS_TEXT, **labels).loss

    _, norm = first_step(mixture(output_router_logits=True), forward_step=forward_step)
    assert norm == pytest.approx(loss_and_norm(mixture(), 3.0)[1], rel=1e-5)


def test_a_prompt_is_text_and_what_follows_the_last_label_is_padding():
    rows = [{"tokens": TOKENS[row][own].numpy(), "labels": LABELS[row][own].numpy()} for row, own in enumerate(IS_TEXT)]
    rows[1]["labels"][:2] = -100
    assert torch.equal(text_mask(pack_labelled(rows, packing="padded")), IS_TEXT)


@pytest.mark.parametrize("activation", ["gelu", "silu"], ids=["as it is", "built in"])
def test_a_classifier_is_balanced_too(activation, files, tmp_path):
    mixture("qwen3_moe", vocab_size=300, hidden_act=activation).save_pretrained(tmp_path)
    run = {"task": "classify", "load_pretrained": tmp_path, "tokenizer": "byte", "train_data": files["train_data"]}
    balanced, unbalanced = (finetune(**run, router_aux_loss_coef=weight) for weight in (None, 0))
    assert balanced[0] == unbalanced[0]
    assert abs(balanced[-1] - unbalanced[-1]) > 1e-3


def test_the_flag_is_refused_for_another_model(corpus):
    with pytest.raises(InputError, match="use --moe-loss-coeff"):
        train(corpus, num_experts=2, router_aux_loss_coef=0.1)
