"""Products by oneDNN are torch's own."""

import pytest
import torch

from megatrain.models import products
from tests.comparing import assert_close
from tests.helpers import train
from tests.parallel.layouts import MIXTURE, numbers


@pytest.mark.skipif(not torch.backends.mkldnn.is_available() or torch.cuda.is_available(), reason="for a CPU")
@pytest.mark.parametrize("flags", [{"recompute_granularity": "selective"}, MIXTURE], ids=["selective", "experts"])
def test_the_curve_is_the_same_by_either_library(corpus, flags, monkeypatch):
    run = {"config": "zero3", "train_iters": 3, "vocab_size": 50} | flags
    expected = numbers(train(corpus, **run))
    calls, by_onednn = [], products.torch_private.onednn_linear
    monkeypatch.setattr(products.torch_private, "onednn_linear", lambda *given: calls.append(1) or by_onednn(*given))
    for name, value in {"_HAS_SLOW_MKL": True, "_LEAST_WEIGHTS": 1, "_IN_THE_CACHE": 1, "_LEAST_WIDTH": 16}.items():
        monkeypatch.setattr(products, name, value)
    assert_close(numbers(train(corpus, **run)), expected, 1e-5)
    assert calls
