"""A score is of the weights that the user gets, and of samples that the batch size does not choose."""

import json

import pytest

from tests.helpers import record, records, train, write_documents


def test_pretraining_tests_the_weights_that_load_takes(corpus, tmp_path):
    rising = {"lr": 3.0, "lr_warmup_iters": 60, "lr_decay_style": "constant", "eval_interval": 1, "train_iters": 8}
    result = train(corpus, **rising, save=tmp_path / "run").result
    assert result.best_iteration < result.iteration
    assert json.loads((tmp_path / "run/test_results.json").read_text())["iteration"] == result.best_iteration
    loaded = train(corpus, load_pretrained=tmp_path / "run", lr=0.0, train_iters=1).result
    assert result.test_scores["loss"] == pytest.approx(loaded.test_scores["loss"], abs=1e-6)
    assert train(corpus, **rising).result.test_scores["loss"] > result.test_scores["loss"] + 0.01  # the final weights


def test_by_default_the_batch_size_does_not_choose_the_validation_samples(base, corpus, tmp_path):
    texts = [json.loads(line)["text"] for line in corpus.read_text().splitlines()]
    data = {"data_path": write_documents(tmp_path / "long.jsonl", texts * 4), "split": "1,1,0", "load_pretrained": base}
    for size in (1, 16):
        record(**data, global_batch_size=size, train_iters=1, lr=0.0, precision="fp32", save=tmp_path / str(size))
    small, large = (records(tmp_path / name, "validation")[-1]["loss"] for name in ("1", "16"))
    assert small == pytest.approx(large, abs=1e-5)
