"""What a run does beside training, when the model is split."""

import json
import math

import pytest
import torch

import megatrain
from megatrain import InputError
from megatrain.tasks.lm import LanguageModelling
from tests.comparing import assert_close
from tests.convert.test_huggingface import TOKENS, exported
from tests.helpers import TINY, command, finetune, records, stored_tensors, train, write_rows
from tests.parallel.layouts import EXPERT, GPT, KINDS, LLAMA, MIXTURE, PIPELINE, TENSOR
from tests.tasks.test_choices_and_responses import PAIRS, QUESTIONS

ALL_KINDS = [*KINDS, pytest.param(EXPERT, id="expert")]


@pytest.fixture(scope="module")
def mixture(corpus, tmp_path_factory):
    run = tmp_path_factory.mktemp("mixture")
    train(corpus, save=run, train_iters=2, **MIXTURE | {"tokenizer": "byte", "vocab_size": None, "seq_length": 40})
    return run


@pytest.mark.parametrize("kind", ALL_KINDS)
@pytest.mark.parametrize("task", ["classify", "lora", "sft", "multiple-choice"])
@pytest.mark.slow
def test_finetuning_scores_selects_and_tests_as_on_one_rank(mixture, files, tmp_path, pair, kind, task):
    rows = write_rows(tmp_path / "rows.jsonl", PAIRS if task == "sft" else QUESTIONS)
    run = {"task": task, "train_data": rows, "valid_data": rows, "test_data": rows, "epochs": 2}
    if task in ("classify", "lora"):
        run = {"task": "classify", "lora_rank": 2 * (task == "lora"), "global_batch_size": 32, "epochs": 2, **files}
    run |= {"load_pretrained": mixture, "moe_loss_coeff": 0, "micro_batch_size": 2 if task == "sft" else 4}
    alone = finetune(save=tmp_path / "one", **run)
    assert_close(pair(finetune, "zero1", save=tmp_path / "two", **run, **kind), alone, 1e-3)
    one, two = (
        [
            json.loads(line)["prediction"]
            for line in (tmp_path / name / "test_predictions.jsonl").read_text().splitlines()
        ]
        for name in ("one", "two")
    )
    assert one == two
    assert (tmp_path / "one/best").readlink() == (tmp_path / "two/best").readlink()


class Spoiled(LanguageModelling):
    """One block's gradient is not finite in the third iteration, and the loss is 3 higher in iterations 21 to 26."""

    def __init__(self):
        self.iteration = 0

    def phases(self, model):
        (phase,) = super().phases(model)
        if hasattr(block := model.blocks[0], "attention_norm"):
            block.attention_norm.weight.register_hook(
                lambda gradient: gradient * (math.nan if self.iteration == 3 else 1)
            )

        def losses(model, batch):
            loss = phase.losses(model, batch)["lm"]
            return {"lm": megatrain.Loss(loss.total + 3 * loss.count * (21 <= self.iteration <= 26), loss.count)}

        return [megatrain.Phase("model", model, phase.counts, losses)]


def spoiled(corpus, config, **keywords):
    task = Spoiled()

    class Tell(megatrain.Callback):
        def on_iteration_begin(self, trainer):
            task.iteration = trainer.progress.iteration + 1

    guards = {"max_rollbacks": 1, "spike_patience": 6, "save_interval": 10, "train_iters": 29, "micro_batch_size": 4}
    return train(corpus, config, task=task, callbacks=[Tell()], **guards | MIXTURE | {"num_experts": 2} | keywords)


@pytest.fixture(scope="module")
def spoiled_alone(corpus, tmp_path_factory):
    return spoiled(corpus, "zero0", save=tmp_path_factory.mktemp("spoiled"))


@pytest.mark.parametrize("kind", ALL_KINDS)
@pytest.mark.slow
def test_a_bad_gradient_on_one_part_is_skipped_by_all_and_a_spike_is_rolled_back(
    corpus, tmp_path, pair, kind, spoiled_alone
):
    curve = pair(spoiled, corpus, "zero1", save=tmp_path, **kind)
    assert [entry["iteration"] for entry in records(tmp_path, "skip") if entry["reason"] == "not finite"] == [3]
    assert [entry["skipped_range"] for entry in records(tmp_path, "rollback")] == [[16, 26]]
    assert_close(curve.losses[-3:], spoiled_alone.losses[-3:], 1e-3)


def test_an_overflow_on_one_stage_halves_the_loss_scale_of_all(corpus, tmp_path, pair):
    keywords = {"precision": "fp16", "initial_loss_scale": 64, "hysteresis": 1, "train_iters": 4, "save": tmp_path}
    for curve in pair.each(spoiled, corpus, "zero1", **keywords, **PIPELINE):
        assert [(step.skipped, step.loss_scale) for step in curve.steps] == [(0, 64), (0, 64), (1, 64), (0, 32)]


@pytest.mark.parametrize(
    ("kind", "model", "theirs"),
    [
        (TENSOR, GPT, "gpt2"),
        (PIPELINE, LLAMA, "llama"),
        (EXPERT, MIXTURE | LLAMA, "mixtral"),
        (EXPERT, MIXTURE | LLAMA | {"topk": 1, "expert_interval": 2}, "qwen2_moe"),
    ],
)
@pytest.mark.slow
def test_the_checkpoint_is_one_ranks_and_exports(corpus, tmp_path, pair, kind, model, theirs):
    model = model | {"train_iters": 2, "init_method_std": 0.2, "adam_eps": 1e-4, "ffn_hidden_size": 28}
    train(corpus, save=tmp_path / "one", **model)
    pair(train, corpus, "zero1", save=tmp_path / "two", **model, **kind)
    one, two = (stored_tensors(tmp_path / name / "global_step2") for name in ("one", "two"))
    torch.testing.assert_close(two, one, atol=1e-4, rtol=0)
    loaded = exported(tmp_path / "two", tmp_path / "out")
    assert loaded.config.model_type == theirs
    torch.testing.assert_close(loaded(TOKENS).logits, megatrain.load_model(tmp_path / "two")(TOKENS), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_verify_compares_the_split_model_with_one_rank(corpus, pair):
    report = command("verify", data_path=corpus, **TINY | GPT | PIPELINE | {"zero_stages": 1})
    assert report["passed"]
    assert "2 ranks as pipeline 2, ZeRO-1, micro-batch 2" in [each["name"] for each in report["comparisons"]]


def test_a_stage_with_nothing_to_train_and_a_model_of_ones_own_are_refused(corpus, pair):
    with pytest.raises(InputError, match="leaves stage 0 nothing to train"):
        pair(train, corpus, freeze=["embedding", "blocks.0"], **PIPELINE)
    with pytest.raises(InputError, match=r"only the built-in model can be split as tensor 2; .* --zero-stage 3"):
        pair(train, corpus, model=torch.nn.Linear(2, 2), **TENSOR)


def held(corpus, **keywords):
    sizes = []

    class Count(megatrain.Callback):
        def on_train_begin(self, trainer):
            sizes.append(sum(parameter.numel() for parameter in trainer.model.parameters()))

    train(corpus, train_iters=1, callbacks=[Count()], **MIXTURE | {"num_layers": 4}, **keywords)
    return sizes[0]


@pytest.mark.parametrize("kind", [TENSOR, PIPELINE, EXPERT])
def test_a_rank_holds_only_its_part(corpus, pair, kind):
    assert max(pair.each(held, corpus, **kind)) < 0.7 * held(corpus)
