"""--log-layer-stats and --qk-clip, against torch on one rank, and then across layouts."""

import math
from copy import deepcopy

import pytest
import torch

import megatrain
from megatrain import InputError
from megatrain.engine.health import logits
from megatrain.engine.health.stats import layer_of
from megatrain.models.attention import CoreAttention
from megatrain.models.masks import Visibility, by_blocks
from tests.helpers import command, finetune, records, train
from tests.parallel.layouts import CONTEXT, EXPERT, GPT, LLAMA, MIXTURE, PIPELINE, TENSOR

RUN = {"train_iters": 4, "log_interval": 2, "eval_iters": 0, "lr_warmup_iters": 0, "log_layer_stats": True}
CLIP = {"qk_clip": True, "qk_clip_threshold": 0.002}  # which new weights exceed
LATENT = GPT | {"model": "llama", "hidden_size": 24, "multi_latent_attention": True, "kv_lora_rank": 6}
LATENT |= {"qk_head_dim": 4, "qk_pos_emb_head_dim": 4, "v_head_dim": 6}
GATED = LLAMA | {"attention_output_gate": True, "num_key_value_heads": 6, "add_qkv_bias": True}


def flat(run):
    return {
        (record["iteration"], name, stat): value
        for record in records(run, "train")
        for name, own in record["layers"].items()
        for stat, value in own.items()
    }


def scores_of(model, tokens):
    """Each block's logits (B, H, S, S) under the causal mask, and its output, by plain torch."""
    scores, outputs = [], []

    def attend(core, queries, keys, values, mask, dropout, original=CoreAttention.attend):
        all_keys = keys.repeat_interleave(queries.shape[1] // keys.shape[1], 1)
        products = queries @ all_keys.mT / math.sqrt(queries.shape[-1])
        scores.append(products.masked_fill(torch.ones_like(products).triu(1) > 0, -math.inf))
        return original(core, queries, keys, values, mask, dropout)

    for block in model.blocks:
        block.register_forward_hook(lambda block, inputs, output: outputs.append(output))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(CoreAttention, "attend", attend)
        return model(tokens), scores, outputs


class Witness(megatrain.Callback):
    def on_iteration_begin(self, trainer):
        self.before = deepcopy(trainer.model)

    def on_iteration_end(self, trainer, result):
        self.after = deepcopy(trainer.model)
        self.tokens, self.labels = (
            torch.cat([batch[key] for batch in trainer.own_batches]) for key in ("tokens", "labels")
        )


def test_the_statistics_are_those_of_plain_torch(corpus, tmp_path):
    train(corpus, save=tmp_path, engine="ddp", config=None, callbacks=[seen := Witness()], clip_grad=0.1, **RUN)
    outputs, scores, hidden = scores_of(seen.before, seen.tokens)
    torch.nn.functional.cross_entropy(outputs.flatten(0, 1), seen.labels.flatten()).backward()
    wanted = {}
    for (name, before), after in zip(seen.before.named_parameters(), seen.after.parameters(), strict=True):
        own = wanted.setdefault(layer_of(name), dict.fromkeys(["grad_norm", "weight_norm", "update_norm"], 0))
        for stat, tensor in zip(own, [before.grad, after, after - before], strict=True):
            own[stat] = math.hypot(own[stat], tensor.norm().item())
    for layer in range(2):
        wanted[f"blocks.{layer}"] |= {
            "activation_rms": hidden[layer].square().mean().sqrt().item(),
            "max_attention_logit": scores[layer].max().item(),
        }
    layers = records(tmp_path, "train")[-1]["layers"]
    assert list(layers) == ["embedding.tokens", "embedding.positions", "blocks.0", "blocks.1", "norm"]
    for name, own in layers.items():
        assert own == pytest.approx(wanted[name], rel=1e-4)
    assert command("logs", tmp_path, "--html", tmp_path / "a.html")["layers"]["blocks.1"] == pytest.approx(
        layers["blocks.1"]
    )
    assert "Largest attention logit" in (tmp_path / "a.html").read_text()
    assert b"layers_grad_norm/blocks.1" in next((tmp_path / "tensorboard").iterdir()).read_bytes()


@pytest.mark.parametrize(
    "more", [{}, {"checkpoint_activations": True, "hidden_dropout": 0.1}], ids=["plain", "recomputed"]
)
def test_watching_changes_no_bit_of_the_run(corpus, more):
    assert train(corpus, **RUN | more).steps == train(corpus, **RUN | more | {"log_layer_stats": False}).steps


@pytest.mark.parametrize("model", [GPT, LLAMA, LATENT, GATED], ids=["gpt", "groups", "latent", "gated"])
def test_a_clipped_head_has_the_threshold_as_its_largest_logit_and_others_are_left_alone(corpus, model):
    still = model | {"lr": 1e-12, "train_iters": 1, "eod_mask_loss": False, "eval_iters": 0, "engine": "ddp"}
    train(corpus, None, callbacks=[seen := Witness()], **still)
    before = scores_of(seen.before, seen.tokens)[1][0].amax((0, 2, 3))
    threshold = (before.min() + before.max()).item() / 2
    train(corpus, None, callbacks=[seen], qk_clip=True, qk_clip_threshold=threshold, **still)
    after = scores_of(seen.after, seen.tokens)[1][0].amax((0, 2, 3))
    assert after.tolist() == pytest.approx(before.clamp(max=threshold).tolist(), rel=1e-4)


slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("ranks", "config", "model", "layout"),
    [
        (2, "zero3", GPT, {"micro_batch_size": 1, "checkpoint_activations": True}),
        pytest.param(2, "zero2", LLAMA | {"reset_attention_mask": True}, CONTEXT, marks=slow),
        pytest.param(2, "zero1", GATED, TENSOR | {"sequence_parallel": True}, marks=slow),
        pytest.param(1, "zero0", GPT, {"compile": True}, marks=slow),
        pytest.param(2, "zero1", GPT, PIPELINE, marks=slow),
        pytest.param(2, "zero0", LATENT, TENSOR, marks=slow),
        pytest.param(2, "zero2", MIXTURE, EXPERT, marks=slow),
        pytest.param(2, "zero2_offload", LATENT, {}, marks=slow),
        pytest.param(2, "zero3_offload", GATED, {}, marks=slow),
        pytest.param(2, None, GPT, {"engine": "ddp"}, marks=slow),
        pytest.param(2, "zero2", GPT | {"bitwise": True, "global_batch_size": 6}, {}, marks=slow),
        pytest.param(2, "zero1", GPT | {"optimizer": "muon"}, {}, marks=slow),
        pytest.param(
            4,
            "zero1",
            LLAMA | {"value_residual": True},
            TENSOR | CONTEXT | {"sequence_parallel": True, "checkpoint_activations": True},
            marks=slow,
        ),
        pytest.param(4, "zero0", LLAMA, {"tensor_model_parallel_size": 4}, marks=slow),
    ],
    ids=str,
)
def test_every_layout_logs_and_clips_as_one_rank_does(corpus, tmp_path, on, ranks, config, model, layout):
    alone = train(corpus, save=tmp_path / "alone", **RUN | CLIP | model)
    split = on(ranks)(train, corpus, config, save=tmp_path / "split", **RUN | CLIP | model | layout)
    assert split.losses == pytest.approx(alone.losses, rel=1e-5)
    assert list(flat(tmp_path / "split")) == list(flat(tmp_path / "alone"))
    assert flat(tmp_path / "split") == pytest.approx(flat(tmp_path / "alone"), rel=1e-5, abs=1e-5)
    for record in records(tmp_path / "split", "train"):
        assert math.hypot(*(own["grad_norm"] for own in record["layers"].values())) == pytest.approx(
            record["grad_norm"], rel=1e-6
        )


@slow
@pytest.mark.parametrize(
    ("precision", "config"), [("bf16", "zero1"), ("fp16", "zero2"), ("bf16", "zero0"), ("bf16", "zero3")]
)
def test_the_norms_combine_in_16_bits(corpus, tmp_path, pair, precision, config):
    pair(train, corpus, config, save=tmp_path, precision=precision, initial_loss_scale=256, **RUN | CLIP)
    for record in records(tmp_path, "train"):
        assert math.hypot(*(own["grad_norm"] for own in record["layers"].values())) == pytest.approx(
            record["grad_norm"], rel=1e-5
        )


@slow
def test_padding_counts_for_nothing_and_an_epochs_end_is_measured(files, base, tmp_path):
    run = {"load_pretrained": base, "task": "classify", "log_layer_stats": True, **files}
    for size in (1, 8):
        finetune(save=tmp_path / str(size), micro_batch_size=size, **run)
    assert flat(tmp_path / "1") == pytest.approx(flat(tmp_path / "8"), rel=1e-3)


def test_every_kind_of_mask_gives_the_same_largest_logits(monkeypatch):
    monkeypatch.setitem(logits._MOST_LOGITS, "cpu", 200)
    queries, keys, cpu = torch.randn(2, 4, 9, 6), torch.randn(2, 2, 9, 6), torch.device("cpu")
    rule = Visibility(0, 4, torch.tensor([[0] * 3 + [1] * 6, [0] * 9]), None)
    dense = rule.dense(2, range(9), range(9), cpu)
    wanted = (queries @ keys.repeat_interleave(2, 1).mT / 6**0.5).where(dense, -math.inf).amax(-1, keepdim=True)
    for mask in (rule, dense, by_blocks(rule, 2, 9, 9, cpu)):
        torch.testing.assert_close(logits._largest_logits(queries, keys, keys, mask, 0.0), wanted)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"qk_clip_threshold": 30}, "add that"),
        ({"qk_clip": True, "qk_layernorm": True}, "normalised"),
        ({"qk_clip": True, "freeze": "blocks.1"}, "blocks.1.attention.qkv.weight, which this run freezes"),
    ],
)
def test_a_clip_that_could_do_nothing_is_refused(corpus, keywords, message):
    with pytest.raises(InputError, match=message):
        train(corpus, **keywords)
