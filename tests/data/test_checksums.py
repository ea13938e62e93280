"""A resume notices any change to examples from Python."""

from types import SimpleNamespace

import numpy as np
import pandas
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import megatrain
from megatrain import InputError
from megatrain.data import checksums
from megatrain.data.checksums import checksums_differ, checksums_of

CHANGES = {
    "x": lambda x: x + 0.05 * torch.eye(8)[3],
    "weight": lambda weight: weight + 0.05,
    "label": lambda label: 1 - label,
    "text": lambda text: text + ".",
    "ids": lambda ids: ids[::-1],
    "image": lambda image: image.transpose(Image.Transpose.FLIP_LEFT_RIGHT),
}


def examples(count=300):
    features = torch.randn(count, 8, generator=torch.Generator().manual_seed(0))
    image = Image.fromarray(np.arange(4, dtype=np.uint8).reshape(2, 2))
    rest = {"weight": 0.5, "text": "/usr is a folder", "ids": [1, 2, 3], "image": image}
    return [{"x": x, "label": int(x.sum() > 0), **rest} for x in features]


def checksums_in(rows, before=None):
    return checksums_of(rows.__getitem__, len(rows), before)


BEFORE = checksums_in(examples(100))


@settings(max_examples=30)
@given(index=st.integers(0, 99), field=st.sampled_from(list(CHANGES)))
def test_a_change_to_one_field_of_one_example_shows(index, field):
    rows = examples(100)
    rows[index][field] = CHANGES[field](rows[index][field])
    assert checksums_differ(BEFORE, checksums_in(rows, BEFORE))


def test_another_order_shows_and_rounding_does_not():
    rows = examples(100)
    assert not checksums_differ(BEFORE, checksums_in([row | {"x": row["x"] * (1 + 1e-6)} for row in rows], BEFORE))
    assert checksums_differ(BEFORE, checksums_in(rows[::-1], BEFORE))


def test_past_the_limit_a_resume_reads_the_same_part(monkeypatch):
    monkeypatch.setattr(checksums, "MOST_BYTES", 1000)
    before = checksums_in(examples())
    assert 5 < before["count"] < 20
    monkeypatch.undo()
    assert checksums_in(examples(), before) == before


def test_a_resume_refuses_other_labels_and_selects_anew_on_other_validation_examples(tmp_path):
    def run(train_data, valid_data, **more):
        def step(model, batch):
            return torch.nn.functional.cross_entropy(model(batch["x"]), batch["label"])

        data = {"train_data": train_data, "valid_data": valid_data}
        return megatrain.pretrain(model=torch.nn.Linear(8, 2), forward_step=step, **data, save=tmp_path, **more)

    rows = [{"x": row["x"], "label": row["label"]} for row in examples()]
    flipped = [row | {"label": 1 - row["label"]} for row in rows]
    run(rows, rows[:20], train_iters=30, lr=0.1, engine="ddp")
    with pytest.raises(InputError, match="its data has changed"):
        run([*rows[:10], flipped[10], *rows[11:]], rows[:20])
    assert run(rows, flipped[:20], train_iters=31, engine="ddp").best_iteration == 31


@pytest.mark.parametrize(
    "example",
    [lambda x: SimpleNamespace(x=x), pandas.Series, lambda x: np.append(x, 1.7e9), lambda x: pandas.Series([*x, "a"])],
)
def test_a_change_shows_in_any_kind_of_example(example):
    one, other = ([example(x) for x in np.random.default_rng(seed).normal(size=(50, 4))] for seed in (0, 1))
    assert checksums_differ(checksums_in(one), checksums_in(other))
