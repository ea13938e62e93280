"""Interleaved stages, and the two copies of a tied embedding."""

import pytest
import torch

import megatrain
from tests.comparing import assert_close
from tests.helpers import finetune, train
from tests.pair import Pair
from tests.parallel.layouts import GPT, MIXTURE, PIPELINE, TENSOR, numbers

CHUNKS = {"num_layers_per_virtual_pipeline_stage": 1}


@pytest.mark.parametrize(
    ("ranks", "config", "model", "split"),
    [
        (2, "zero1", GPT | {"num_layers": 6}, PIPELINE),
        (2, "zero0", MIXTURE | {"num_layers": 4, "moe_loss_coeff": 0.5, "global_batch_size": 6}, PIPELINE),
        (2, "zero0", {"num_layers": 4, "model": "glm", "mem_length": 6}, PIPELINE),
        (4, "zero1", GPT | {"num_layers": 8, "global_batch_size": 10}, {"pipeline_model_parallel_size": 4}),
    ],
    ids=["three chunks", "experts", "memory", "a short round"],
)
def test_interleaved_stages_give_one_ranks_curve(corpus, on, ranks, config, model, split):
    model = model | {"train_iters": 4}
    assert_close(numbers(on(ranks)(train, corpus, config, **model, **split, **CHUNKS)), numbers(train(corpus, **model)))


def test_an_interleaved_classifier_trains_and_predicts_as_on_one_rank(files, pair):
    run = files | {"task": "classify", "tokenizer": "char", "num_layers": 4, "hidden_size": 16, "micro_batch_size": 2}
    assert_close(pair(finetune, **run, **PIPELINE, **CHUNKS), finetune(**run))


class TiedWeight(megatrain.Callback):
    def on_train_end(self, trainer):
        table = trainer.model.embedding.tokens
        self.values = None if table is None else table.weight.detach().float().tolist()


def train_and_read_tied_weight(corpus, config="zero1", **keywords):
    return train(corpus, config, callbacks=[tied := TiedWeight()], **keywords), tied.values


@pytest.mark.slow
def test_the_tied_copies_stay_identical_in_bf16_over_three_replicas(corpus):
    ranks = Pair(6)
    try:
        run = GPT | PIPELINE | {"precision": "bf16", "global_batch_size": 12}
        copies = [values for _, values in ranks.each(train_and_read_tied_weight, corpus, **run)]
    finally:
        ranks.close()
    assert all(values == copies[0] for values in copies)


class Drifting(TiedWeight):
    """Stands for the rounding in which the last stage's step differs from the first's."""

    def on_iteration_begin(self, trainer):
        if trainer.rank and not trainer.progress.iteration:
            trainer.model.embedding.tokens.weight.data.mul_(1.01)


def _drifted(corpus):
    train(corpus, callbacks=[tied := Drifting()], train_iters=2, **GPT, **PIPELINE)
    return tied.values


def test_the_last_stage_takes_the_firsts_tied_weight(corpus, pair):
    first, last = pair.each(_drifted, corpus)
    assert first == last


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="its 16 ranks are on the CPU")
def test_16_ranks_follow_one_and_resume_on_3(corpus, tmp_path):
    model = GPT | {"num_layers": 8, "global_batch_size": 24, "train_iters": 6, "eval_interval": 3}
    split = TENSOR | CHUNKS | {"pipeline_model_parallel_size": 4}
    sixteen, three = Pair(16), Pair(3)
    try:
        first = sixteen(train, corpus, "zero1", save=tmp_path, exit_interval=3, **model, **split)
        tied = [
            values for _, values in sixteen.each(train_and_read_tied_weight, corpus, precision="bf16", **model | split)
        ]
        sixteen.close()
        second = three(train, corpus, "zero3", save=tmp_path, **model)
    finally:
        sixteen.close()
        three.close()
    joined = [
        value
        for part in ("losses", "norms", "validations")
        for curve in (first, second)
        for value in getattr(curve, part)
    ]
    assert_close(joined, numbers(train(corpus, **model)))
    assert tied[:4] == tied[-4:]
    assert tied[0] != tied[1]  # the tensor ranks' halves
