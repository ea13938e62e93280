from typing import get_args
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from megatrain.data.collate import Packing, pack_labelled
from megatrain.models import masks, strips
from megatrain.models.attention import KeyValueCache
from megatrain.models.calling import logits_of
from tests.comparing import assert_close
from tests.helpers import train
from tests.models.test_transformer import TOKENS, build


@pytest.fixture
def by_rows(monkeypatch):
    """Makes a few tokens count as a long context."""

    def switch():
        monkeypatch.setattr(masks, "LONGEST_DENSE", 4)
        monkeypatch.setattr(masks, "ROWS", 3)
        monkeypatch.setattr(strips, "ROWS", 3)

    return switch


@pytest.mark.parametrize(("family", "window"), [("gpt", None), ("llama", None), ("llama", 4), ("glm", None)])
def test_attention_by_rows_has_the_dense_masks_values_and_gradients(monkeypatch, by_rows, family, window):
    model = build(family, window_size=window)
    places = torch.arange(TOKENS.shape[1]).expand_as(TOKENS)
    layout = {"documents": places // torch.arange(5, 5 + len(TOKENS))[:, None]}
    layout |= {"spans": (places - 3).clamp(min=0)} if family == "glm" else {}

    def results():
        loss = model(TOKENS, TOKENS, **layout)
        caches = [KeyValueCache() for _ in model.blocks]
        with torch.no_grad():
            model(TOKENS[:, :2], caches=caches)
            continued = model(TOKENS[:, 2:], caches=caches, documents=layout["documents"])
        return loss, continued, torch.autograd.grad(loss, list(model.parameters()))

    with monkeypatch.context() as changes:
        changes.setattr(model, "_usual_mask", masks.plain)
        dense = results()
    by_rows()
    torch.testing.assert_close(results(), dense, atol=1e-3, rtol=1e-3)


@given(st.lists(st.integers(1, 90), min_size=1, max_size=6), st.sampled_from([20, 2**30]))
@settings(max_examples=15)
def test_strips_as_products_have_the_dense_masks_values_and_gradients(sizes, reach):
    documents = torch.repeat_interleave(torch.tensor(sizes)).repeat(2, 1)
    documents[1] = documents[1].flip(0)
    length = documents.shape[1]
    torch.manual_seed(0)
    gradient, *inputs = (torch.randn(2, heads, length, 8, requires_grad=True) for heads in (6, 6, 2, 2))
    mask = masks.Visibility(0, reach, documents, None).dense(2, range(length), range(length), documents.device)
    dense = masks.attend_densely(*inputs, mask, 0.0)
    with mock.patch.object(strips, "suits_products", return_value=True):
        ours = strips.attend_by_rows(*inputs, 0, reach, documents, None, 1, 0.0, None)
        results = [(output, *torch.autograd.grad(output, inputs, gradient)) for output in (ours, dense)]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@given(st.lists(st.integers(1, 12), min_size=1, max_size=6))
@settings(max_examples=10)
def test_every_packing_gives_a_sequence_the_same_logits(sizes):
    model = build("llama")
    sequences = [{"tokens": np.arange(size) + size, "labels": np.arange(size)} for size in sizes]
    padded, *others = (logits_of(model, pack_labelled(sequences, packing)) for packing in get_args(Packing))
    torch.testing.assert_close(others, [padded, padded], atol=1e-4, rtol=1e-4)


def test_its_backward_pass_repeats_the_dropout(by_rows):
    by_rows()
    torch.manual_seed(0)
    queries, keys, values = (torch.randn(1, 2, 8, 4, requires_grad=True) for _ in range(3))
    output = strips.attend_by_rows(queries, keys, values, 0, 8, None, None, 1, 0.5, torch.tensor(1))
    assert not torch.allclose(output, strips.attend_by_rows(queries, keys, values, 0, 8, None, None, 1, 0.0, None))
    (gradient,) = torch.autograd.grad(output.sum(), values)
    torch.testing.assert_close((gradient * values).sum(), output.sum())  # the output is linear in the values


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        self.elements = max(self.elements, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize("training", [True, False])
def test_no_mask_of_packed_documents_is_length_by_length(monkeypatch, training):
    length = 4096
    model = build("llama", num_layers=1, max_position_embeddings=length).train(training)
    tokens = torch.zeros(1, length, dtype=torch.int64)
    rows, attend = [], masks.attend_densely

    def counting(queries, *arguments, **keywords):
        rows.append(queries.shape[2])
        return attend(queries, *arguments, **keywords)

    monkeypatch.setattr(strips, "attend_densely", counting)
    with Largest() as largest, torch.set_grad_enabled(training):
        loss = model(tokens, tokens, documents=torch.arange(length)[None] // 1000)
    if training:
        loss.backward()
    assert largest.elements < length * 512
    assert set(rows) == {128}


@pytest.mark.slow
@pytest.mark.parametrize("recomputation", [None, "selective"])
def test_a_compiled_block_calls_it(corpus, by_rows, recomputation):
    run = {"model": "llama", "hidden_size": 24, "reset_attention_mask": True, "train_iters": 3}
    dense = train(corpus, **run)
    by_rows()
    curve = train(corpus, compile=True, recompute_granularity=recomputation, **run)
    assert_close(curve.losses + curve.validations, dense.losses + dense.validations)
