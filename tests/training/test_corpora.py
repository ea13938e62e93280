"""Validation gives each corpus's loss, and bits per byte."""

import json
import math

import pytest

from megatrain import InputError
from megatrain.commands.main import main
from tests.helpers import evaluate, records, train, write_documents
from tests.parallel.layouts import PIPELINE


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_each_corpus_has_the_loss_that_evaluate_gives(ranks, on, corpus, tmp_path):
    texts = {
        "pets": [json.loads(line)["text"] for line in corpus.read_text().splitlines()],
        "sums": [f"{number} \u00d7 2 = {2 * number}" for number in range(40)],
    }
    sums = write_documents(tmp_path / "sums.jsonl", texts["sums"])
    run = {"tokenizer": "byte", "split": "80,20", "eval_iters": 100, "train_iters": 3, "save": tmp_path / "run"}
    on(ranks)(train, ["3", f"pets={corpus}", "1", str(sums)], **run | (PIPELINE if ranks > 1 else {}))
    [record] = records(tmp_path / "run", "validation")

    nats = labels = size = 0
    for name, own in texts.items():
        held_out = own[len(own) * 4 // 5 :]
        scores = evaluate(load=tmp_path / "run", data=write_documents(tmp_path / "held.jsonl", held_out), task="lm")
        own_nats, own_size = scores["loss"] * scores["total"], len("".join(held_out).encode()) - 1
        expected = {"loss": scores["loss"], "bits_per_byte": own_nats / own_size / math.log(2)}
        assert record["corpora"][name] == pytest.approx(expected, rel=1e-5)
        nats, labels, size = nats + own_nats, labels + scores["total"], size + own_size
    assert [record["loss"], record["bits_per_byte"]] == pytest.approx(
        [nats / labels, nats / size / math.log(2)], rel=1e-5
    )

    assert "pets 75.0%, read 0.21 times; sums 25.0%, read 0.23 times" in (tmp_path / "run" / "train.log").read_text()
    assert main(["logs", str(tmp_path / "run"), "--html", str(tmp_path / "page.html")]) == 0
    assert "sums" in (tmp_path / "page.html").read_text().partition("Validation loss of each corpus")[2]


def test_two_corpora_need_two_names(corpus):
    with pytest.raises(InputError, match="two corpora named a"):
        train([f"a={corpus}", f"a={corpus}"])
